"""`auto` for flows whose rates are known: gradient projection on the total delay.

This is Bertsekas and Gallager's method. The linear step finds each flow's cheapest path by marginal
delay. Weight then moves to it from the flow's other paths, as far as lowers the total. Flows take
turns, and each sees the loads that the last has left, so they never all rush to one link.
"""

import numpy as np

from router.arrays import Floats, Ints
from router.flow.jit import kernel, lean_kernel
from router.flow.mixtures import WEIGHT, Mixtures
from router.flow.search import END
from router.learners.congestion import (
    Congestion,
    Detour,
    best_move_mbps,
    new_detour,
    plan_detour,
    proven_room_mbps,
    slope_ms,
    take_detour,
)

SWEEPS = 6
"""Over all flows, between two linear steps."""
LEAST_SHIFT = 1 / 256
"""Of a flow's weight. An agent cannot divide more finely."""
MOST_PATHS = 8
LEAST_GAIN = 0.02
"""Weight stays where it is until another path is cheaper by this share, plus the next."""
GAIN_IN_NOISES = 0.5
GAIN_IN_MARGINALS = 0.15
"""A share of the difference that load makes, which is known less well than a delay."""
GROWTH, FIRST_SHARE = 1.25, 0.1
"""Unless it is fleeing a queue, a flow loads a link of unknown capacity only to this many times
what that has carried before, plus this share of its own rate."""
LEAST_RATE_MBPS = 1e-9


@kernel
def level(
    model: Congestion,
    points: Mixtures,
    spans: tuple[Ints, Ints],
    rates_mbps: Floats,
    kinds: Ints,
    costs: Floats,
    noises: Floats,
) -> float:
    """Shift weight among the walks that each flow holds. Returns the most that any flow moved.

    `costs` and `noises` are those of empty links, by class. It changes `points`, and the model's
    loads.
    """
    (starts, ends), detour, most = spans, new_detour(2 * points.rows.shape[1]), 0.0
    for _ in range(SWEEPS):
        moved = 0.0
        for k in range(len(starts)):
            rate, figures = max(rates_mbps[k], LEAST_RATE_MBPS), (costs[kinds[k]], noises[kinds[k]])
            for old in range(starts[k], ends[k]):
                for new in range(starts[k], ends[k]):
                    if new != old and _may_shift(points, starts[k], ends[k], old, new):
                        share = _shift(model, points, old, new, rate, *figures, detour)
                        moved = max(moved, share)
        most = max(most, moved)
        if moved == 0:
            break
    return most


@lean_kernel
def _may_shift(points: Mixtures, start: int, end: int, old: int, new: int) -> bool:
    if points.parts[old, WEIGHT] == 0 or points.rows[new, 0] == END:
        return False
    in_use = 0
    for walk in range(start, end):
        in_use += points.parts[walk, WEIGHT] > 0
    return bool(in_use < MOST_PATHS or points.parts[new, WEIGHT] > 0)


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
    rows, held = points.rows, points.parts[old, WEIGHT]
    saving = plan_detour(model, rows[old], rows[new], costs, detour)
    slope = slope_ms(model, detour, 0.0)
    if saving - slope <= least_gain_ms(rows[new], costs, noises) + GAIN_IN_MARGINALS * abs(slope):
        return 0.0
    most = held * rate_mbps
    if saving > -slope:
        most = min(most, max(proven_room_mbps(model, detour, GROWTH) + FIRST_SHARE * rate_mbps, 0))
    share = best_move_mbps(model, detour, saving, most) / rate_mbps
    if held - share < LEAST_SHIFT:
        share = held
    elif share < LEAST_SHIFT:
        return 0.0
    take_detour(model, detour, share * rate_mbps)
    points.parts[old, WEIGHT] = held - share
    points.parts[new, WEIGHT] += share
    return float(share)


@lean_kernel
def least_gain_ms(path: Ints, costs: Floats, noises: Floats) -> float:
    """What a path must gain before weight moves to it, so that noise moves none."""
    total = variance = 0.0
    for arc in path:
        if arc != END:
            total, variance = total + costs[arc], variance + noises[arc] ** 2
    return float(LEAST_GAIN * total + GAIN_IN_NOISES * np.sqrt(variance))
