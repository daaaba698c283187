"""What each queue can carry, and how much of a link's delay is its queue.

A queue is *full* when it loses packets or its delay leaps, and load is the likely cause. What it
carries then is its capacity. Capacity changes, and only more traffic can show that it has grown.
So the *limit* that routing keeps under creeps up from there: soon if the capacity has been moving,
and ever later each time that it is found where it was.

Below capacity, `gradual.py` learns how the delay rises with the load.
"""

from math import sqrt
from typing import Annotated, Any

import numpy as np

from router.arrays import Floats, Records
from router.columns import Columns
from router.engine.load.gradual import STEP_IN_NOISES, break_step, stretch, track
from router.flow.jit import lean_kernel
from router.learners.congestion import gradual_ms
from router.ranges import LARGEST_AMOUNT, Amount, Period, Range, Rate, Share

LEAST_LOAD_MBPS = 0.25
"""Less than this is not blamed for a queue, unless the file says that the link is so narrow."""
HEAVY_MBPS = 2.0
"""From here on, loss with a queue is blamed on the load even if that has only crept up."""
LEAST_LEAP_MS, LEAP_IN_NOISES, LEAP_IN_SPIKES = 10.0, 6.0, 1.5
NOISE_GAIN, SPIKE_FADING, FLOOR_GAIN, LOSS_GAIN, PEAK_FADING = 0.05, 0.002, 0.02, 0.02, 1e-4
CLEAN_BELOW = 0.002
"""On a link that usually loses less than this, any loss is news."""
RISE, NEAR, STEADY = 1.02, 0.85, 0.01
"""Shares of a load: what counts as a rise in it, as being near it, and as no change."""
REFUTED_BELOW = 0.25
"""A queue that outlasts a cut of the load to this share was not caused by it."""
FIRST_PATIENCE, LEAST_PATIENCE, MOST_PATIENCE, PATIENCE_FACTOR = 10.0, 3.0, 3000.0, 3.0
"""The limit has risen by `CREEP` after this many reports. It goes on with the square of time."""
CREEP, FASTEST_CREEP, IDLE_PACE = 0.1, 0.2, 0.2
SAME_WITHIN = 0.1
LEAST_DEPTH_MS = 50.0
"""What a full queue is taken to cost if it is shorter, since it drops packets too."""
HEADROOM, HEADROOM_IN_ERRORS, MOST_HEADROOM = 0.06, 2.5, 0.3

Capacity = Annotated[Any, Range(1e-12, LARGEST_AMOUNT)]


class Sample(Columns):
    """What a round says of each queue."""

    is_fresh = False
    delay_ms = 0.0
    loss = 0.0
    sent = 0.0
    """Packets behind `loss`, or 0 if the probe does not say."""
    carried_mbps = 0.0
    offered_mbps = 0.0
    is_excused = False
    """Another queue accounts for whatever its probes see."""


class QueueState(Columns):
    """For each queue. It counts time in reports."""

    last_ms: Rate = np.nan
    last_mbps: Amount = 0.0
    recent_mbps: Amount = 0.0
    peak_mbps: Amount = 0.0
    floor_ms: Rate = np.nan
    """The delay when empty, or at the least load that it has lately had."""
    queue_ms: Amount = 0.0
    noise_ms: Amount = 0.0
    load_noise: Share = 0.0
    """The usual change from one report to the next, as a share of the load."""
    steady_reports = 0
    spike_ms: Amount = 0.0
    """The largest leap that load did not cause."""
    usual_loss: Share = 0.0
    is_full = False
    filled_by_mbps: Amount = 0.0
    depth_ms: Amount = 0.0
    """How long the queue was when it was last full."""
    capacity_mbps: Capacity = np.inf
    limit_mbps: Capacity = np.inf
    since_full: Amount = 0.0
    patience: Period = FIRST_PATIENCE


@lean_kernel
def learn(states: Records, fits: Records, samples: Records, given_mbps: Floats) -> None:
    for queue in range(len(states)):
        state, fit, sample = states[queue], fits[queue], samples[queue]
        if not sample["is_fresh"]:
            continue
        delay, load = sample["delay_ms"], sample["carried_mbps"]
        if np.isnan(state["last_ms"]):
            state["last_ms"], state["last_mbps"] = delay, load
            break_step(fit)
        if not state["floor_ms"] <= delay:
            state["floor_ms"] = delay

        was_full, least = state["is_full"], min(LEAST_LOAD_MBPS, given_mbps[queue] / 2)
        if sample["is_excused"] or sample["offered_mbps"] < least or load == 0:
            state["is_full"] = False
        elif was_full:
            _stay_full(state, sample)
        elif _has_filled(state, fit, sample, given_mbps[queue]):
            _note_filling(state, sample)

        if state["is_full"]:
            break_step(fit)
            state["queue_ms"] = delay - state["floor_ms"]
            state["capacity_mbps"] = state["limit_mbps"] = load
            state["depth_ms"] += (state["queue_ms"] - state["depth_ms"]) / 2
        else:
            if sample["is_excused"]:
                break_step(fit)
            elif not was_full:
                _learn_below_capacity(state, fit, sample, least)
            expected = gradual_ms(fit["scale_ms"], fit["pole_mbps"], load)
            state["queue_ms"] = min(expected, delay - state["floor_ms"])
            state["floor_ms"] += FLOOR_GAIN * (delay - state["queue_ms"] - state["floor_ms"])
            _creep(state, load)
        state["last_ms"], state["last_mbps"] = delay, load
        state["recent_mbps"] += (sample["offered_mbps"] - state["recent_mbps"]) / 2
        state["peak_mbps"] = max(load, (1 - PEAK_FADING) * state["peak_mbps"])


@lean_kernel
def _has_filled(state: np.void, fit: np.void, sample: np.void, given_mbps: float) -> bool:
    load, offered, peak = sample["carried_mbps"], sample["offered_mbps"], state["peak_mbps"]
    queue = sample["delay_ms"] - state["floor_ms"]
    expected = gradual_ms(fit["scale_ms"], fit["pole_mbps"], load)
    has_queue = queue > max(LEAST_LEAP_MS, LEAP_IN_NOISES * state["noise_ms"])
    has_leapt = has_queue and queue > max(2 * expected, LEAP_IN_SPIKES * state["spike_ms"])
    is_losing = _is_losing(state, sample, has_queue)
    if not (has_leapt or is_losing):
        return False
    capacity = min(state["capacity_mbps"], fit["pole_mbps"], given_mbps)
    has_risen = offered > RISE * state["recent_mbps"] and offered >= NEAR * peak
    if has_risen or offered >= NEAR * capacity:
        return True
    # The load has not changed much, so either it has crept over the capacity, or that has fallen.
    is_busy = capacity < np.inf and 16 * offered >= min(peak, capacity)
    if is_losing and has_queue:
        return bool(is_busy or offered >= max(NEAR * peak, HEAVY_MBPS))
    return bool(is_busy and has_leapt and load < NEAR * state["last_mbps"])


@lean_kernel
def _is_losing(state: np.void, sample: np.void, has_queue: bool) -> bool:
    """More than the link usually does, and more than chance would."""
    loss, sent, usual = sample["loss"], sample["sent"], state["usual_loss"]
    if usual < CLEAN_BELOW:
        return bool(loss > usual and (has_queue or sent == 0 or loss * sent > 1.5))
    if sent == 0:
        sent = 1 / max(loss, CLEAN_BELOW) if loss < 0.1 else 10.0
    return bool(loss * sent > usual * sent + 4 * sqrt(usual * sent) + 1)


@lean_kernel
def _note_filling(state: np.void, sample: np.void) -> None:
    if state["capacity_mbps"] < np.inf:
        if abs(sample["carried_mbps"] / state["capacity_mbps"] - 1) < SAME_WITHIN:
            state["patience"] = min(state["patience"] * PATIENCE_FACTOR, MOST_PATIENCE)
        else:
            state["patience"] = max(min(state["patience"] / 3, FIRST_PATIENCE), LEAST_PATIENCE)
    state["is_full"], state["filled_by_mbps"] = True, sample["offered_mbps"]
    state["depth_ms"], state["since_full"] = sample["delay_ms"] - state["floor_ms"], 0.0


@lean_kernel
def _stay_full(state: np.void, sample: np.void) -> None:
    queue = sample["delay_ms"] - state["floor_ms"]
    has_queue = queue > max(LEAST_LEAP_MS, LEAP_IN_NOISES * state["noise_ms"])
    is_at_capacity = sample["carried_mbps"] >= (1 - HEADROOM / 2) * state["capacity_mbps"]
    is_standing = has_queue and (is_at_capacity or queue >= 0.95 * state["queue_ms"])
    state["is_full"] = is_standing or _is_losing(state, sample, has_queue)
    if state["is_full"] and sample["offered_mbps"] < REFUTED_BELOW * state["filled_by_mbps"]:
        state["is_full"], state["capacity_mbps"], state["limit_mbps"] = False, np.inf, np.inf
        state["spike_ms"] = max(state["spike_ms"], queue)


@lean_kernel
def _learn_below_capacity(state: np.void, fit: np.void, sample: np.void, least_mbps: float) -> None:
    delay, load, scale = sample["delay_ms"], sample["carried_mbps"], fit["scale_ms"]
    before = gradual_ms(scale, fit["pole_mbps"], state["last_mbps"])
    expected = gradual_ms(scale, fit["pole_mbps"], load)
    surprise = delay - state["last_ms"] - (expected - before)
    noise = 1.25 * state["noise_ms"] + 0.002 * delay + 0.01
    state["usual_loss"] += LOSS_GAIN * (sample["loss"] - state["usual_loss"])
    state["spike_ms"] *= 1 - SPIKE_FADING

    higher = max(load, state["last_mbps"])
    change = abs(load - state["last_mbps"]) / higher if higher >= least_mbps else 0.0
    usual_change = STEADY + STEP_IN_NOISES * state["load_noise"]
    state["load_noise"] += NOISE_GAIN * (min(change, 2 * usual_change) - state["load_noise"])
    if change > usual_change:
        fit["mean_of"] = 0.0
    elif change <= STEADY + state["load_noise"]:
        state["steady_reports"] += 1
        gain = max(NOISE_GAIN, 1 / state["steady_reports"])
        state["noise_ms"] += gain * (min(abs(surprise), 3 * noise + 0.05 * delay) - state["noise_ms"])
        if abs(surprise) > STEP_IN_NOISES * noise + abs(expected - before):
            break_step(fit)
            if expected > STEP_IN_NOISES * noise:  # More likely the capacity, on so busy a link.
                queue = min(max(expected + surprise, expected / 4), 4 * expected)
                stretch(fit, load * (1 + scale / queue) / fit["pole_mbps"])
            else:
                state["spike_ms"] = max(state["spike_ms"], abs(surprise))
    track(fit, load, delay, state["load_noise"], state["noise_ms"], least_mbps)


@lean_kernel
def _creep(state: np.void, load_mbps: float) -> None:
    if state["limit_mbps"] == np.inf:
        return
    pace = 1.0 if load_mbps >= (1 - MOST_HEADROOM) * state["limit_mbps"] else IDLE_PACE
    state["since_full"] += pace
    growth = min(2 * CREEP * state["since_full"] / state["patience"] ** 2, FASTEST_CREEP)
    state["limit_mbps"] = max(state["limit_mbps"] * (1 + pace * growth), load_mbps)
    if state["limit_mbps"] > 100 * state["peak_mbps"]:
        state["limit_mbps"] = np.inf
    if load_mbps > (1 + SAME_WITHIN) * state["capacity_mbps"]:
        state["capacity_mbps"] = load_mbps  # Or more.
        state["patience"] = max(min(state["patience"], FIRST_PATIENCE), LEAST_PATIENCE)
        state["since_full"] = min(state["since_full"], 2 * state["patience"])


@lean_kernel
def fill_curves(
    curves: Records, states: Records, fits: Records, given_mbps: Floats, errors_mbps: Floats
) -> None:
    """`errors_mbps` is how far each load usually is from what was expected."""
    for queue in range(len(curves)):
        curve, limit = curves[queue], min(states[queue]["limit_mbps"], given_mbps[queue])
        curve["scale_ms"], curve["pole_mbps"] = fits[queue]["scale_ms"], fits[queue]["pole_mbps"]
        if limit < np.inf:
            headroom = HEADROOM + HEADROOM_IN_ERRORS * errors_mbps[queue] / limit
            curve["knee_mbps"] = (1 - min(headroom, MOST_HEADROOM)) * limit
            curve["limit_mbps"] = limit
            curve["depth_ms"] = max(states[queue]["depth_ms"], LEAST_DEPTH_MS)
