"""The stage that puts traffic on the links: each queue's load, capacity and marginal delay.

A load is what this router's routes put there, at the flows' reported rates, plus a *background*:
whatever else the link is reported to carry. That covers other shards, and flows with no reports.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from router.arrays import Bools, Floats, Ints, Records
from router.columns import GONE, Columns
from router.engine.links.probes import NO_PROBE
from router.engine.links.reports import Reports
from router.engine.links.states import IS_ANSWERING
from router.engine.load import capacity
from router.engine.load.capacity import QueueState, Sample
from router.engine.load.gradual import Fit
from router.engine.load.queues import Queues, UplinkQueue
from router.engine.load.traffic import BYTES_PER_MEGABIT, FlowTraffic, Meter, read_meters
from router.engine.saved import Renumbering, SavedPart
from router.flow.jit import kernel
from router.flow.mixtures import SHARE, Mixtures
from router.flow.search import END
from router.learners.congestion import Congestion, Curve, add_load, marginals_ms
from router.network.arcs import NO_ARC, Arcs
from router.protocol.names import LinkKey
from router.ranges import Amount

FULL_FROM = 0.97
"""A queue whose load is this share of its capacity is reported as full, whatever its delay."""
RELIEF_SECONDS = 5.0
"""A shorter break does not end a spell of being full."""
SURE_POLE = 0.15
"""A fitted pole is given as the capacity if its doubt is under this share."""
BACKGROUND_GAIN, USUAL_GAIN, BACKGROUND_IN_NOISES = 0.1, 0.02, 3.0
NOTICEABLE_SHARE = 0.4
"""The background comes and goes too, so less than this share of it is never said to be missing."""
ACKS_BELOW, ALIKE_WITHIN = 0.1, 0.25
"""Where delays come from round trips, a queue shows in both directions. It is not held against one
that carries this small a share of the other's load, and has nearly the same delay."""


class Usage(Columns):
    """For each queue, as of the last round."""

    full_seconds: Amount = 0.0
    relieved_seconds: Amount = 0.0
    """Since it was last full."""
    least_routed_mbps: Amount = 0.0
    """The range of what the routes put on it, over the time that its next report may cover."""
    most_routed_mbps: Amount = 0.0
    reports = 0
    background_mbps: Amount = 0.0
    usual_background_mbps: Amount = 0.0
    """Over far longer than the background that routing goes by."""


class QueueReport(Columns):
    """For each queue. NaN where nothing is known."""

    load_mbps = np.nan
    capacity_mbps = np.nan
    capacity_doubt_mbps = np.nan
    full_seconds = 0.0
    """0 unless it is full now."""


class Loads(NamedTuple):
    queues: Queues
    congestion: Congestion
    reports: Records
    """A `QueueReport` for each queue."""
    queues_ms: Floats
    """For each arc, as are the next five: the part of its latest delay that is queueing."""
    marginals_ms: Floats
    is_overflowing: Bools
    """What it loses now is lost to load."""
    missing_mbps: Floats
    """How much less it carried than its routes and its usual background call for, or NaN."""
    background_mbps: Floats
    link_bytes: Floats
    rates_mbps: Floats
    """For each flow, or NaN."""
    flow_bytes: Floats
    routes: Mixtures
    """Where the flows' traffic was, by `SHARE`."""
    shards: int

    def bottlenecks(self, arcs: Ints) -> Records:
        """For each arc, the report of the fullest queue that it passes, or the narrowest."""
        use = self.reports["load_mbps"] / self.reports["capacity_mbps"]
        use += 1e-9 / self.reports["capacity_mbps"] + (self.reports["full_seconds"] > 0)
        queues = self.queues.of_arcs[arcs]
        fullest = np.append(np.nan_to_num(use), -1.0)[queues].argmax(axis=1)
        return np.asarray(self.reports.take(queues[np.arange(len(arcs)), fullest]))


class LoadEstimator:
    """It does no work, and holds no state, until some traffic has been reported."""

    def __init__(self, arcs: Arcs) -> None:
        self._arcs, self.traffic = arcs, FlowTraffic(arcs)
        self._interfaces: dict[str, Mapping[LinkKey, str]] = {}
        self._queues = Queues(arcs, {})
        self._tables: dict[type[Columns], Records] = {
            kind: kind.rows(0) for kind in (QueueState, Fit, Usage)
        }
        self._links = Meter.rows(0)

    @property
    def is_active(self) -> bool:
        return len(self._links) > 0

    def wake(self, reports: Reports, before: Records) -> bool:
        """Start at the first report of traffic. `before` are the arcs' conditions until then."""
        if not self.is_active and (self.traffic.has_reports or reports.has_rates):
            self._start()
            floors = np.where(IS_ANSWERING[before["state"]], before["delay_ms"], np.nan)
            self._tables[QueueState]["floor_ms"][: len(floors)] = floors
        return self.is_active

    def share_uplinks(self, node: str, interfaces: Mapping[LinkKey, str]) -> None:
        """From the next round on, these links of the node leave by these interfaces."""
        self._interfaces[node] = interfaces

    def update(
        self, reports: Reports, conditions: Records, fresh: Bools, reborn: Bools, routes: Mixtures
    ) -> Loads:
        """`routes` are those that the round was played on."""
        if self._interfaces != self._queues.reported:
            self._regroup()
        arcs, queues = len(self._arcs), self._queues
        states, usage = self._tables[QueueState], self._tables[Usage]
        self.traffic.close(reports.seconds)
        carried, sent = _by_arc(reports.tallies, reports.chains, arcs)
        read_meters(self._links, carried, reports.seconds)
        routed = self._routed(routes, self.traffic.meters["reported_mbps"])[:arcs]

        states["last_ms"][:arcs][reborn] = states["floor_ms"][:arcs][reborn] = np.nan
        is_answering = IS_ANSWERING[conditions["state"]]
        states["is_full"][:arcs] &= is_answering
        # A link that does not say what it carries is taken to carry what is routed over it.
        unreported = np.isnan(self._links["reported_mbps"]) * routed * is_answering
        self._links["bytes"] += unreported * reports.seconds * BYTES_PER_MEGABIT
        samples = Sample.rows(len(queues))
        own = samples[:arcs]
        own["is_fresh"], own["sent"] = fresh, sent
        own["delay_ms"], own["loss"] = conditions["delay_ms"], conditions["latest_loss"]
        reported = self._links["reported_mbps"]
        own["carried_mbps"] = np.where(reported >= 0, reported, routed * (1 - own["loss"]))
        own["offered_mbps"] = np.maximum(own["carried_mbps"], routed)
        self._learn(samples, is_answering)
        is_overflowing = np.append(states["is_full"], False)[queues.of_arcs].any(axis=1)
        self._note_background(carried / (1 - own["loss"] * is_overflowing), routed)

        loads = self.current(routes)
        is_full = states["is_full"] | (
            loads.reports["load_mbps"] >= FULL_FROM * loads.reports["capacity_mbps"]
        )
        is_full[:arcs] &= is_answering
        usage["relieved_seconds"] = (usage["relieved_seconds"] + reports.seconds) * ~is_full
        is_full |= (usage["full_seconds"] > 0) & (usage["relieved_seconds"] < RELIEF_SECONDS)
        usage["full_seconds"] = (usage["full_seconds"] + reports.seconds) * is_full
        loads.reports["full_seconds"] = usage["full_seconds"]
        return loads

    def current(self, routes: Mixtures) -> Loads:
        arcs, queues, meters = len(self._arcs), self._queues, self.traffic.meters
        states, fits = self._tables[QueueState], self._tables[Fit]
        background = self._tables[Usage]["background_mbps"][:arcs]
        routed = self._routed(routes, meters["rate_mbps"])
        loads = routed + self._by_queue(background)
        # Flows' errors are independent, so their squares add up.
        variances = self._by_queue((background * states["load_noise"][:arcs]) ** 2)
        variances += self._routed(routes, meters["noise_mbps"], power=2)
        curves, usual = Curve.rows(len(queues)), self._tables[Usage]["usual_background_mbps"][:arcs]
        missing = routed[:arcs] + usual - self._links["reported_mbps"]
        capacity.fill_curves(curves, states, fits, queues.given_mbps, np.sqrt(variances))
        congestion = Congestion(curves, queues.of_arcs, loads)
        return Loads(
            queues,
            congestion,
            self._report(loads),
            queues_ms=np.append(states["queue_ms"], 0.0)[queues.of_arcs].sum(axis=1),
            marginals_ms=marginals_ms(congestion),
            is_overflowing=np.append(states["is_full"], False)[queues.of_arcs].any(axis=1),
            missing_mbps=np.where(missing < NOTICEABLE_SHARE * usual, 0.0, missing),
            background_mbps=background.copy(),
            link_bytes=self._links["bytes"].copy(),
            rates_mbps=meters["rate_mbps"].copy(),
            flow_bytes=meters["bytes"].copy(),
            routes=routes,
            shards=self._arcs.network.shards,
        )

    def save(self) -> SavedPart:
        interfaces = {node: list(each.items()) for node, each in self._interfaces.items()}
        saved: SavedPart = {"interfaces": interfaces}
        if self.is_active:
            saved |= {kind.__name__: kind.save(rows) for kind, rows in self._tables.items()}
            saved |= {"links": Meter.save(self._links), "uplinks": self._queues.uplinks}
        return saved | self.traffic.save()

    def restore(self, saved: SavedPart, moved: Renumbering) -> None:
        reported = msgspec.convert(saved["interfaces"], dict[str, list[tuple[LinkKey, str]]])
        nodes = self._arcs.node_index
        self._interfaces = {node: dict(each) for node, each in reported.items() if node in nodes}
        self.traffic.restore(saved, moved)
        if saved["links"]:
            self._start()
            Meter.restore(self._links, saved["links"], moved.arcs)
            uplinks = msgspec.convert(saved["uplinks"], list[UplinkQueue])
            tables = {kind: saved[kind.__name__] for kind in self._tables}
            self._restore_queues(tables, moved.arcs, uplinks)

    def _start(self) -> None:
        if self._interfaces != self._queues.reported:
            self._queues = Queues(self._arcs, self._interfaces.copy())
        self._tables = {kind: kind.rows(len(self._queues)) for kind in self._tables}
        self._links = Meter.rows(len(self._arcs))

    def _regroup(self) -> None:
        saved = {kind: kind.save(rows) for kind, rows in self._tables.items()}
        uplinks, self._queues = self._queues.uplinks, Queues(self._arcs, self._interfaces.copy())
        self._restore_queues(saved, np.arange(len(self._arcs)), uplinks)

    def _restore_queues(
        self, saved: dict[type[Columns], SavedPart], arcs: Ints, uplinks: list[UplinkQueue]
    ) -> None:
        numbers = {each: k for k, each in enumerate(self._queues.uplinks, len(self._arcs))}
        positions = np.r_[arcs, [numbers.get(each, GONE) for each in uplinks]].astype(np.int64)
        for kind, columns in saved.items():
            self._tables[kind] = kind.rows(len(self._queues))
            kind.restore(self._tables[kind], columns, positions)

    def _routed(self, routes: Mixtures, rates_mbps: Floats, power: int = 1) -> Floats:
        model = Congestion(_NO_CURVES, self._queues.of_arcs, np.zeros(len(self._queues)))
        shares = np.nan_to_num(rates_mbps)[routes.owners] * routes.parts[:, SHARE]
        add_load(model, routes.rows, shares**power)
        return model.loads_mbps

    def _by_queue(self, by_arc: Floats) -> Floats:
        """An uplink has the sum over its links."""
        model = Congestion(_NO_CURVES, self._queues.of_arcs, np.zeros(len(self._queues)))
        add_load(model, np.arange(len(by_arc))[:, None], by_arc)
        return model.loads_mbps

    def _note_background(self, offered_mbps: Floats, routed_mbps: Floats) -> None:
        usage, states = self._tables[Usage], self._tables[QueueState]
        _note_background(usage, states, self._links, offered_mbps, routed_mbps)

    def _learn(self, samples: Records, is_answering: Bools) -> None:
        """Uplinks come first, and their links are shown only what is left of the delay."""
        arcs, queues = len(self._arcs), self._queues
        tables = self._tables[QueueState], self._tables[Fit], samples, queues.given_mbps
        states, own = tables[0], samples[:arcs]
        if queues.uplinks:
            _pool(samples, queues.of_arcs, states["floor_ms"].copy(), is_answering)
        _excuse_acks(samples, queues.opposites)
        if queues.uplinks:
            capacity.learn(*(table[arcs:] for table in tables))
            shared = queues.of_arcs[:, 1:]
            waits = np.append(states["queue_ms"], 0.0)[shared].sum(axis=1)
            own["delay_ms"] = np.fmax(
                own["delay_ms"] - waits, np.fmin(states["floor_ms"][:arcs], own["delay_ms"])
            )
            own["is_excused"] |= np.append(states["is_full"], False)[shared].any(axis=1)
        capacity.learn(*(table[:arcs] for table in tables))

    def _report(self, loads_mbps: Floats) -> Records:
        states, fits, given = self._tables[QueueState], self._tables[Fit], self._queues.given_mbps
        found, limits = states["capacity_mbps"], states["limit_mbps"]
        poles = np.where(fits["pole_doubt"] < SURE_POLE, fits["pole_mbps"], np.nan)
        is_found = found < (1 - capacity.SAME_WITHIN) * given
        cases = [is_found, given < np.inf, poles < np.inf]
        with np.errstate(invalid="ignore"):
            doubts = [np.clip(limits - found, 0, found), 0.0, poles * fits["pole_doubt"]]
        reports = QueueReport.rows(len(loads_mbps))
        reports["load_mbps"] = loads_mbps
        reports["capacity_mbps"] = np.select(cases, [found, given, poles], np.nan)
        reports["capacity_doubt_mbps"] = np.select(cases, doubts, np.nan)
        reports["full_seconds"] = self._tables[Usage]["full_seconds"]
        return reports


_NO_CURVES = Curve.rows(0)


@kernel
def _by_arc(tallies: Records, chains: Ints, arcs: int) -> tuple[Floats, Floats]:
    """The highest rate that any probe of each arc gave, or NaN, and the packets that they sent."""
    rates, sent = np.full(arcs, np.nan), np.zeros(arcs)
    for arc in range(arcs):
        probe = arc
        while probe != NO_PROBE:
            if tallies[probe]["rate_mbps"] >= 0 and not rates[arc] > tallies[probe]["rate_mbps"]:
                rates[arc] = tallies[probe]["rate_mbps"]
            sent[arc] += tallies[probe]["sent"]
            probe = chains[probe]
    return rates, sent


@kernel
def _note_background(
    usages: Records, states: Records, links: Records, offered_mbps: Floats, routed_mbps: Floats
) -> None:
    """A report is noisy, and may cover earlier routes. What neither explains counts at once."""
    for arc in range(len(links)):
        usage, offered, routed = usages[arc], offered_mbps[arc], routed_mbps[arc]
        least, most = (
            min(usage["least_routed_mbps"], routed),
            max(usage["most_routed_mbps"], routed),
        )
        if offered >= 0:
            before, noise = usage["background_mbps"], states[arc]["load_noise"] * offered
            change = min(max(before, offered - most), offered - least) - before
            clear = np.sign(change) * max(abs(change) - BACKGROUND_IN_NOISES * noise, 0.0)
            gain = BACKGROUND_GAIN / (1 + (states[arc]["load_noise"] / 0.03) ** 2)
            background = max(before + clear + gain * (change - clear), 0.0)
            usage["background_mbps"], least, most = background, routed, routed
            usage["reports"] += 1
            gain = max(USUAL_GAIN, 1 / usage["reports"] ** 2)
            usage["usual_background_mbps"] += gain * (background - usage["usual_background_mbps"])
        elif np.isnan(links[arc]["reported_mbps"]):
            usage["background_mbps"] = 0.0
        usage["least_routed_mbps"], usage["most_routed_mbps"] = least, most


@kernel
def _pool(samples: Records, queues: Ints, floors_ms: Floats, is_answering: Bools) -> None:
    """An uplink's queue delays all of its links, so its sample is the least that they all show."""
    members = np.zeros(len(samples), np.int64)
    for arc in range(len(queues)):
        link = samples[arc]
        for queue in queues[arc, 1:]:
            if queue == END or not is_answering[arc]:
                continue
            uplink, is_first = samples[queue], members[queue] == 0
            rise = link["delay_ms"] - floors_ms[arc] if link["delay_ms"] > floors_ms[arc] else 0.0
            uplink["delay_ms"] = rise if is_first else min(uplink["delay_ms"], rise)
            uplink["loss"] = link["loss"] if is_first else min(uplink["loss"], link["loss"])
            uplink["sent"] += link["sent"]
            uplink["carried_mbps"] += link["carried_mbps"]
            uplink["offered_mbps"] += link["offered_mbps"]
            uplink["is_fresh"] |= link["is_fresh"]
            members[queue] += 1
    for queue in range(len(queues), len(samples)):
        samples[queue]["is_excused"] = members[queue] < 2
        samples[queue]["is_fresh"] |= members[queue] == 0


@kernel
def _excuse_acks(samples: Records, opposites: Ints) -> None:
    for queue in range(len(samples)):
        if opposites[queue] != NO_ARC:
            own, other = samples[queue], samples[opposites[queue]]
            is_alike = abs(own["delay_ms"] - other["delay_ms"]) <= ALIKE_WITHIN * own["delay_ms"]
            own["is_excused"] |= (
                is_alike and own["offered_mbps"] < ACKS_BELOW * other["offered_mbps"]
            )
