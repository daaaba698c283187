"""Which paths one TCP connection may use at once, and whether that has done it any good."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from math import inf
from statistics import median
from typing import NamedTuple

from router.agent.core.paths import Path

LEAST_CLOSE_MS, MOST_CLOSE_MS = 8.0, 30.0
"""One-way delays are close if they differ by no more than the shortest round trip, kept within
these. BBR has only twice that round trip's worth in flight, so it collapses on a slower path."""
BOND_TOLERANCE = 1.25
"""A bond goes on until its delays are this much further apart than that."""
MOST_LOSS = 0.005
"""There and back. TCP would slow down on all of its paths for the loss on one."""
GROWTH = 1.5
"""At each reading, of what a bond sends over a link that it has yet to fill."""
INCUMBENCY = 1.25
"""A connection leaves its lane only for one that is this much heavier."""
HOPE = 1.3
"""Enough for a connection to try a link that has yet to be filled."""
SETTLING_READINGS, JUDGED_READINGS, LEAST_GAIN = 1, 3, 0.85
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5.0, 320.0

Lane = frozenset[Path]
"""The paths that a bucket's packets take: one, unless it is bonded."""


class Quality(NamedTuple):
    delay_ms: float
    is_lossy: bool = False
    capacity_mbps: float | None = None
    """Known only for a single link of the node's own. Infinite until that has been filled."""


def widths_of(
    weights: Mapping[Path, float],
    qualities: Mapping[Path, Quality],
    least_mbps: Mapping[Path, float],
) -> dict[Path, float]:
    """How much each path can carry, as a share of them all.

    The daemon learns its weights from traffic that follows them, which a lone connection does not.
    So the node's own figures come first, where it has them. `least_mbps` is for links that
    it has not filled. Those are taken to be wider than the rest, or they never would be.
    """
    found = {}
    for path in weights:
        capacity_mbps = qualities[path].capacity_mbps
        if capacity_mbps is None:
            return dict(weights)
        if 0 < capacity_mbps < inf:
            found[path] = capacity_mbps
    if not found:
        return dict(weights)
    hoped_mbps = HOPE * max(found.values())
    scale = sum(found.values()) / sum(weights[path] for path in found)
    widths = {
        path: found.get(path) or max(scale * weight, least_mbps.get(path, 0.0), hoped_mbps)
        for path, weight in weights.items()
    }
    return {path: width / sum(widths.values()) for path, width in widths.items()}


def lanes_for(
    count: int,
    weights: Mapping[Path, float],
    qualities: Mapping[Path, Quality],
    in_use: Collection[Lane],
) -> list[Lane]:
    """The heaviest that so many connections can fill. Only paths in `qualities` are bonded."""

    def weight_of(lane: Lane) -> float:
        return sum(weights[path] for path in lane)

    bonds = {
        lane for lane in in_use if len(lane) > 1 and _can_bond(lane, qualities, BOND_TOLERANCE)
    }
    lanes = [frozenset([path]) for path in weights if not any(path in bond for bond in bonds)]
    lanes += bonds
    while len(lanes) > count:
        pairs = (one | other for one, other in combinations(lanes, 2))
        close = [lane for lane in pairs if _can_bond(lane, qualities)]
        if not close:
            break
        # Several connections should have alike shares. One should have all that it can.
        bond = max(close, key=weight_of) if count == 1 else min(close, key=weight_of)
        lanes = [bond, *(lane for lane in lanes if not lane <= bond)]

    def merit(lane: Lane) -> float:
        is_in_use = any(lane & each for each in in_use)
        return weight_of(lane) * (INCUMBENCY if is_in_use else 1)

    return sorted(lanes, key=merit, reverse=True)[:count]


def _can_bond(
    paths: Iterable[Path], qualities: Mapping[Path, Quality], tolerance: float = 1.0
) -> bool:
    delays_ms = []
    for path in paths:
        if path not in qualities or qualities[path].is_lossy:
            return False
        delays_ms.append(qualities[path].delay_ms)
    close_ms = min(max(2 * min(delays_ms), LEAST_CLOSE_MS), MOST_CLOSE_MS)
    return max(delays_ms) - min(delays_ms) <= tolerance * close_ms


class BondTrial:
    """Weights may be wrong, and a far link lossy. So a bond must carry what one path did."""

    def __init__(self) -> None:
        self._unbonded_mbps: float | None = None
        self._bonded_mbps: deque[float] = deque(maxlen=SETTLING_READINGS + JUDGED_READINGS)
        self._paused_until, self._pause_seconds = -inf, FIRST_PAUSE_SECONDS

    def restart(self) -> None:
        """The connections are others now."""
        self._unbonded_mbps = None
        self._bonded_mbps.clear()

    def note_unbonded(self, rate_mbps: float) -> None:
        self.restart()
        self._unbonded_mbps = rate_mbps

    def note_bonded(self, rate_mbps: float, now: float) -> None:
        self._bonded_mbps.append(rate_mbps)
        judged = list(self._bonded_mbps)[SETTLING_READINGS:]
        if self._unbonded_mbps is None or len(judged) < JUDGED_READINGS:
            return
        if min(judged) > self._unbonded_mbps:
            self._pause_seconds = FIRST_PAUSE_SECONDS
        elif median(judged) < LEAST_GAIN * self._unbonded_mbps:
            self._paused_until = now + self._pause_seconds
            self._pause_seconds = min(4 * self._pause_seconds, LONGEST_PAUSE_SECONDS)
            self.restart()

    def allows_bonds(self, now: float) -> bool:
        return self._unbonded_mbps is not None and now >= self._paused_until
