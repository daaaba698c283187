"""What a link carries besides this router's flows: other shards', and any with no reports."""

import numpy as np

from router.arrays import Bools, Floats, Records
from router.columns import Columns
from router.flow.jit import lean_kernel
from router.ranges import Amount

CLEAR_IN_NOISES = 3.0
"""A change counts at once as far as it is larger than this. The rest is smoothed."""
GAIN, HALF_GAIN_AT_NOISE, USUAL_GAIN = 0.1, 0.03, 0.02
NOTICEABLE_SHARE = 0.3
"""Reports are noisy, so less than this share of a link's load is never said to be missing."""


class Background(Columns):
    """For each arc."""

    rate_mbps: Amount = 0.0
    usual_mbps: Amount = 0.0
    """The same, but slow to follow while a flow is divided over the link, in case it is not."""
    least_routed_mbps: Amount = 0.0
    """The range of what the routes put on it, over the time that its next report may cover."""
    most_routed_mbps: Amount = 0.0
    owed_mbps: Amount = 0.0
    """The least that they put on it over the time that its last report covered."""


@lean_kernel
def update_backgrounds(
    backgrounds: Records,
    offered_mbps: Floats,
    routed_mbps: Floats,
    noises: Floats,
    is_reporting: Bools,
    is_divided: Bools,
) -> None:
    """`offered_mbps` is NaN with no report this round, and `noises` are shares of it.

    A report may cover earlier routes, so the estimate changes only as far as none of them explains.
    """
    for arc in range(len(backgrounds)):
        state, offered, routed = backgrounds[arc], offered_mbps[arc], routed_mbps[arc]
        least = min(state["least_routed_mbps"], routed)
        most = max(state["most_routed_mbps"], routed)
        if offered >= 0:
            before = state["rate_mbps"]
            change = min(max(before, offered - most), offered - least) - before
            clear = np.sign(change) * max(
                abs(change) - CLEAR_IN_NOISES * noises[arc] * offered, 0.0
            )
            gain = GAIN / (1 + (noises[arc] / HALF_GAIN_AT_NOISE) ** 2)
            state["rate_mbps"] = max(before + clear + gain * (change - clear), 0.0)
            gain = USUAL_GAIN if is_divided[arc] else 1.0
            state["usual_mbps"] += gain * (state["rate_mbps"] - state["usual_mbps"])
            state["owed_mbps"], least, most = least, routed, routed
        elif not is_reporting[arc]:
            state["rate_mbps"] = state["usual_mbps"] = 0.0
        state["least_routed_mbps"], state["most_routed_mbps"] = least, most


def missing_mbps(backgrounds: Records, routed_mbps: Floats, carried_mbps: Floats) -> Floats:
    expected = np.minimum(routed_mbps, backgrounds["owed_mbps"]) + backgrounds["usual_mbps"]
    missing = expected - carried_mbps
    return np.where(missing < NOTICEABLE_SHARE * expected, 0.0, missing)
