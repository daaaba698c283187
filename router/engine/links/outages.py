"""How often a link goes out, and how long it is held back when it returns.

One outage says nothing of the next, so it takes two to make a rate. Of the rates over the last two
outages, the last three and so on, the highest counts: a link that has just begun to flap is not
excused by the good months before. Time is the link's own uptime, so the rate falls as it stays up.
"""

from math import sqrt

import numpy as np

from router.columns import Columns
from router.flow.jit import lean_kernel

OUTAGES_KEPT = 8
OVER_AFTER_GAPS, OVER_AFTER_PERIODS = 8, 30
"""A run of outages is over once the link has been up for this many of its usual gaps and periods.
At the same rate, that would happen by chance one time in three thousand."""
RECENT_IN_PERIODS = 200
"""Each outage within this much uptime, after the first, doubles the hold from 2 periods."""
LONGEST_HOLD_SECONDS = 900.0


class Outages(Columns):
    """For each arc."""

    uptime_seconds = 0.0
    hold_seconds = 0.0
    began = np.full(OUTAGES_KEPT, -np.inf)
    """The uptime at each, the latest first."""


@lean_kernel
def note_outage(outages: np.void, period_seconds: float) -> None:
    began, now, recent = outages["began"], outages["uptime_seconds"], 1
    for k in range(OUTAGES_KEPT - 1, 0, -1):
        began[k] = began[k - 1]
        recent += now - began[k] < RECENT_IN_PERIODS * period_seconds
    began[0] = now
    longest = max(LONGEST_HOLD_SECONDS, 4 * period_seconds)
    outages["hold_seconds"] = min(period_seconds * 2.0**recent, longest) if recent > 1 else 0.0


@lean_kernel
def outage_rate(outages: np.void, period_seconds: float) -> tuple[float, float]:
    """Outages for each second up, and its standard error."""
    began, now, rate, doubt = outages["began"], outages["uptime_seconds"], 0.0, 0.0
    for gaps in range(1, OUTAGES_KEPT):
        if began[gaps] == -np.inf:
            break
        usual_gap = (began[0] - began[gaps]) / gaps
        is_over = now - began[0] > OVER_AFTER_GAPS * usual_gap + OVER_AFTER_PERIODS * period_seconds
        over_these = gaps / (now - began[gaps] + period_seconds)
        if not is_over and over_these > rate:
            rate, doubt = over_these, over_these / (1 + sqrt(gaps))
    return rate, doubt
