"""Which of the moves that flows want are made this round.

Many flows can each see the same gain, and together overload the path that offers it. So a move
whose traffic is known is priced at the loads that the moves before it have left. Where the traffic
or its effect is unknown, the `Damper` decides.
"""

import numpy as np

from router.arrays import Bools, Floats, Ints, positions_of
from router.engine.links.prices import LOAD_DOUBT, Prices
from router.engine.load.loads import Loads
from router.engine.routes.damper import Damper
from router.flow.jit import kernel
from router.learners.auto.damping import Moves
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
        self, prices: Prices, kinds: Ints, damper: Damper, is_calm: Bools, is_held: Bools
    ) -> None:
        """A flow that `is_calm` is on its calm path. One that `is_held` moves only if it must."""
        self._prices, self._kinds, self._damper = prices, kinds, damper
        self._is_calm, self._is_held = is_calm, is_held
        self.congestion: Congestion | None = None
        """With the loads as the moves so far leave them."""
        if loads := prices.estimates.loads:
            self.congestion = loads.congestion.copy()
            self.rates_mbps = loads.rates_mbps * _crowds(loads, len(kinds))

    def admit(self, moves: Moves, gains_ms: Floats, costs_ms: Floats, prices_ms: Floats) -> Bools:
        """The gain of a flow that has to move is infinite. `costs_ms` are of the new paths."""
        is_forced, is_real = gains_ms == np.inf, self._is_calm[moves.flows]
        admitted: Bools = is_forced | ~self._is_held[moves.flows]
        is_unknown = is_real > is_forced
        if self.congestion:
            rates = np.where(is_real, self.rates_mbps[moves.flows], 0.0)
            is_unknown &= np.isnan(rates) | ~self._is_modelled(moves.before)
            needed = np.minimum(LEAST_SHARE_OF_GAIN * gains_ms, prices_ms)
            needed[is_forced] = -np.inf
            figures = rates, self._kinds[moves.flows], needed, self._prices.empty_costs
            admitted &= _admit(self.congestion, np.argsort(-gains_ms), moves, *figures)
        self._damper.stop_listening(moves.flows[is_forced])
        if len(at := positions_of(is_unknown & admitted)):
            own = Moves._make(each.take(at, axis=0) for each in moves)
            admitted[at] = self._damper.admit(own, gains_ms[at], costs_ms[at], self._prices)
        return admitted

    def _is_modelled(self, rows: Ints) -> Bools:
        """Whether anything has been learned of how load slows a link of each path."""
        return np.asarray(np.append(self._prices.load_charges > 0, False)[rows].any(axis=1))


def _crowds(loads: Loads, flows: int) -> Floats | float:
    """How much traffic moves for each unit of a flow, if other shards do as this one does.

    They see the same links, and so take their share of the load off the flow's dearest one.
    """
    if loads.shards == 1:
        return 1.0
    owners, rows, _ = loads.routes
    marginals = np.append(loads.marginals_ms, -1.0)[rows]
    dearest = rows[np.arange(len(rows)), marginals.argmax(axis=1)]
    crowds, total = np.ones(flows), loads.congestion.loads_mbps[dearest]
    own = np.maximum(total - loads.background_mbps[dearest], total / loads.shards)
    np.maximum.at(crowds, owners, np.divide(total, own, np.ones_like(own), where=own > 0))
    return crowds


@kernel
def _admit(
    model: Congestion,
    order: Ints,
    moves: Moves,
    rates_mbps: Floats,
    kinds: Ints,
    needed_ms: Floats,
    costs: Floats,
) -> Bools:
    admitted = np.ones(len(order), np.bool_)
    detour = new_detour(moves.before.shape[1] + moves.after.shape[1])
    for k in order:
        if rates_mbps[k] > 0:
            gain = plan_detour(model, moves.before[k], moves.after[k], costs[kinds[k]], detour)
            rise, fall = cost_changes(model, detour, rates_mbps[k])
            gain -= ((1 + LOAD_DOUBT / 2) * rise - fall) / rates_mbps[k]
            admitted[k] = gain >= needed_ms[k]
            if admitted[k]:
                take_detour(model, detour, rates_mbps[k])
    return admitted
