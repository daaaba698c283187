"""Draws that follow changing weights exactly, and change as seldom as that allows."""

import numpy as np

from router.arrays import Bools, Floats, Indices, Ints
from router.flow.jit import lean_kernel
from router.flow.mixtures import ANCHOR, ANNOUNCED, DRAWN, PARTS, SHARE, WEIGHT, Mixtures
from router.flow.search import END

LEAST_SHARE = 1e-5
"""A walk with less weight is not played."""
DUST = 1e-12
KEPT_DOWN_TO = 0.5
"""A steady flow keeps its path until that has less than this share of the heaviest one's weight."""
COLUMNS = len(PARTS)


def redraw(
    points: Mixtures, flows: Ints, tails: Indices, dice: Ints, patience: Floats, is_steady: Bools
) -> tuple[Mixtures, Bools]:
    """Play the flows' weights. Also says which flows are to announce their shares.

    Loops are erased, which never makes a walk slower. The draw changes with probability equal to
    the share that moved: the maximal coupling. A flow announces when its draw changes, or once the
    share that has moved since it last did is more than its `patience`. `dice` seed the draws.

    A flow that `is_steady` does not draw. It takes its heaviest path, and keeps that while it can.
    """
    room = 2 * len(points.owners) + 1
    owners, rows = np.empty(room, np.int64), np.empty((room, points.rows.shape[1]), np.int64)
    after, announces = Mixtures(owners, rows, np.empty((room, COLUMNS))), np.empty(len(flows), bool)
    spans = points.spans(flows)
    count = _redraw(
        points, *spans, tails, dice, patience, is_steady, after, np.empty(room), announces
    )
    return Mixtures._make(each[:count].copy() for each in after), announces


@lean_kernel
def _redraw(
    before: Mixtures,
    starts: Ints,
    ends: Ints,
    tails: Indices,
    dice: Ints,
    patience: Floats,
    is_steady: Bools,
    after: Mixtures,
    shares: Floats,
    announces: Bools,
) -> int:
    owners, rows, parts = after
    first = 0
    for k in range(len(starts)):
        end, weight, played = first, 0.0, 0.0
        for walk in range(starts[k], ends[k]):
            for hop in range(rows.shape[1]):
                rows[end, hop] = before.rows[walk, hop]
            at = _listed(after, shares, first, end)
            end = max(end, at + 1)
            for column in range(COLUMNS):
                parts[at, column] += before.parts[walk, column]
            weight += before.parts[walk, WEIGHT]
        for walk in range(first, end):
            if parts[walk, WEIGHT] >= LEAST_SHARE:
                has_loop = _erase_loops(rows, tails, walk, end)
                at = _listed(after, shares, first, end) if has_loop else walk
                end = max(end, at + 1)
                shares[at] += parts[walk, WEIGHT]
                played += parts[walk, WEIGHT]
        moved = 0.0
        for walk in range(first, end):
            shares[walk] = shares[walk] / played if played else 0.0
            moved += max(0.0, parts[walk, ANNOUNCED] - shares[walk])
        if is_steady[k]:
            has_changed = _take_heaviest(parts, shares, first, end)
        else:
            has_changed = _couple(parts, shares, first, end, dice[k])
        announces[k] = has_changed or moved > patience[k]
        for walk in range(first, end):
            parts[walk, SHARE] = shares[walk]
            parts[walk, ANNOUNCED] = shares[walk] if announces[k] else parts[walk, ANNOUNCED]
            parts[walk, WEIGHT] = parts[walk, WEIGHT] / weight if parts[walk, WEIGHT] > DUST else 0
            if parts[walk, WEIGHT] + parts[walk, ANCHOR] + shares[walk] + parts[walk, ANNOUNCED]:
                owners[first] = before.owners[starts[k]]
                for hop in range(rows.shape[1]):
                    rows[first, hop] = rows[walk, hop]
                for column in range(COLUMNS):
                    parts[first, column] = parts[walk, column]
                first += 1
    return first


@lean_kernel
def _listed(table: Mixtures, shares: Floats, first: int, end: int) -> int:
    """Where the walk in row `end` first stands. If it is new, its parts are set to 0."""
    rows, width = table.rows, table.rows.shape[1]
    for walk in range(first, end):
        hop = 0
        while hop < width and rows[walk, hop] == rows[end, hop]:
            hop += 1
        if hop == width:
            return walk
    shares[end] = 0.0
    for column in range(COLUMNS):
        table.parts[end, column] = 0.0
    return end


@lean_kernel
def _erase_loops(rows: Ints, tails: Indices, walk: int, path: int) -> bool:
    """Write the walk in row `path`, leaving each node by its last exit. Says if it had a loop."""
    hop, width, has_loop = 0, rows.shape[1], False
    for place in range(width):
        rows[path, place] = END
        if hop < width and rows[walk, hop] != END:
            node = tails[rows[walk, hop]]
            for later in range(hop + 1, width):
                if rows[walk, later] != END and tails[rows[walk, later]] == node:
                    hop, has_loop = later, True
            rows[path, place] = rows[walk, hop]
            hop += 1
    return has_loop


@lean_kernel
def _couple(parts: Floats, shares: Floats, first: int, end: int, dice: int) -> bool:
    """Turn the draw from the old shares into one from `shares`. Says if it changed."""
    drawn, gained = END, 0.0
    for walk in range(first, end):
        drawn = walk if parts[walk, DRAWN] else drawn
    if drawn != END and _uniform(2 * dice) * parts[drawn, SHARE] < shares[drawn]:
        return False
    for walk in range(first, end):
        gained += max(0.0, shares[walk] - parts[walk, SHARE] * (drawn != END))
    chosen, left = END, _uniform(2 * dice + 1) * gained
    for walk in range(first, end):
        gain = shares[walk] - parts[walk, SHARE] * (drawn != END)
        if gain > 0 and left >= 0:
            chosen, left = walk, left - gain
    for walk in range(first, end):
        parts[walk, DRAWN] = walk == chosen
    return chosen != drawn


@lean_kernel
def _take_heaviest(parts: Floats, shares: Floats, first: int, end: int) -> bool:
    """Says if the path changed."""
    drawn, heaviest, most = END, END, 0.0
    for walk in range(first, end):
        drawn = walk if parts[walk, DRAWN] else drawn
        if shares[walk] > most:
            heaviest, most = walk, shares[walk]
    if drawn != END and most > 0 and shares[drawn] >= KEPT_DOWN_TO * most:
        return False
    for walk in range(first, end):
        parts[walk, DRAWN] = walk == heaviest
    return heaviest != drawn


@lean_kernel
def _uniform(position: int) -> float:
    """That number of the SplitMix64 sequence, in [0, 1). It takes no generator for each flow."""
    bits = np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
