"""Routing under load, beside fixed shortest paths and the optimum.

Give a folder with abilene-links.txt and abilene-matrices.txt.gz, as CFR-RL publishes them. The
constants were chosen on `TUNING_DAYS`, and the figures are for `REPORTED_DAYS`.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import dijkstra

from benchmarks.mesh import under_load as beside_the_script
from benchmarks.timing import header, row
from lab.synthetic import loaded
from lab.synthetic.loaded import LoadedNetwork, Outcome, Reporting, Shape, dropped_share
from lab.synthetic.networks import network
from lab.synthetic.optimum import Optimum
from router import Router
from router.arrays import Floats
from router.network import Flow, Link, Network
from router.network.model import nodes_of
from router.protocol.names import Shard

MATRICES_A_DAY, ROUNDS_A_MATRIX = 288, 20
TUNING_DAYS, REPORTED_DAYS = (0, 1, 2), (3, 4, 5, 6)
KM_PER_MS, BUSIEST_USE = 200, 0.85
ROUNDS_TO_RECOVER = 5
MM1 = loaded.mm1(1.0)


class Demand:
    """A network and its traffic, scaled so that the busiest matrix just fits under 85%.

    One burst can be three times the rest of its day, which would leave the rest far from full. So
    the busiest twentieth of the matrices are first shrunk to the level of the next.
    """

    def __init__(self, links: list[Link], lengths: Floats, capacities: Floats, matrices: Floats):
        nodes = nodes_of(links)
        flows = tuple(Flow(f"{a}-{b}", a, b) for a, b in permutations(sorted(nodes), 2))
        self.network = Network(nodes, tuple(links), flows, directed=True)
        self.lengths_ms, self.capacities_mbps = lengths, capacities
        self.optimum = Optimum(self.network, lengths, capacities)
        uses = np.array([self.optimum.worst_use(each) for each in matrices])
        self.matrices = (
            matrices * (BUSIEST_USE / np.maximum(uses, np.quantile(uses, 0.95)))[:, None]
        )
        self._least: dict[Shape, float] = {}

    def blended(self) -> Iterator[Floats]:
        for first, second in pairwise(self.matrices):
            for step in range(ROUNDS_A_MATRIX):
                yield first + (second - first) * step / ROUNDS_A_MATRIX

    def world(self, shape: Shape, told: Reporting, routers: list[Router]) -> LoadedNetwork:
        links = self.network, self.lengths_ms, self.capacities_mbps
        return LoadedNetwork(*links, shape, told, routers)

    def against_optimum(self, outcomes: Sequence[Outcome], shape: Shape) -> float:
        """Total delay ÷ the least possible, over all rounds.

        That is solved for the middle of each blend. It is convex, so its mean is no less.
        """
        if shape not in self._least:
            middles = (
                np.array(list(self.blended()))
                .reshape(len(self.matrices) - 1, ROUNDS_A_MATRIX, -1)
                .mean(axis=1)
            )
            totals = (each.sum() * self.optimum.mean_delay_ms(each, shape) for each in middles)
            self._least[shape] = ROUNDS_A_MATRIX * sum(totals)
        return sum(each.mean_delay_ms * each.offered_mbps for each in outcomes) / self._least[shape]

    @cached_property
    def shortest_paths(self) -> Floats:
        """As `LoadedNetwork.shares`."""
        names, links = list(self.network.nodes), self.network.links
        arcs = {(names.index(k.src), names.index(k.dst)): arc for arc, k in enumerate(links)}
        graph = np.zeros((len(names), len(names)))
        graph[tuple(np.transpose(list(arcs)))] = self.lengths_ms
        previous = dijkstra(graph, return_predecessors=True)[1]
        shares = np.zeros((len(self.network.flows), len(links)))
        for flow, used in zip(self.network.flows, shares, strict=True):
            src, node = names.index(flow.src), names.index(flow.dst)
            while node != src:
                used[arcs[previous[src, node], node]], node = 1.0, previous[src, node]
        return shares


def abilene(folder: Path, day: int) -> Demand:
    table = np.loadtxt(folder / "abilene-links.txt", skiprows=2, dtype=int)
    links = [Link(f"n{src:02}", f"n{dst:02}") for src, dst in table[:, 1:3]]
    matrices = np.loadtxt(folder / "abilene-matrices.txt.gz")[:, ~np.eye(12, dtype=bool).ravel()]
    own = matrices[day * MATRICES_A_DAY : (day + 1) * MATRICES_A_DAY]
    return Demand(links, table[:, 3] / KM_PER_MS, table[:, 4] / 1000, own)


def invented(seed: int, nodes: int = 16, matrices: int = 100) -> Demand:
    """A ring with chords, links of three sizes, and traffic that wanders with sudden bursts."""
    rng = np.random.default_rng(seed)
    places, pairs = rng.uniform(0, 20, (nodes, 2)), {(k, (k + 1) % nodes) for k in range(nodes)}
    while len(pairs) < 1.75 * nodes:
        a, b = rng.choice(nodes, 2, replace=False).tolist()
        if (b, a) not in pairs:
            pairs.add((a, b))
    ends = [each for a, b in sorted(pairs) for each in ((a, b), (b, a))]
    lengths = np.array([np.linalg.norm(places[a] - places[b]) for a, b in ends])
    sizes = rng.choice([100.0, 300.0, 1000.0], len(pairs)).repeat(2)
    weights = rng.lognormal(0, 0.8, nodes)
    usual = np.outer(weights, weights)[~np.eye(nodes, dtype=bool)]
    swings = np.zeros((matrices, len(usual)))
    for k in range(1, matrices):
        swings[k] = 0.9 * swings[k - 1] + rng.normal(0, 0.15, len(usual))
    bursts = 1 + 3 * (rng.random(swings.shape) < 0.01)
    links = [Link(f"n{a:02}", f"n{b:02}") for a, b in ends]
    return Demand(links, lengths, sizes, usual * np.exp(swings) * bursts)


class Case(NamedTuple):
    label: str
    shape: Shape = MM1
    told: Reporting = loaded.EVERYTHING
    learner: str | None = "auto"
    """None for fixed shortest paths."""
    mode: str = "auto"
    shards: int = 1

    def world(self, demand: Demand) -> LoadedNetwork:
        if self.learner is None:
            world = demand.world(self.shape, self.told, [])
            world.shares = demand.shortest_paths
            return world
        flows = tuple(replace(flow, mode=self.mode) for flow in demand.network.flows)
        whole = replace(demand.network, flows=flows)
        shards = (whole.shard(Shard(number, self.shards)) for number in range(self.shards))
        return demand.world(self.shape, self.told, [Router(each, self.learner) for each in shards])


NOISY = Reporting(delay_noise=0.03, rate_noise=0.05)
CASES = (
    Case("fixed shortest paths", learner=None),
    Case("**`auto`**"),
    Case("3% noise in delays, 5% in rates", told=NOISY),
    Case("no loss reported", told=Reporting(loss=False)),
    Case("flows' rates only", told=Reporting(link_rates=False)),
    Case("links' rates only", told=Reporting(flow_rates=False)),
    Case("three shards", shards=3),
    Case("`mode: single`", mode="single"),
    Case("`mode: split`", mode="split"),
    Case("`ogd`", learner="ogd"),
    Case("`ofw`", learner="ofw"),
    Case("M/M/1, five times slower", loaded.mm1(5.0)),
    Case("a fourth-power queue", loaded.fourth_power),
    Case("no queue until full", loaded.buffer),
    Case("a policer, with no queue", loaded.policer),
    Case("**delays alone**", told=loaded.DELAYS_ALONE),
    Case("delays and loss alone", told=replace(loaded.DELAYS_ALONE, loss=True)),
    Case("delays alone, with 3% noise", told=replace(loaded.DELAYS_ALONE, delay_noise=0.03)),
)


def under_load(title: str, demands: Sequence[Demand], cases: Sequence[Case] = CASES) -> None:
    header(title, "Delay ÷ optimum", "Dropped", "Path changes a round", "Traffic moved a round")
    for case in cases:
        runs = [list(map(case.world(demand).round, demand.blended())) for demand in demands]
        ratios = [d.against_optimum(run, case.shape) for d, run in zip(demands, runs, strict=True)]
        drops, rounds = list(map(dropped_share, runs)), [each for run in runs for each in run]
        _, offered, _, moves, shifted = np.mean(rounds, axis=0)
        worst_ratio, worst_drop = f"{max(ratios):.3f}", f"{max(drops):.3%}"
        means = f"{np.mean(ratios):.3f} ({worst_ratio})", f"{np.mean(drops):.3%} ({worst_drop})"
        row(case.label, *means, f"{moves:.2f}", f"{shifted / offered:.2%}")


def rounds_with_drops(demand: Demand, case: Case) -> list[int]:
    """Now and then the busiest link fails, in a copy. Gives the last round with a drop, of 20.

    Where the rest could not carry the traffic under 90%, that is first turned down until it could.
    """
    world, results, rates = case.world(demand), [], list(demand.blended())
    for number, now in enumerate(rates[: -2 * ROUNDS_A_MATRIX]):
        world.round(now)
        if number % 200 != 100:
            continue
        trial, after = world.copy(), np.array(rates[number + 1 : number + 21])
        busiest = trial.network.links[(trial.loads_mbps / trial.capacities_mbps).argmax()].key
        both = (busiest, busiest.reversed())
        down = tuple(arc for arc, link in enumerate(trial.network.links) if link.key in both)
        use = max(demand.optimum.worst_use(each, down) for each in after[::19])
        if use < np.inf:
            trial.rounds(now * min(1, 0.9 / use), 10)
            trial.down = set(down)
            drops = [trial.round(each).dropped_mbps > 1e-6 for each in after * min(1, 0.9 / use)]
            results.append(len(drops) - drops[::-1].index(True) if any(drops) else 0)
    return results


def after_failures(demands: Sequence[Demand], cases: Sequence[Case]) -> None:
    header("The busiest link fails", "Failures", "Rounds with drops: median, most", "Over 5")
    for case in cases:
        rounds = np.concatenate([rounds_with_drops(demand, case) for demand in demands])
        figures = f"{np.median(rounds):g}, {rounds.max():g}", (rounds > ROUNDS_TO_RECOVER).sum()
        row(case.label, len(rounds), *figures)


def filling_flow() -> None:
    header("One flow fills whichever of two links it takes", "Moves in the first hour")
    for label, told in ("delays alone", loaded.DELAYS_ALONE), ("with rates", loaded.EVERYTHING):
        world = LoadedNetwork(network("az:x az:y"), [10, 12], [10, 10], MM1, told)
        world.can_divide = False
        row(label, sum(each.moves for each in world.rounds([10.0], 3600)))


def report(folder: Path | None) -> None:
    tables = {"Invented networks": [invented(seed) for seed in range(100, 103)]}
    if folder:
        tables = {"Abilene": [abilene(folder, day) for day in REPORTED_DAYS], **tables}
    for title, demands in tables.items():
        under_load(title, demands)
        after_failures(demands, [CASES[k] for k in (1, 2, 3, 6, 13)])
    filling_flow()
    beside_the_script()


if __name__ == "__main__":
    report(Path(sys.argv[1]) if len(sys.argv) > 1 else None)
