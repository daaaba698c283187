"""Route quality on links that lose packets and go out, beside the best rule tuned in hindsight.

Loss and outages of known rates are laid over the delays of parallel links, and probed with a few
packets a round. A route chosen in one round pays the true cost of the next, as docs/links.md states
it, and a reroute costs a tenth of a round. The excess is that bill over the bill of a router that
knows each round in advance, less one.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from numba import njit

from benchmarks.rules import MARGINS, SKIPPED_ROUNDS
from benchmarks.timing import header, row
from router import Router, build_network
from router.arrays import Floats, Ints
from router.engine.links.prices import DARK_SECOND_MS, RESTART_SECONDS
from router.network.classes import TCP

PACKETS = (1, 4, 10)
DELAY_GAINS = (1.0, 0.5, 0.25, 0.08)
LOSS_GAINS = (0.3, 0.1, 0.03, 0.01, 0.003)
HOLD_DOWN_ROUNDS = (0, 5, 30, 120)
SILENT_REPORTS_TO_FAIL = (1, 2, 3)
RULES = np.array(
    list(product(DELAY_GAINS, LOSS_GAINS, MARGINS, HOLD_DOWN_ROUNDS, SILENT_REPORTS_TO_FAIL))
)

LOSS_MS, LOSS_DELAYS = TCP.loss_ms, TCP.loss_delays

Shape = tuple[int, int]
Trouble = Callable[[np.random.Generator, Shape], Floats]
"""Gives the true loss of each round and link. A loss of 1 is an outage."""


def _spells(
    rng: np.random.Generator,
    shape: Shape,
    gaps: list[float],
    length: float,
    losses: tuple[float, float],
) -> Floats:
    """Spells of loss, of this mean length. Each link has one of `gaps` as its mean between them."""
    loss = np.zeros(shape)
    for link, gap in enumerate(rng.choice(gaps, shape[1])):
        start = rng.geometric(1 / gap)
        while start < shape[0]:
            end = start + rng.geometric(1 / length)
            loss[start:end, link] = rng.uniform(*losses)
            start = end + rng.geometric(1 / gap)
    return loss


def steady_loss(rng: np.random.Generator, shape: Shape) -> Floats:
    return np.zeros(shape) + rng.choice([0.001, 0.005, 0.01, 0.02, 0.05], shape[1])


def short_bursts(rng: np.random.Generator, shape: Shape) -> Floats:
    return _spells(rng, shape, [30, 100, 300, 1000], 3, (0.1, 0.6))


def long_bursts(rng: np.random.Generator, shape: Shape) -> Floats:
    return _spells(rng, shape, [200, 600, 2000], 60, (0.03, 0.3))


def outages(rng: np.random.Generator, shape: Shape) -> Floats:
    return _spells(rng, shape, [100, 300, 1000, 3000], 10, (1, 1))


def all_of_them(rng: np.random.Generator, shape: Shape) -> Floats:
    kinds = steady_loss, short_bursts, long_bursts, outages
    return 1 - np.prod([1 - kind(rng, shape) for kind in kinds], axis=0)


TROUBLES: dict[str, Trouble] = {
    kind.__name__.replace("_", " "): kind
    for kind in (steady_loss, short_bursts, long_bursts, outages, all_of_them)
}


class Outcome(NamedTuple):
    ratio: float
    """Of our excess to the best rule's."""
    reroutes: int
    rival_reroutes: int


@njit
def _cost(delay: float, loss: float) -> float:
    if loss >= 1:
        return DARK_SECOND_MS
    return min(delay + 100 * loss / (1 - loss) * (LOSS_MS + LOSS_DELAYS * delay), DARK_SECOND_MS)


@njit
def _follow(rule: Floats, delays: Floats, lost: Ints, sent: int) -> Ints:
    """Smooth delay and loss, shun a failed link until its hold-down ends, and keep a margin."""
    delay_gain, loss_gain, margin, hold_down, silent_to_fail = rule
    links = delays.shape[1]
    delay, loss, costs = delays[0].copy(), np.zeros(links), np.empty(links)
    silent, held_until = np.zeros(links), np.zeros(links)
    chosen, link = np.empty(len(delays), np.int64), 0
    for t in range(len(delays)):
        for k in range(links):
            silent[k] = (silent[k] + 1) * (lost[t, k] == sent)
            if silent[k] >= silent_to_fail:
                held_until[k] = t + 1 + hold_down
            else:
                loss[k] += loss_gain * (lost[t, k] / sent - loss[k])
            if not silent[k]:
                delay[k] += delay_gain * (delays[t, k] - delay[k])
            shunned = 1e5 * (t < held_until[k]) + 1e7 * (silent[k] >= silent_to_fail)
            costs[k] = _cost(delay[k], loss[k]) + shunned
        if t == 0 or costs.min() < costs[link] * (1 - margin) - 1e-9:
            link = costs.argmin()
        chosen[t] = link
    return chosen


def _ours(delays: Floats, lost: Ints, sent: int) -> Ints:
    """With no route, a flow stays where it was, as its packets would."""
    ids = [str(k) for k in range(delays.shape[1])]
    links = [{"src": "a", "dst": "z", "id": each} for each in ids]
    router = Router(build_network({"directed": True, "links": links, "flows": "all"}))
    chosen, link = [], 0
    for now, figures in enumerate(zip(delays.tolist(), lost.tolist(), strict=True)):
        for each, delay, missing in zip(ids, *figures, strict=True):
            router.observe("a", "z", delay, missing / sent, each, sent=sent)
        for route in router.step(now):
            link = int(route.links[0]) if route.links else link
        chosen.append(link)
    return np.array(chosen)


def play(delays: Floats, trouble: Trouble, sent: int, seeds: Iterable[int]) -> Outcome:
    """One case. The rival is the one rule that did best over all its seeds."""
    *rules, ours = np.sum([_bills(delays, trouble, sent, seed) for seed in seeds], axis=0).tolist()
    rival = min(rules)
    return Outcome(ours[0] / rival[0], int(ours[1]), int(rival[1]))


def _bills(delays: Floats, trouble: Trouble, sent: int, seed: int) -> list[tuple[float, int]]:
    """The excess and the reroutes of each rule, and last of the router."""
    rng = np.random.default_rng(seed)
    loss = trouble(rng, delays.shape)
    lost, costs = rng.binomial(sent, loss), np.vectorize(_cost)(delays, loss)
    rounds = np.arange(SKIPPED_ROUNDS, len(delays))
    ideal_ms = costs[rounds].min(axis=1).mean()

    def excess(chosen: Ints) -> tuple[float, int]:
        used = chosen[rounds - 1]
        stalls = np.count_nonzero(np.diff((loss[rounds, used] >= 1).astype(int), prepend=0) > 0)
        reroutes = np.count_nonzero(np.diff(used))
        penalties = stalls * RESTART_SECONDS * DARK_SECOND_MS + reroutes * 0.1 * ideal_ms
        return (costs[rounds, used].sum() + penalties) / len(rounds) / ideal_ms - 1, reroutes

    choices = *(_follow(rule, delays, lost, sent) for rule in RULES), _ours(delays, lost, sent)
    return list(map(excess, choices))


def report(recordings: Sequence[Floats], seeds: Sequence[int]) -> None:
    """Each cell is a geometric mean over the recordings."""
    header("Trouble", *(f"{sent} a report" for sent in PACKETS), "Worst case", "Reroutes ÷ rival's")
    every_ratio = []
    for name, trouble in TROUBLES.items():
        cells = [
            [
                play(delays, trouble, sent, [100 * seed + k for seed in seeds])
                for k, delays in enumerate(recordings)
            ]
            for sent in PACKETS
        ]
        ratios, reroutes, rivals = np.transpose([case for cell in cells for case in cell])
        means = (geometric_mean(case.ratio for case in cell) for cell in cells)
        row(
            name, *(f"{mean:.2f}" for mean in (*means, ratios.max(), reroutes.sum() / rivals.sum()))
        )
        every_ratio += ratios.tolist()
    row("geometric mean", f"**{geometric_mean(every_ratio):.2f}**", *[""] * 4)
