"""Route quality beside the best rule tuned in hindsight, on invented delays and on recordings.

Give a folder of recordings, each NAME.yaml with a NAME.csv.gz that has every link in every round.
Those in its subfolders are held out: nothing may be tuned on them. Abilene's traffic is read from
a second folder, or else from `demand` beside the first: see `load.py`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from benchmarks import load, lossy
from benchmarks.regimes import PARALLEL, REGIMES
from benchmarks.rules import Score, ratio_to_best_rule
from benchmarks.timing import header, row
from lab.synthetic.networks import Driven
from lab.synthetic.roads import town
from router import Router, load_network
from router.arrays import Floats
from router.network import Network
from router.network.arcs import Arcs
from router.protocol.names import LinkKey
from router.sim.recording import Recording
from router.sim.rows import measurements_in

PLOT = Path("docs/images/quality.png")
SEEDS = range(100, 105)
BABEL = 0.164, 0.1


def recordings(folder: Path) -> Iterator[tuple[str, Network, Floats]]:
    for file in sorted(folder.glob("*.yaml")):
        network = load_network(file)
        links, rows = Arcs(network).keys, []
        for _, heard in Recording(file.with_suffix(".csv.gz")).rounds(network.interval):
            delays = {
                LinkKey(each.src, each.dst, each.link): each.delay_ms
                for each in measurements_in(heard)
            }
            rows.append([delays[link] for link in links])
        yield file.stem, network, np.array(rows)


def on_recordings(folder: Path) -> dict[str, Score]:
    header("Recording", "`auto`", "Halves", "Backwards", "Best rule", "Babel's", "`ofw`", "`ogd`")
    scores = {}
    for name, network, delays in recordings(folder):
        scores[name] = score = ratio_to_best_rule(network, delays)
        parts = *np.array_split(delays, 2), delays[::-1]
        first, second, backwards = (ratio_to_best_rule(network, part).ratio for part in parts)
        others = (ratio_to_best_rule(network, delays, learner).ratio for learner in ("ofw", "ogd"))
        babel = score.rules[BABEL].excess / score.rules[score.best_rule].excess
        row(
            name,
            f"**{score.ratio:.2f}**",
            f"{first:.2f}, {second:.2f}",
            f"{backwards:.2f}",
            "gain {:g}, margin {:.0%}".format(*score.best_rule),
            *(f"{ratio:.1f}" for ratio in (babel, *others)),
        )
    row("geometric mean", f"**{geometric_mean(s.ratio for s in scores.values()):.2f}**", *[""] * 6)
    return scores


def plot(scores: dict[str, Score]) -> None:
    figure = Figure(figsize=(4 * len(scores), 3.8), layout="constrained")
    for axes, (name, score) in zip(
        np.ravel(figure.subplots(1, len(scores))), scores.items(), strict=True
    ):
        for label, bills, style in (
            ("30 rules", score.rules.values(), {"c": "silver", "s": 18}),
            ("the best of them", [score.rules[score.best_rule]], {"c": "darkorange", "s": 50}),
            ("auto", [score.ours], {"c": "royalblue", "marker": "*", "s": 160}),
        ):
            moves = [100 * bill.reroutes_per_round for bill in bills]
            axes.scatter(moves, [bill.delay_ms for bill in bills], label=label, **style)
        axes.set(title=name, xlabel="Reroutes in 100 rounds", ylabel="Mean delay (ms)")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=100)


def on_regimes() -> None:
    header("Invented delays", "`auto`, geometric mean", "Range", "Babel's")
    for name, regime in REGIMES.items():
        scores = [ratio_to_best_rule(PARALLEL, regime(np.random.default_rng(s))) for s in SEEDS]
        ratios = [score.ratio for score in scores]
        babel = geometric_mean(s.rules[BABEL].excess / s.rules[s.best_rule].excess for s in scores)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        row(name.replace("_", " "), f"{geometric_mean(ratios):.2f}", spread, f"{babel:.2f}")


def under_attack_and_load() -> None:
    header("Learner", "Regret against the adversary", "Error in link volumes: all, and worst link")
    roads = town(seed=0)
    wanted = roads.equilibrium()
    for learner in ("auto", "ogd", "ofw", "ewma", "leader"):
        driven = Driven(learner=learner)
        driven.round(10, 10)
        for _ in range(10_000):
            driven.round(*((110, 10) if driven.weight("x") >= 0.5 else (10, 110)))
        *_, volumes = roads.drive(Router(roads.network, learner), 300)
        errors = np.abs(volumes - wanted)
        settled = f"{errors.sum() / wanted.sum():.2%}, {(errors / wanted).max():.2%}"
        row(f"`{learner}`", f"{driven.regret:,.0f} ms", settled)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        folders = [Path(sys.argv[1]), *sorted(filter(Path.is_dir, Path(sys.argv[1]).iterdir()))]
        plot(on_recordings(folders[0]))
        for held_out in folders[1:]:
            on_recordings(held_out)
        found = (recording for folder in folders for recording in recordings(folder))
        parallel = [delays for _, network, delays in found if len(network.nodes) == 2]
    else:
        parallel = [REGIMES["level_shifts"](np.random.default_rng(seed)) for seed in SEEDS[:2]]
    lossy.report(parallel, SEEDS)
    on_regimes()
    under_attack_and_load()
    demand = Path(sys.argv[-1]) if len(sys.argv) > 2 else Path(sys.argv[-1]).parent / "demand"
    load.report(demand if demand.is_dir() else None)
