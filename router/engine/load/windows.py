"""Pools early rounds, so that load is judged over about one interval.

TCP fills and drains a queue many times a second, and each sharp change closes a round early. The
rate in such a round is a burst and its delay is a moment, so neither says what a link can carry.
"""

import numpy as np

from router.arrays import Bools, Floats, Records
from router.columns import Columns
from router.flow.jit import lean_kernel


class Window(Columns):
    """For each arc."""

    seconds = 0.0
    routed_megabits = 0.0
    rated_seconds = 0.0
    """The time that its reports of rate cover."""
    carried_megabits = 0.0
    unrated_seconds = 0.0
    """Since the last of them."""
    shaped_mbps = np.nan
    reports = 0
    least_ms = np.inf
    """A queue that never drained shows in the least delay, and a burst does not."""
    lost = 0.0
    weight = 0.0
    """The packets behind `lost`. A report that does not say counts as one."""
    sent = 0.0


@lean_kernel
def enter_round(
    windows: Records,
    conditions: Records,
    fresh: Bools,
    sent: Floats,
    carried_mbps: Floats,
    shaped_mbps: Floats,
    routed_mbps: Floats,
    seconds: float,
) -> None:
    for arc in range(len(windows)):
        window = windows[arc]
        window["seconds"] += seconds
        window["routed_megabits"] += routed_mbps[arc] * seconds
        window["unrated_seconds"] += seconds
        if carried_mbps[arc] >= 0:
            window["carried_megabits"] += carried_mbps[arc] * window["unrated_seconds"]
            window["rated_seconds"] += window["unrated_seconds"]
            window["unrated_seconds"] = 0.0
        if carried_mbps[arc] >= 0 or shaped_mbps[arc] > 0:
            window["shaped_mbps"] = shaped_mbps[arc]
        if fresh[arc]:
            window["reports"] += 1
            window["least_ms"] = min(window["least_ms"], conditions[arc]["delay_ms"])
            window["lost"] += conditions[arc]["latest_loss"] * max(sent[arc], 1.0)
            window["weight"] += max(sent[arc], 1.0)
            window["sent"] += sent[arc]


@lean_kernel
def close_windows(
    windows: Records, conditions: Records, samples: Records, carried_mbps: Floats
) -> None:
    """Fills in `samples`, with what was routed as what was offered, and `carried_mbps` or NaN."""
    for arc in range(len(windows)):
        window, sample = windows[arc], samples[arc]
        sample["offered_mbps"] = window["routed_megabits"] / window["seconds"]
        sample["is_fresh"], sample["sent"] = window["reports"] > 0, window["sent"]
        sample["shaped_mbps"] = window["shaped_mbps"]
        sample["delay_ms"] = conditions[arc]["delay_ms"]
        sample["loss"] = conditions[arc]["latest_loss"]
        if sample["is_fresh"]:
            sample["delay_ms"] = window["least_ms"]
            sample["loss"] = window["lost"] / window["weight"]
        carried_mbps[arc] = np.nan
        if window["rated_seconds"] > 0:
            carried_mbps[arc] = window["carried_megabits"] / window["rated_seconds"]
        window["seconds"] = window["routed_megabits"] = window["rated_seconds"] = 0.0
        window["carried_megabits"] = window["lost"] = window["weight"] = window["sent"] = 0.0
        window["reports"], window["least_ms"] = 0, np.inf
