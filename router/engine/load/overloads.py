"""Which queues would be given more than they can carry, if some traffic changed path."""

import numpy as np

from router.arrays import Floats, Ints, positions_of
from router.engine.load.loads import Loads
from router.learners.congestion import add_load
from router.network.arcs import Arcs
from router.protocol.names import NamedLink
from router.protocol.whatif import Overload

Traffic = tuple[Ints, Floats]
"""Paths, and the rate on each."""


class LoadOutlook:
    def __init__(self, loads: Loads, arcs: Arcs, present: Traffic) -> None:
        """`present` is all of this router's traffic. Its routes may be newer than `loads`."""
        self._loads, self._arcs = loads, arcs
        self._now = loads.congestion._replace(loads_mbps=np.zeros(len(loads.queues)))
        add_load(self._now, np.arange(len(arcs))[:, None], loads.background_mbps)
        add_load(self._now, *present)
        self._capacities = loads.reports["capacity_mbps"]
        self.knows_capacities = bool((self._capacities > 0).any())

    def after(self, leaving: Traffic, joining: Traffic) -> tuple[list[Overload], int]:
        """The overloads, the worst first; and how many more queues are of unknown capacity, and
        would carry more than they ever have."""
        then, now = self._now.copy(), self._now.loads_mbps
        add_load(then, leaving[0], -leaving[1])
        add_load(then, *joining)
        gains, use = then.loads_mbps > now * (1 + 1e-9), then.loads_mbps / self._capacities
        over = positions_of(gains & (use > 1))
        is_untried = gains & np.isnan(use) & (then.loads_mbps > then.curves["proven_mbps"])
        overloads = [
            self._overload(queue, now[queue], then.loads_mbps[queue])
            for queue in over[np.argsort(-use[over], kind="stable")].tolist()
        ]
        return overloads, int(is_untried[: len(self._arcs)].sum())

    def _overload(self, queue: int, now_mbps: float, then_mbps: float) -> Overload:
        rates = (round(float(each), 6) for each in (now_mbps, then_mbps, self._capacities[queue]))
        if queue < len(self._arcs):
            return Overload(NamedLink(*self._arcs.keys[queue]), None, *rates)
        return Overload(None, str(self._loads.queues.uplinks[queue - len(self._arcs)]), *rates)
