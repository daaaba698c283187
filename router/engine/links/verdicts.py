"""What each probe makes of its link, and what the probes of a link say together.

A link answers while any of its current probes does, and has failed when all of them have. One with
no current probe follows its opposite direction, and is silent if that has none either.

When most sites fall quiet at once, the fault is with the broker or the probes. The router is then
blind, and the silence of those sites is not held against their links.
"""

from math import sqrt

import numpy as np

from router.arrays import Bools, Floats, Ints, Records
from router.columns import Columns
from router.engine.links import loss as losses
from router.engine.links.cadence import OVERDUE_IN_PERIODS
from router.engine.links.outages import note_outage, outage_rate
from router.engine.links.probes import NO_PROBE
from router.engine.links.states import EARLY_REPLY, FAILURE, NO_NEWS, REPLY, SILENCE, LinkState
from router.flow.jit import kernel, lean_kernel
from router.network.arcs import NO_ARC

JITTER_MEMORY = 64
"""In reports. It is long enough that two links of equal jitter look equal, to within a tenth."""
LARGEST_JITTER_IN_USUAL, LARGEST_JITTER_IN_DELAYS = 4.0, 1.0
"""The most that one report's jitter counts for, so that a lone spike does not pass for jitter."""

ProbeTables = tuple[Records, Records, Records, Records, Ints]
"""Views, loss counts, tallies, cadences and chains."""


class ProbeView(Columns):
    """For each probe."""

    delay_ms = np.nan
    """The latest, as is `loss`."""
    loss = 0.0
    jitter_ms = 0.0
    jitter_samples = 0
    unanswered = 0.0
    """Packets in a row."""
    has_failed = False


class Condition(Columns):
    """What is known of each arc. A doubt is a standard error."""

    state = LinkState.UNMEASURED
    is_borrowed = False
    """The figures are those of the opposite direction."""
    is_reborn = False
    """Its next delay starts a new series: it has been out, or changed whose figures it takes."""
    reported_at = np.nan
    period_seconds = 1.0
    delay_ms = 0.0
    """The latest, as is `latest_loss`."""
    latest_loss = 0.0
    loss = 0.0
    loss_doubt = 0.0
    jitter_ms = 0.0
    jitter_doubt_ms = 0.0
    outages_per_second = 0.0
    outages_doubt = 0.0
    grace_seconds = 0.0
    """How much longer it may have no current probe before it counts as silent."""


@lean_kernel
def hear_probes(
    views: Records, counts: Records, tallies: Records, cadences: Records, tuning: losses.Tuning
) -> bool:
    """Bring each probe's view and loss up to the end of the round. True if any probe is late."""
    any_is_late = False
    for probe in range(len(tallies)):
        view, loss, tally = views[probe], counts[probe], tallies[probe]
        period = cadences[probe]["period_seconds"]
        any_is_late |= cadences[probe]["reports"] > 0 and not cadences[probe]["is_on_time"]
        if tally["delay_ms"] >= 0:
            missed = view["unanswered"] + tally["missed"]
            if not view["has_failed"] and missed and losses.is_outage(loss, missed, period):
                view["has_failed"] = True
                losses.blame_on_outage(loss)
            lost, sent = tally["lost"], tally["sent"]
            if sent == 0:
                sent = losses.packets_behind(loss, tally["loss"])
                lost = sent * tally["loss"]
            if view["has_failed"]:  # What this round lost was the outage's end.
                losses.count(loss, 0.0, sent - lost, tuning)
            else:
                losses.count(loss, lost + missed, sent + missed, tuning)
            _track_jitter(view, tally)
            view["delay_ms"], view["loss"] = tally["delay_ms"], tally["loss"]
            view["unanswered"], view["has_failed"] = 0.0, False
        if tally["unanswered"] > 0:
            view["unanswered"] += tally["unanswered"]
            if not view["has_failed"] and losses.is_outage(loss, view["unanswered"], period):
                view["has_failed"] = True
                losses.blame_on_outage(loss)
    return any_is_late


@lean_kernel
def _track_jitter(view: np.void, tally: np.void) -> None:
    jitter, delay = tally["jitter_ms"], tally["delay_ms"]
    if view["delay_ms"] >= 0:
        jitter = abs(delay - view["delay_ms"]) if np.isnan(jitter) else jitter
        delay = min(delay, view["delay_ms"])
    if jitter >= 0:
        largest = LARGEST_JITTER_IN_USUAL * view["jitter_ms"] + LARGEST_JITTER_IN_DELAYS * delay
        view["jitter_samples"] = min(view["jitter_samples"] + 1, JITTER_MEMORY)
        view["jitter_ms"] += (min(jitter, largest) - view["jitter_ms"]) / view["jitter_samples"]


@lean_kernel
def hear_links(
    conditions: Records,
    outages: Records,
    probes: ProbeTables,
    twins: Ints,
    excused: Bools,
    tuning: losses.Tuning,
    events: Ints,
) -> None:
    """Update each arc's figures from its probes, and put in `events` what the round says of it."""
    views, counts, tallies, cadences, chains = probes
    for arc in range(len(conditions)):
        link, record, first, events[arc] = conditions[arc], outages[arc], arc, NO_NEWS
        if not _has_current_probe(cadences, chains, arc):
            if twins[arc] == NO_ARC or not _has_current_probe(cadences, chains, twins[arc]):
                link["grace_seconds"] -= cadences[arc]["elapsed_seconds"]
                if excused[arc]:
                    link["grace_seconds"] = OVERDUE_IN_PERIODS * link["period_seconds"]
                events[arc] = SILENCE if link["grace_seconds"] <= 0 else NO_NEWS
                continue
            first = twins[arc]

        passing, has_reply, has_hope, most_loss = 0, False, False, 1.0
        delay = latest_loss = jitter = jitter_samples = elapsed = 0.0
        probe, period, reported_at = first, np.inf, -np.inf
        while probe != NO_PROBE:
            view, cadence = views[probe], cadences[probe]
            if cadence["is_current"]:
                period = min(period, cadence["period_seconds"])
                reported_at = max(reported_at, cadence["reported_at"])
                elapsed = max(elapsed, cadence["elapsed_seconds"])
                has_hope |= not view["has_failed"]
                if _is_passing(view, cadence):
                    passing, has_reply = passing + 1, has_reply or tallies[probe]["delay_ms"] >= 0
                    delay, latest_loss = delay + view["delay_ms"], latest_loss + view["loss"]
                    jitter += view["jitter_ms"]
                    jitter_samples += view["jitter_samples"]
                    if chains[first] != NO_PROBE:
                        most_loss = min(most_loss, losses.highest_plausible_rate(counts[probe]))
            probe = chains[probe]
        link["period_seconds"], link["reported_at"], link["grace_seconds"] = (
            period,
            reported_at,
            0.0,
        )
        if not has_hope:
            events[arc], link["is_borrowed"] = FAILURE, first != arc
        if not passing:
            continue
        record["uptime_seconds"] += elapsed
        record["hold_seconds"] = max(0.0, record["hold_seconds"] - elapsed)
        link["outages_per_second"], link["outages_doubt"] = outage_rate(record, period)
        if has_reply:
            events[arc] = EARLY_REPLY if record["hold_seconds"] > 0 else REPLY
            link["is_reborn"] |= link["is_borrowed"] != (first != arc)
            link["is_borrowed"], link["delay_ms"] = first != arc, delay / passing
            link["latest_loss"], link["jitter_ms"] = latest_loss / passing, jitter / passing
            link["jitter_doubt_ms"] = link["jitter_ms"] / sqrt(max(jitter_samples, 4.0))
            lost = sent = 0.0
            probe = first
            while probe != NO_PROBE:
                loss = counts[probe]
                # Loss that another probe rules out is its own target's, and not the link's.
                is_shared = loss["lost"] <= most_loss * loss["sent"]
                if is_shared and _is_passing(views[probe], cadences[probe]):
                    lost, sent = lost + loss["lost"], sent + loss["sent"]
                probe = chains[probe]
            link["loss"], link["loss_doubt"] = losses.rate_and_doubt(lost, sent, tuning)


@lean_kernel
def _is_passing(view: np.void, cadence: np.void) -> bool:
    return bool(cadence["is_current"] and not view["has_failed"] and view["delay_ms"] >= 0)


@lean_kernel
def _has_current_probe(cadences: Records, chains: Ints, probe: int) -> bool:
    while probe != NO_PROBE and not cadences[probe]["is_current"]:
        probe = chains[probe]
    return probe != NO_PROBE


@kernel
def find_failed(arcs: Ints, probes: ProbeTables, twins: Ints) -> Ints:
    """Those of `arcs` that an open round already shows to be down, and any that follow them."""
    views, counts, tallies, cadences, chains = probes
    failed, count = np.empty(2 * len(arcs), np.int64), 0
    for arc in arcs:
        probe, has_hope = arc, False
        while probe != NO_PROBE:
            view, tally, cadence = views[probe], tallies[probe], cadences[probe]
            has_reply, run = tally["delay_ms"] >= 0, tally["unanswered"]
            if has_reply or run > 0 or cadence["is_current"]:
                run += 0.0 if has_reply else view["unanswered"]
                has_failed = view["has_failed"] and not has_reply
                period = cadence["period_seconds"]
                has_hope |= not (has_failed or losses.is_outage(counts[probe], run, period))
            probe = chains[probe]
        if has_hope:
            continue
        failed[count], count, probe = arc, count + 1, twins[arc]
        while probe != NO_PROBE and not (
            cadences[probe]["is_current"] or tallies[probe]["delay_ms"] >= 0
        ):
            probe = chains[probe]
        if twins[arc] != NO_ARC and probe == NO_PROBE:
            failed[count], count = twins[arc], count + 1
    return failed[:count]


@kernel
def advance(
    conditions: Records, outages: Records, arcs: Ints, events: Ints, table: tuple[Ints, Bools]
) -> tuple[Bools, Bools, Floats]:
    """Move these arcs to their next states. This is the only way that a report changes one.

    Returns which of them have a new delay, which of those are reborn, and the delays.
    """
    next_states, is_answering = table
    fresh, reborn = np.empty(len(arcs), np.bool_), np.empty(len(arcs), np.bool_)
    delays = np.empty(len(arcs))
    for k in range(len(arcs)):
        link = conditions[arcs[k]]
        before, after = link["state"], next_states[link["state"], events[k]]
        if is_answering[before] and not is_answering[after]:
            note_outage(outages[arcs[k]], link["period_seconds"])
        fresh[k], delays[k] = events[k] == REPLY or events[k] == EARLY_REPLY, link["delay_ms"]
        reborn[k] = fresh[k] and (link["is_reborn"] or not is_answering[before])
        link["state"], link["is_reborn"] = after, link["is_reborn"] and not fresh[k]
    return fresh, reborn, delays
