"""What a round cost on each arc, now that its delays are known.

Learners and bounds remember the largest cost that they have seen, so one wild sample could cripple
them for good. They are therefore shown at most 1.5 times the arc's recent peak. A real rise lifts
the peak with each report and is soon seen in full, and what a flow paid above that is added to its
bound.
"""

from typing import NamedTuple

import numpy as np

from router.arrays import Floats
from router.engine.links.prices import Prices, Tariff
from router.engine.saved import Renumbering, SavedPart
from router.network.arcs import Arcs

TAUGHT_IN_PEAKS = 1.5
BELIEVED_IN_PEAKS = 30.0
"""A cost past this is taken for a fault of the probe, and regret too counts it as it is taught."""
PEAK_FADING = 0.001
"""The share of a peak that each report wears away, so that rare spikes do not add up."""


class Bill(NamedTuple):
    """All but `delays` have a row for each class. Between reports, an arc costs its forecast."""

    delays: Floats
    costs: Floats
    """What regret is counted in."""
    taught: Floats
    """What learners are shown."""
    latest: Floats
    """As `taught`, but with each arc's last report standing until its next."""


class Biller:
    def __init__(self, arcs: Arcs, tariff: Tariff) -> None:
        self._extra_ms, self._classes = arcs.extra_ms, tariff.names
        self._peaks = np.zeros((len(tariff.names), len(arcs)))

    def bill(self, prices: Prices) -> Bill:
        estimates, peaks = prices.estimates, self._peaks
        fresh, added = estimates.fresh, prices.charges + self._extra_ms
        reported = estimates.conditions["delay_ms"].copy()
        latest = reported + added
        if np.count_nonzero(fresh) == len(fresh):
            delays, costs = reported, latest
        else:
            delays = np.where(fresh, reported, estimates.forecast.delays)
            costs = delays + added
        # The charge for a loss outlasts the report of it, and must not lift the peak again.
        is_echo = (2 * prices.loss_charges > costs) & (estimates.conditions["latest_loss"] == 0)
        taught, headroom = costs, np.where(is_echo, 1.0, TAUGHT_IN_PEAKS)
        if np.count_nonzero(np.maximum(costs, latest) > headroom * peaks):
            usual = _usual_costs(peaks, latest)
            taught, latest = (np.minimum(each, headroom * usual) for each in (costs, latest))
            costs = np.where(costs > BELIEVED_IN_PEAKS * usual, taught, costs)
        self._peaks = np.where(fresh, np.maximum(taught, peaks * (1 - PEAK_FADING)), peaks)
        return Bill(delays, costs, taught, latest)

    def save(self) -> SavedPart:
        return {"peaks": dict(zip(self._classes, self._peaks, strict=True))}

    def restore(self, saved: SavedPart, moved: Renumbering) -> None:
        moved.fill_by_class(self._peaks, self._classes, saved["peaks"])


def _usual_costs(peaks: Floats, costs: Floats) -> Floats:
    """An arc's own peak, and at least the network's median. A new arc takes the dearest's place."""
    if not len(known := costs[costs > 0]):
        return np.full(peaks.shape, np.inf)
    median = np.partition(known, middle := (len(known) - 1) // 2)[middle]
    dearest = known[known <= BELIEVED_IN_PEAKS * median].max()
    return np.asarray(np.where(peaks > 0, np.maximum(peaks, median), dearest))
