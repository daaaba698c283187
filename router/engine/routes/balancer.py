"""Moves the points of the flows whose rates are known, to where the total delay is least."""

import numpy as np

from router.arrays import Ints
from router.engine.links.prices import Prices
from router.engine.routes.finder import RouteFinder
from router.flow.mixtures import ANCHOR, SHARE, WEIGHT, Mixtures
from router.flow.search import END, widened
from router.learners.auto import balance
from router.learners.congestion import Congestion, add_load, marginals_ms

LINEAR_STEPS = 5
"""In a round, at most. Each can give a flow one more path."""


def balanced(
    flows: Ints,
    points: Mixtures,
    held: Ints,
    congestion: Congestion,
    prices: Prices,
    finder: RouteFinder,
) -> Mixtures:
    """New paths lead to the exits of `held`, since a change of exit breaks connections.

    `congestion` has these flows where they were in the last round.
    """
    assert prices.estimates.loads
    (_, queues, loads), rates_mbps = congestion, prices.estimates.loads.moving_mbps
    before, own_rates = prices.estimates.loads.routes.of(flows), rates_mbps[flows]
    add_load(queues, loads, before.rows, -rates_mbps[before.owners] * before.parts[:, SHARE])
    add_load(queues, loads, points.rows, rates_mbps[points.owners] * points.parts[:, WEIGHT])
    costs, kinds, noises = (
        prices.levels - prices.load_charges,
        finder.class_of[flows],
        prices.noises,
    )
    ranks = finder.ranks_of(flows, held, prices.access)
    for _ in range(LINEAR_STEPS):
        found = finder.search(costs + marginals_ms(congestion), prices.access, flows)
        best = finder.to_same_exits(found, held) if finder.has_further_legs else found.best
        points = _with(points, flows, np.where((best.ranks == ranks)[:, None], best.rows, END))
        if not balance.level(
            congestion, points, points.spans(flows), own_rates, kinds, costs, noises
        ):
            break
    points.parts[:, ANCHOR] = points.parts[:, WEIGHT]
    return points


def _with(points: Mixtures, flows: Ints, rows: Ints) -> Mixtures:
    """A new table, in which each flow also holds its row, unless that is empty."""
    width, at = max(points.rows.shape[1], rows.shape[1]), flows.searchsorted(points.owners)
    is_held = (widened(points.rows, width) == widened(rows, width)[at]).all(axis=1)
    is_new = (points.totals(flows, is_held) == 0) & (rows[:, 0] != END)
    return Mixtures.joined([points, Mixtures.blank(flows[is_new], rows[is_new])])
