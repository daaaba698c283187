"""Which queues would be given more than they can carry, if some traffic changed path."""

import numpy as np

from router.arrays import Floats, Ints, positions_of
from router.engine.load.loads import Loads
from router.network.arcs import Arcs
from router.protocol.names import NamedLink
from router.protocol.whatif import Overload

Traffic = tuple[Ints, Floats]
"""Paths, and the rate on each."""


class LoadOutlook:
    def __init__(self, loads: Loads, arcs: Arcs, present: Traffic) -> None:
        """`present` is all of this router's traffic. Its routes may be newer than `loads`."""
        self._loads, self._arcs = loads, arcs
        self._now_mbps = loads.queues.loaded_by_arcs(loads.background_mbps)
        self._now_mbps += loads.queues.loaded_by(*present)
        self._capacities = loads.reports["capacity_mbps"]
        self.knows_capacities = bool((self._capacities > 0).any())

    def after(self, leaving: Traffic, joining: Traffic) -> tuple[list[Overload], int]:
        """The overloads, the worst first; and how many more queues are of unknown capacity, and
        would carry more than they ever have."""
        queues, now = self._loads.queues, self._now_mbps
        then = now - queues.loaded_by(*leaving) + queues.loaded_by(*joining)
        gains, use = then > now * (1 + 1e-9), then / self._capacities
        over = positions_of(gains & (use > 1))
        is_untried = gains & np.isnan(use) & (then > self._loads.congestion.curves["proven_mbps"])
        worst_first = over[np.argsort(-use[over], kind="stable")].tolist()
        overloads = [self._overload(queue, now[queue], then[queue]) for queue in worst_first]
        return overloads, int(is_untried[: len(self._arcs)].sum())

    def _overload(self, queue: int, now_mbps: float, then_mbps: float) -> Overload:
        rates = (round(float(each), 6) for each in (now_mbps, then_mbps, self._capacities[queue]))
        if queue < len(self._arcs):
            return Overload(NamedLink(*self._arcs.keys[queue]), None, *rates)
        return Overload(None, str(self._loads.queues.uplinks[queue - len(self._arcs)]), *rates)
