"""Which of the moves that flows want are made this round.

Many flows can each see the same gain, and together overload the path that offers it. So a move
whose traffic is known is priced at the loads that the moves before it have left. Where the traffic
or its effect is unknown, or delay keeps following the moves anyway, the `Damper` decides.
"""

import numpy as np

from router.arrays import Bools, Floats, Ints, positions_of
from router.engine.links.prices import LOAD_DOUBT, Prices
from router.engine.routes.damper import Damper
from router.engine.routes.finder import RouteFinder
from router.flow.jit import kernel
from router.flow.mixtures import SHARE, Mixtures
from router.flow.search import crossing
from router.learners.auto.damping import CLEAR_GAIN, Moves
from router.learners.congestion import (
    Congestion,
    cost_changes,
    new_detour,
    plan_detour,
    take_detour,
)

LEAST_SHARE_OF_GAIN = 0.5
"""A move goes ahead while it gains this share of what was expected, or else pays its price."""


class Admission:
    """For one round."""

    def __init__(
        self, prices: Prices, finder: RouteFinder, damper: Damper, is_calm: Bools, is_held: Bools
    ) -> None:
        """A flow that `is_calm` is on its calm path. One that `is_held` has a point that chooses
        its paths, so it moves only if it must, or to another exit."""
        self._prices, self._finder, self._damper = prices, finder, damper
        self._is_calm, self._is_held = is_calm, is_held
        loads = prices.estimates.loads
        self.congestion = loads.congestion.copy() if loads else None
        """With the loads as the moves so far leave them."""

    def admit(self, moves: Moves, gains_ms: Floats, costs_ms: Floats, prices_ms: Floats) -> Bools:
        """The gain of a flow that has to move is infinite. `costs_ms` are of the new paths."""
        flows, loads, is_forced = moves.flows, self._prices.estimates.loads, gains_ms == np.inf
        admitted: Bools = is_forced | ~self._is_held[flows]
        is_real = self._is_calm[flows]
        is_watched, is_foreseen = is_real > is_forced, np.zeros(len(flows), np.bool_)
        if loads and self.congestion:
            if self._finder.has_further_legs:
                exits = map(self._finder.exits_of, (moves.before, moves.after))
                is_leaving = (
                    self._is_held[flows] & np.not_equal(*exits) & (loads.rates_mbps[flows] > 0)
                )
                admitted, is_real = admitted | is_leaving, is_real | is_leaving
            admitted &= is_forced | ~self._is_futile(moves, loads.is_overflowing)
            rates = np.where(is_real, loads.moving_mbps[flows], 0.0)
            is_foreseen = (rates >= 0) & self._is_modelled(moves.before)
            needed = np.minimum(LEAST_SHARE_OF_GAIN * gains_ms, prices_ms)
            needed[is_forced] = -np.inf
            ways = loads.routes, *loads.routes.spans(flows), moves.after
            given = rates, self._finder.class_of[flows], needed, self._prices.empty_costs
            admitted &= _admit(self.congestion, np.argsort(-gains_ms), *ways, *given)
        self._damper.stop_listening(flows[is_forced])
        if len(at := positions_of(is_watched & admitted)):
            own = Moves._make(each.take(at, axis=0) for each in moves)
            figures = gains_ms[at], costs_ms[at], is_foreseen[at]
            admitted[at] = self._damper.admit(own, *figures, self._prices)
        return admitted

    def _is_futile(self, moves: Moves, is_full: Bools) -> Bools:
        """A move onto a full link only changes whose packets wait, unless the path is shorter."""
        is_new = (moves.after[:, :, None] != moves.before[:, None, :]).all(axis=2)
        padding, kinds = ((0, 0), (0, 1)), self._finder.class_of[moves.flows, None]
        makes_wait = np.pad(is_full & (self._prices.load_charges > 0), padding)
        joins = (makes_wait[kinds, moves.after] & is_new).any(axis=1)
        costs = np.pad(self._prices.empty_costs, padding)
        before, after = (costs[kinds, rows].sum(axis=1) for rows in (moves.before, moves.after))
        return np.asarray(joins & (after > (1 - CLEAR_GAIN) * before))

    def _is_modelled(self, rows: Ints) -> Bools:
        """Whether anything has been learned of how load slows a link of each path."""
        is_modelled = np.zeros(len(rows), np.bool_)
        crossing(rows, self._prices.load_charges.max(axis=0) > 0, is_modelled)
        return is_modelled


@kernel
def _admit(
    model: Congestion,
    order: Ints,
    routes: Mixtures,
    starts: Ints,
    ends: Ints,
    targets: Ints,
    rates_mbps: Floats,
    kinds: Ints,
    needed_ms: Floats,
    costs: Floats,
) -> Bools:
    """Each move is made, and taken back if it has not gained enough."""
    admitted = np.ones(len(order), np.bool_)
    detour = new_detour(routes.rows.shape[1] + targets.shape[1])
    for k in order:
        if not rates_mbps[k] > 0:
            continue
        gain = 0.0
        for walk in range(starts[k], ends[k]):
            moved = rates_mbps[k] * routes.parts[walk, SHARE]
            gain += moved * plan_detour(
                model, routes.rows[walk], targets[k], costs[kinds[k]], detour
            )
            rise, fall = cost_changes(model, detour, moved)
            gain -= (1 + LOAD_DOUBT / 2) * rise - fall
            take_detour(model, detour, moved)
        admitted[k] = gain / rates_mbps[k] >= needed_ms[k]
        if not admitted[k]:
            for walk in range(starts[k], ends[k]):
                plan_detour(model, routes.rows[walk], targets[k], costs[kinds[k]], detour)
                take_detour(model, detour, -rates_mbps[k] * routes.parts[walk, SHARE])
    return admitted
