"""A learner's bill beside that of the best rule "smooth, then switch past a margin".

A route chosen in one round pays the delays of the next, and a reroute costs a tenth of a round.
The excess is that bill over the delay of a router that knows each round in advance, less one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from router import Router
from router.arrays import Floats, Ints
from router.engine.links.prices import Access
from router.engine.routes.finder import RouteFinder
from router.engine.stopwatch import Stopwatch
from router.flow.search import END, widened
from router.network import Network
from router.network.arcs import Arcs

GAINS = (1.0, 0.5, 0.25, 0.164, 0.08, 0.03)
MARGINS = (0.0, 0.01, 0.03, 0.1, 0.2)
SKIPPED_ROUNDS = 5


class Bill(NamedTuple):
    excess: float
    delay_ms: float
    reroutes_per_round: float


class Score(NamedTuple):
    ours: Bill
    rules: dict[tuple[float, float], Bill]

    @property
    def best_rule(self) -> tuple[float, float]:
        return min(self.rules, key=self.rules.__getitem__)

    @property
    def ratio(self) -> float:
        return self.ours.excess / self.rules[self.best_rule].excess


def shortest_paths(network: Network) -> Callable[[Floats], Ints]:
    """A search for every flow's path, given each direction's cost."""
    arcs, closed = Arcs(network), np.zeros(len(network.nodes), np.bool_)
    finder = RouteFinder(arcs, np.zeros(len(network.flows), np.int64), Stopwatch())
    access = Access(np.zeros(len(arcs), np.int64), closed, closed)
    return lambda costs: finder.search(costs[None], access, finder.everyone).best.rows


def _stacked(rounds: list[Ints]) -> Ints:
    width = max(rows.shape[1] for rows in rounds)
    return np.array([widened(rows, width) for rows in rounds])


def _paid(paths: Ints, delays: Floats) -> Floats:
    """[round, flow], for paths as [round, flow, hop]."""
    picked = delays[np.arange(len(delays))[:, None, None], paths]
    return (picked * (paths != END)).sum(axis=2)


def _with_margin(cheapest: Ints, smoothed: Floats, margin: float) -> Ints:
    held, enough = cheapest.copy(), _paid(cheapest, smoothed) + 1e-9
    padded = np.c_[smoothed * (1 - margin), np.zeros(len(smoothed))]
    for t in range(1, len(held)):
        stays = padded[t, held[t - 1]].sum(axis=1) <= enough[t]
        held[t, stays] = held[t - 1, stays]
    return held


def ratio_to_best_rule(
    network: Network, delays: Floats, learner: str = "auto", gains: Sequence[float] = GAINS
) -> Score:
    """`delays` has a row for each round, and a column for each direction of each link."""
    arcs = Arcs(network)

    def cheapest(costs: Floats) -> Ints:
        return _stacked(list(map(shortest_paths(network), costs)))

    ideal_ms = _paid(cheapest(delays), delays)[SKIPPED_ROUNDS:].mean(axis=0)

    def bill(paths: Ints) -> Bill:
        in_force = paths[SKIPPED_ROUNDS - 1 : -1]
        delay_ms = _paid(in_force, delays[SKIPPED_ROUNDS:]).mean(axis=0)
        moves = np.diff(in_force, axis=0).any(axis=2).mean(axis=0)
        excess = (delay_ms + 0.1 * ideal_ms * moves).sum() / ideal_ms.sum() - 1
        return Bill(excess, delay_ms.mean(), moves.mean())

    rules = {}
    for gain in gains:
        smoothed = delays[0] + lfilter([gain], [1, gain - 1], delays - delays[0], axis=0)
        paths = cheapest(smoothed)
        rules |= {(gain, m): bill(_with_margin(paths, smoothed, m)) for m in MARGINS}

    router, chosen = Router(network, learner), []
    for now, row in enumerate(delays.tolist()):
        for link, delay in zip(arcs.keys, row, strict=True):
            router.observe(link.src, link.dst, delay, link=link.id)
        router.step(now * network.interval)
        chosen.append(router.snapshot().published.rows)
    return Score(bill(_stacked(chosen)), rules)
