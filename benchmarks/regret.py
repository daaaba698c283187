"""Regret: of the papers' learners against T, and of every flow of a mesh under attack.

The papers' set is the flow polytope of a 4 × 4 grid, and the best point in hindsight comes from
Clarabel. Give `papers` or `mesh` to run only that part.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import count
from math import sqrt
from pathlib import Path
from statistics import median
from typing import NamedTuple

import clarabel
import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

from benchmarks.timing import duration, header, peak_mb, row, timed
from benchmarks.walks import RULES, DaemonLearner
from lab.synthetic.dags import conservation, grid
from lab.synthetic.relays import Relays
from router.arrays import Floats
from router.flow import FlowPolytope
from router.learners import LEARNERS, Learner, Memory
from router.learners.costs import Cost
from router.learners.papers.costs import Congestion, WorstUtilisation
from router.learners.papers.ofw_smoothed import SmoothedFrankWolfe

DAG, EDGES = grid(4), 24
FIRST_LINKS = DAG[0] == 0
HORIZONS = (128, 256, 512, 1024, 2048, 4096)
SEEDS = range(5)
ATTACKED_ROUNDS = 2000
PLOT = Path("docs/images/regret.png")

Rng = np.random.Generator
Stream = Callable[[Rng, Learner], Iterator[Cost]]


def noisy_congestion(rng: Rng, _: Learner) -> Iterator[Cost]:
    """The links out of the source congest, so no vertex will do, and the rest tie on average."""
    while True:
        yield Congestion(rng.uniform(0, 2, EDGES), FIRST_LINKS * rng.uniform(0, 1, EDGES))


def noisy_utilisation(rng: Rng, _: Learner) -> Iterator[Cost]:
    """The best point is at a lopsided corner of the cost, which smoothing shifts."""
    while True:
        loads = np.zeros(EDGES)
        loads[FIRST_LINKS] = rng.uniform(0.99, 1.01, 2) * [1, 4]
        yield WorstUtilisation(loads[None])


def attacks(rng: Rng, learner: Learner) -> Iterator[Floats]:
    """One unit on the link out of the source that has more weight, which punishes large steps,
    and a slowly fading toll on the path that the learner began with, which punishes small ones."""
    for t in count(1):
        heavier = np.eye(EDGES)[np.argmax(learner.point * FIRST_LINKS)]
        yield heavier + 0.3 * t**-0.25 * learner.memory.first_point * rng.uniform(0, 2, EDGES)


def attacked_congestion(rng: Rng, learner: Learner) -> Iterator[Cost]:
    return (Congestion(delays, np.full(EDGES, 1e-3)) for delays in attacks(rng, learner))


def attacked_utilisation(rng: Rng, learner: Learner) -> Iterator[Cost]:
    return (WorstUtilisation(loads[None]) for loads in attacks(rng, learner))


class Case(NamedTuple):
    learner: str
    setting: str
    stream: Stream
    exponent: float
    step: float | None = None
    """A fixed step, which is the wrong schedule."""


CASES = (
    Case("ofw-stochastic", "stochastic, smooth", noisy_congestion, 1 / 2),
    Case("ofw-smoothed", "stochastic, non-smooth", noisy_utilisation, 2 / 3),
    Case("ofw", "adversarial, smooth", attacked_congestion, 3 / 4),
    Case("ofw", "adversarial, non-smooth", attacked_utilisation, 3 / 4),
    Case("ogd", "adversarial, smooth", attacked_congestion, 1 / 2),
    Case("ogd-lazy", "adversarial, smooth", attacked_congestion, 1 / 2),
    Case("hedge", "adversarial, smooth", attacked_congestion, 1 / 2),
    Case("ofw-stochastic", "stochastic, smooth", noisy_congestion, 1 / 2, 1.0),
    Case("ofw", "adversarial, smooth", attacked_congestion, 3 / 4, 1.0),
    Case("ogd", "adversarial, smooth", attacked_congestion, 1 / 2, 1.0),
)


def least_total(costs: list[Cost]) -> float:
    """A quadratic programme in x, or for utilisations a linear one in x and each round's worst."""
    matrix, supply = conservation(*DAG)
    rounds, identity = len(costs), sparse.identity(EDGES)
    if isinstance(costs[0], Congestion):
        linear = sum(cost.idle for cost in costs) / rounds
        quadratic = sparse.diags(2 * sum(cost.slope for cost in costs) / rounds)
        constraints = sparse.vstack([matrix, -identity])
    else:
        linear = np.r_[np.zeros(EDGES), np.full(rounds, 1 / rounds)]
        quadratic = sparse.csc_matrix((len(linear), len(linear)))
        loads = sparse.csr_matrix(np.vstack([np.diag(c.loads[0]) for c in costs]))
        loaded = loads.getnnz(axis=1) > 0
        worst = sparse.kron(sparse.identity(rounds), np.ones((EDGES, 1))).tocsr()
        constraints = sparse.bmat(
            [[matrix, None], [-identity, None], [loads[loaded], -worst[loaded]]]
        )
    slack = constraints.shape[0] - len(supply)
    cones = [clarabel.ZeroConeT(len(supply)), clarabel.NonnegativeConeT(slack)]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    problem = quadratic.tocsc(), linear, constraints.tocsc(), np.r_[supply, np.zeros(slack)]
    return rounds * clarabel.DefaultSolver(*problem, cones, settings).solve().obj_val


def bound(case: Case, memory: Memory, polytope: FlowPolytope) -> float:
    """For the learner's own schedule. The stochastic ones are in expectation; see the docs."""
    scale, t = memory.largest_norm * polytope.diameter, memory.rounds
    if case.learner == "ofw-stochastic":
        return (5 * scale + 2 * polytope.diameter**2) * sqrt(t)
    if case.learner == "ofw-smoothed":
        return (6 + sqrt(EDGES)) * scale * t ** (2 / 3)
    return LEARNERS[case.learner](polytope, memory, None).regret_bound()


def play(case: Case, seed: int) -> tuple[list[float], list[float], float]:
    """Regret and bound at each horizon, and the median time of a round."""
    rng, polytope = np.random.default_rng(seed), FlowPolytope(*DAG)
    memory = Memory.starting_at(polytope.linear_step(rng.random(EDGES)))
    if case.learner == "ofw-smoothed":
        learner: Learner = SmoothedFrankWolfe(polytope, memory, rng)
    elif case.learner in RULES:
        learner = DaemonLearner(case.learner, DAG, memory.point, case.step or 0.0)
        memory = learner.memory
    else:
        learner = LEARNERS[case.learner](polytope, memory, case.step)
    costs, paid, regrets, bounds, times = [], 0.0, [], [], []
    for t, cost in zip(range(1, HORIZONS[-1] + 1), case.stream(rng, learner), strict=False):
        costs.append(cost)
        paid += cost.value(learner.point)
        times.append(timed(learner.learn, cost)[0])
        if t in HORIZONS:
            regrets.append(paid - least_total(costs))
            bounds.append(bound(case, memory, polytope))
    return regrets, bounds, median(times)


def papers() -> None:
    header("Learner", "Costs", "Exponent in theory", "Fitted", "Regret ÷ bound", "Time for a round")
    figure = Figure(figsize=(15, 6.4), layout="constrained")
    for case, axes in zip(
        CASES, figure.subplots(2, 5, sharex=True, sharey=True).ravel(), strict=True
    ):
        regrets, bounds, times = zip(*(play(case, seed) for seed in SEEDS), strict=True)
        mean = np.mean(regrets, axis=0)
        fitted, _ = np.polyfit(np.log(HORIZONS), np.log(mean), 1)
        worst = np.max(np.divide(regrets, bounds))
        figures = f"{case.exponent:.2f}", f"{fitted:.2f}", f"{worst:.2g}", duration(median(times))
        wrong = ", wrong step" if case.step else ""
        row(f"`{case.learner}`{wrong}", case.setting, *figures)
        colour = "crimson" if case.step else "royalblue"
        axes.loglog(HORIZONS, np.transpose(regrets), color=colour, alpha=0.2)
        axes.loglog(HORIZONS, mean, "o-", color=colour, label=f"regret, T^{fitted:.2f}")
        limit = np.mean(bounds, axis=0)
        axes.loglog(HORIZONS, limit, "k--", label=f"bound, T^{case.exponent:.2f}")
        axes.set_title(f"{case.learner}{wrong}\n{case.setting}", fontsize=10)
        axes.set_xticks(HORIZONS[::2], labels=map(str, HORIZONS[::2]))
        axes.minorticks_off()
        axes.legend(frameon=False, fontsize=9)
    figure.supxlabel("Rounds, T")
    figure.supylabel("Regret")
    figure.savefig(PLOT, dpi=90)


def mesh() -> None:
    header("Flows under attack", "Guarded", "Worst regret", "Regret ÷ bound", "A round", "Peak")
    for nodes in (50, 99):
        relays = Relays(nodes)
        times = [timed(relays.round, relays.attack())[0] for _ in range(ATTACKED_ROUNDS)]
        snapshot = relays.router.snapshot()
        regrets = snapshot.accounts["regret_ms"]
        worst = f"{regrets.max():,.0f} ms", f"{np.max(regrets / snapshot.bounds_ms):.2f}"
        costs = duration(median(times)), f"{peak_mb():.0f} MB"
        row(f"{len(regrets):,}", f"{len(snapshot.guarded):,}", *worst, *costs)


if __name__ == "__main__":
    for part in (mesh, papers):
        if sys.argv[1:] in ([], [part.__name__]):
            part()
