"""What a round cost on each arc, now that its delays are known.

Learners and bounds remember the largest cost that they have seen, so one wild sample could cripple
them for good. They are therefore shown at most 1.25 times the arc's recent peak, or the median
arc's cost if that is higher. A real rise lifts the peak with each report and is soon seen in full,
and what a flow paid above that is added to its bound.
"""

from typing import NamedTuple

import numpy as np

from router.arrays import Bools, Floats, Records
from router.engine.links.prices import CostModel, Prices
from router.engine.saved import Renumbering, SavedPart
from router.flow.jit import kernel
from router.network.arcs import Arcs

CLIP_IN_PEAKS = 1.25
BELIEVED_IN_PEAKS = 30.0
"""A cost past this is taken for a fault of the probe, and regret too counts it as it is clipped."""
ARCS_SAMPLED = 500
PEAK_FADING = 0.001
"""The share of a peak that each report wears away, so that rare spikes do not add up."""


class RoundCosts(NamedTuple):
    """All but `delays` have a row for each class. Between reports, an arc costs its forecast."""

    delays: Floats
    costs: Floats
    """What regret is counted in."""
    clipped: Floats
    """What learners are shown."""
    latest: Floats
    """As `clipped`, but with each arc's last report standing until its next."""


class CostMeter:
    def __init__(self, arcs: Arcs, cost_model: CostModel) -> None:
        self._extra_ms, self._classes = arcs.extra_ms, cost_model.names
        self._peaks = np.zeros((len(cost_model.names), len(arcs)))

    def measure(self, prices: Prices) -> RoundCosts:
        conditions, _, fresh, _, loads = prices.estimates
        reported, added = conditions["delay_ms"], prices.charges + self._extra_ms
        if loads:
            added -= loads.queues_ms  # The charge for load holds the queue too.
        delays = np.where(fresh, reported, prices.estimates.expected_ms)
        costs, latest = np.maximum(delays + added, 0.0), np.maximum(reported + added, 0.0)
        links = conditions, fresh, prices.loss_charges
        clipped = _clip(*links, costs, latest, self._peaks, *_typical(latest))
        return RoundCosts(delays, costs, clipped, latest)

    def save(self) -> SavedPart:
        return {"peaks": dict(zip(self._classes, self._peaks.copy(), strict=True))}

    def restore(self, saved: SavedPart, moved: Renumbering) -> None:
        moved.fill_by_class(self._peaks, self._classes, saved["peaks"])


def _typical(costs: Floats) -> tuple[float, float]:
    """The median cost of a sample of the arcs, and the dearest that can be believed beside it."""
    sample = costs.ravel()[:: 1 + 2 * (costs.size // (2 * ARCS_SAMPLED))]
    if not len(known := np.sort(sample[sample > 0])):
        return np.inf, np.inf
    median = known[(len(known) - 1) // 2]
    return median, known[np.searchsorted(known, BELIEVED_IN_PEAKS * median, "right") - 1]


@kernel
def _clip(
    conditions: Records,
    fresh: Bools,
    loss_charges: Floats,
    costs: Floats,
    latest: Floats,
    peaks: Floats,
    median: float,
    dearest: float,
) -> Floats:
    """Cap `costs` and `latest`, move the peaks on, and return the clipped costs."""
    clipped = np.empty_like(costs)
    for kind in range(len(peaks)):
        for arc in range(len(fresh)):
            cost, peak = costs[kind, arc], peaks[kind, arc]
            usual = max(peak, median) if peak > 0 else dearest
            ceiling = usual * CLIP_IN_PEAKS
            if 2 * loss_charges[kind, arc] > cost and conditions[arc]["latest_loss"] == 0:
                ceiling = usual  # The charge for a loss outlasts its report, and lifts no peak.
            clipped[kind, arc] = min(cost, ceiling)
            latest[kind, arc] = min(latest[kind, arc], ceiling)
            costs[kind, arc] = cost if cost <= BELIEVED_IN_PEAKS * usual else ceiling
            if fresh[arc]:
                peaks[kind, arc] = max(clipped[kind, arc], peak * (1 - PEAK_FADING))
    return clipped
