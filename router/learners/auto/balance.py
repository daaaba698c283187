"""`auto` for flows whose rates are known: gradient projection on the total delay.

This is Bertsekas and Gallager's method. The linear step finds each flow's cheapest path by marginal
delay. Weight then moves to it from the flow's other paths, as far as lowers the total. Flows take
turns, and each sees the loads that the last has left, so they never all rush to one link.
"""

import numpy as np

from router.arrays import Floats, Ints
from router.flow.jit import lean_kernel
from router.flow.mixtures import WEIGHT, Mixtures
from router.flow.search import END, cost_along
from router.learners.congestion import (
    Congestion,
    Detour,
    added_cost,
    arc_marginal_ms,
    best_move_mbps,
    joins_full_shaper,
    new_detour,
    plan_detour,
    proven_room_mbps,
    slope_ms,
    take_detour,
)

SWEEPS = 4
"""Over all flows, between two linear steps."""
SETTLED_BELOW = 0.003
"""The rest is left for the next round once a sweep takes less than this share off the total."""
LEAST_SHIFT = 1 / 256
"""Of a flow's weight. An agent cannot divide more finely."""
LEAST_SHIFT_IF_FULL = 0.06
"""Onto a full shaper, where weights decide only how many connections share it."""
MOST_PATHS = 8
LEAST_GAIN = 0.02
"""Weight stays where it is until another path is cheaper by this share, plus the next."""
GAIN_IN_NOISES = 0.5
GAIN_IN_MARGINALS = 0.15
"""A share of the difference that load makes, which is known less well than a delay."""
WORTHWHILE = 0.05
"""A shift must gain what it would if this share of the flow moved for that least gain."""
GROWTH, FIRST_SHARE = 1.25, 0.1
"""Unless it is fleeing a queue, a flow loads a link of unknown capacity only to this many times
what that has carried before, plus this share of its own rate."""
LEAST_RATE_MBPS = 1e-9


def level(
    model: Congestion,
    points: Mixtures,
    spans: tuple[Ints, Ints],
    rates_mbps: Floats,
    kinds: Ints,
    costs: Floats,
    noises: Floats,
) -> bool:
    """Shift weight among the walks that each flow holds. Says whether that gained much.

    `costs` and `noises` are those of empty links, by class. It changes `points`, and the model's
    loads.
    """
    work = new_detour(2 * points.rows.shape[1]), np.empty(len(points.owners))
    return _level(model, points, *spans, rates_mbps, kinds, costs, noises, *work)


@lean_kernel
def _level(
    model: Congestion,
    points: Mixtures,
    starts: Ints,
    ends: Ints,
    rates_mbps: Floats,
    kinds: Ints,
    all_costs: Floats,
    all_noises: Floats,
    detour: Detour,
    prices: Floats,
) -> bool:
    for sweep in range(SWEEPS):
        gain = total = 0.0
        for k in range(len(starts)):
            rate, costs = max(rates_mbps[k], LEAST_RATE_MBPS), all_costs[kinds[k]]
            new, noises = (
                _cheapest(model, points, starts[k], ends[k], costs, prices),
                all_noises[kinds[k]],
            )
            total += rate * cost_along(points.rows[new], costs)
            for old in range(starts[k], ends[k]):
                if points.parts[old, WEIGHT] > 0 and prices[old] > (1 + LEAST_GAIN) * prices[new]:
                    gain += _shift(model, points, old, new, rate, costs, noises, detour)
        if gain <= SETTLED_BELOW * total:
            return sweep > 0
    return True


@lean_kernel
def _cheapest(
    model: Congestion, points: Mixtures, start: int, end: int, costs: Floats, prices: Floats
) -> int:
    """Fill in the walks' marginal prices. Returns the cheapest one that may be given weight."""
    in_use, cheapest = 0, END
    for walk in range(start, end):
        in_use += points.parts[walk, WEIGHT] > 0
    for walk in range(start, end):
        prices[walk] = 0.0
        for hop in range(points.rows.shape[1]):
            if points.rows[walk, hop] == END:
                break
            prices[walk] += costs[points.rows[walk, hop]] + arc_marginal_ms(
                model, points.rows[walk, hop]
            )
        has_room = in_use < MOST_PATHS or points.parts[walk, WEIGHT] > 0
        if (
            has_room
            and points.rows[walk, 0] != END
            and (cheapest == END or prices[walk] < prices[cheapest])
        ):
            cheapest = walk
    return cheapest


@lean_kernel
def _shift(
    model: Congestion,
    points: Mixtures,
    old: int,
    new: int,
    rate_mbps: float,
    costs: Floats,
    noises: Floats,
    detour: Detour,
) -> float:
    """Returns the fall in the total delay."""
    rows, held = points.rows, points.parts[old, WEIGHT]
    saving = plan_detour(model, rows[old], rows[new], costs, detour)
    slope, least_gain = slope_ms(model, detour, 0.0), least_gain_ms(rows[new], costs, noises)
    if saving - slope <= least_gain + GAIN_IN_MARGINALS * abs(slope):
        return 0.0
    most = held * rate_mbps
    if saving > -slope:
        most = min(most, max(proven_room_mbps(model, detour, GROWTH) + FIRST_SHARE * rate_mbps, 0))
    moved = best_move_mbps(model, detour, saving, most)
    share, gain = moved / rate_mbps, saving * moved - added_cost(model, detour, moved)
    least_shift = LEAST_SHIFT_IF_FULL if joins_full_shaper(model, detour) else LEAST_SHIFT
    if held - share < LEAST_SHIFT:
        share = held
    elif share < least_shift or gain < WORTHWHILE * least_gain * rate_mbps:
        return 0.0
    take_detour(model, detour, share * rate_mbps)
    points.parts[old, WEIGHT] = held - share
    points.parts[new, WEIGHT] += share
    return gain


@lean_kernel
def least_gain_ms(path: Ints, costs: Floats, noises: Floats) -> float:
    """What a path must gain before weight moves to it, so that noise moves none."""
    variance = 0.0
    for arc in path:
        variance += noises[arc] ** 2 if arc != END else 0.0
    return float(LEAST_GAIN * cost_along(path, costs) + GAIN_IN_NOISES * np.sqrt(variance))
