"""A router whose state outlasts its process: all that the daemon does apart from talking.

One thread at a time may call it. Each method that changes routes has journalled them before it
returns them for publishing, so a route that anyone has seen survives a crash. Of a large change it
returns only the first, and `catch_up` gives the rest.
"""

import logging
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path
from time import perf_counter, time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from router.engine.handover import Journal
from router.engine.router import Router
from router.engine.routes.changes import RouteChanges
from router.engine.saved import Saved
from router.engine.snapshot import Snapshot
from router.engine.stopwatch import Stopwatch
from router.errors import InputError
from router.heap import long_lived
from router.network import Network
from router.network.loader import load_network
from router.protocol.control import Command, Order
from router.protocol.names import Shard
from router.protocol.routes import Route, RouteChange
from router.protocol.times import check_time
from router.runtime.validator import Validator
from router.service.history.recorder import History
from router.service.state.backlog import BATCH, FIRST_BATCH, Backlog
from router.service.state.opinions import Opinions
from router.service.state.store import LEARNED, Store
from router.service.status import ChartPoint, Charts

REMOVED_FLOWS_KEPT = 100_000

Payloads = dict[str, bytes]
"""Route messages by flow."""

log = logging.getLogger("router")
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class RoutingOptions:
    network_file: Path
    learner: str = "auto"
    seed: int = 0
    shard: Shard = Shard()  # noqa: RUF009


class Shown(NamedTuple):
    """What other threads may read. It is replaced whole, so its parts always belong together."""

    engine: Snapshot
    whole_network: Network
    chart_points: tuple[ChartPoint, ...]


class DurableRouter:
    def __init__(self, options: RoutingOptions, store: Store, validator: Validator) -> None:
        self._options, self._store, self._validator = options, store, validator
        self.is_following = False
        """Another daemon's routes are in force, and not these."""
        self._opinions, self.backlog = Opinions(), Backlog()
        self.stopwatch = Stopwatch(perf_counter)
        self.whole_network = load_network(options.network_file)
        self.router = self._new_router()
        self.removed: dict[str, float] = {}
        """When each flow left the network file, oldest first. Its route is kept cleared."""
        self._unnoted: deque[RouteChanges] = deque()
        """They go to the history with the next snapshot, since waking it would delay them."""
        self._revision_lead, self.fingerprint = 0, ""
        self._stored = store.read_learned(), store.read_journal()
        self._show_afresh(self.router.snapshot(time()))
        self.history = History(store.folder)

    def resume(self, now: float) -> tuple[Payloads, dict[str, int]]:
        """Take up the stored state. This runs kernels, so they should be compiled.

        Returns every route, and the revisions that had been stored.
        """
        saved, (journal, self.removed) = self._stored
        del self._stored
        stored = self._validator.stored
        journal = journal._replace(routes=stored(journal.routes), orders=stored(journal.orders))
        changes, revisions = self._restore(saved, journal, now)
        self._disown(revisions, now)
        self.history.recover(journal.moves, journal.orders, now)
        self.history.note("start", now, "started")
        self._commit(changes, orders=True)
        self.router.reissue_unpublished()
        self.show(now)
        if revisions:
            log.info("resumed from %s", self._store.folder)
        routes = self._commit_routes(self.router.published())
        return routes | dict.fromkeys(self.removed, b""), revisions

    def prepare_reload(self) -> tuple[Network, Router]:
        """Most of a reload, which needs no turn with the router. Raises `InputError`."""
        with long_lived():
            network = load_network(self._options.network_file)
            return network, self.router.successor(network.shard(self._options.shard))

    def reload(self, network: Network, successor: Router, now: float) -> Payloads:
        before = set(self.router.routes)
        changes = self._clocked(now).become(successor, now)
        self.whole_network = network
        cleared = self.disown(before, now)
        payloads = self._commit(changes) | self._commit_routes(self.router.reissue_unpublished())
        self.history.note("reload", now, "reloaded the network file")
        self._show_afresh(self._snapshot(now))
        return payloads | cleared

    def close_round(self, now: float, unsent: int = 0) -> Payloads:
        """`unsent` routes await the broker. If many do, the backups that are owed wait too."""
        self.router.backup_slices = 0 if self.backlog or unsent > BATCH else 1
        if self.history.is_saving and not (self.history.is_writing or self._unnoted):
            self._store.note_moves_recorded()
        has_failures = self.router.has_failures
        changes = self._clocked(now).step(now)
        with self.stopwatch.phase("saving"):
            payloads = self._commit(changes, is_urgent=has_failures)
        snapshot = self._snapshot(now)
        self.shown = Shown(snapshot, self.whole_network, self._charts.add(snapshot))
        return payloads

    def save(self) -> Saved:
        self._store.checkpoint()
        return self.router.save()

    def react(self, now: float) -> Payloads:
        changes = self._clocked(now).react(now)
        self._store.add_outages(self.router.new_outages())
        return self._release(changes, is_urgent=True)

    @property
    def is_behind(self) -> bool:
        """Whether `catch_up` has work. A standby leaves backups to the active daemon."""
        return bool(self.backlog) or (self.router.owes_backups and not self.is_following)

    def catch_up(self, now: float) -> Payloads:
        """The next batch of the backlog or, once that is empty, of the backups that are owed."""
        if self.backlog:
            return self._journal(*self.router.latest(self.backlog.take()))
        return self._commit(self._clocked(now).find_backups(now))

    def obey(self, command: Command, now: float) -> Payloads:
        changes = self._clocked(now).command(command, now)
        payloads = self._commit(changes, orders=True, is_urgent=True)
        self.history.note("command", now, str(command))
        self.show(now)
        return payloads

    def adopt_orders(self, orders: Iterable[Order], now: float) -> Payloads | None:
        """None if there was nothing new."""
        known = self.router.orders
        changes = self._clocked(now).adopt_orders(orders, now)
        if changes is None:
            return None
        issued = {order.issued for order in known}
        for order in (each for each in self.router.orders if each.issued not in issued):
            self.history.note("command", now, f"{order.command}, as another daemon was told")
        payloads = self._commit(changes, orders=True, is_urgent=True)
        self.show(now)
        return payloads

    def adopt_routes(
        self, pairs: Sequence[tuple[Route, Route]], witnessed: Container[str], now: float
    ) -> Payloads:
        """Take the second of each pair, another daemon's route, in place of the first.

        Only the `witnessed` flows moved just now, and enter the history. Returns the routes that
        cannot stand, as they had to be changed.
        """
        if not pairs:
            return {}
        routes = [other for _, other in pairs]
        moves = [
            move if move.flow in witnessed else replace(move, time=min(now, move.revision / 1000))
            for pair in pairs
            if (move := self._opinions.settle(*pair, now))
        ]
        changes = self._clocked(now).adopt_routes(routes, now, moves)
        self._commit_routes(routes)
        self._commit_moves(move for move in moves if move.flow in witnessed)
        payloads = self._commit(changes)
        self.show(now)
        return payloads

    def disown(self, flows: Iterable[str], now: float) -> Payloads:
        """Count those of these that are in no shard here as removed."""
        return dict.fromkeys(self._disown(flows, now), b"")

    def stop_following(self, now: float) -> None:
        if self.is_following:
            self.is_following = False
            self.history.note("takeover", now, "took over from the active daemon")
            self._commit_moves(self._opinions.enforce(now))

    def reissue(self, revisions: Mapping[str, int], now: float) -> Payloads:
        """These flows' routes, with higher revisions than these."""
        payloads = self._commit_routes(self._clocked(now).reissue(revisions))
        self.show(now)
        return payloads

    def least_revision(self, now: float) -> int:
        """Revisions follow the clock, so they rise even if state is lost or shards change."""
        return int(now * 1000) + self._revision_lead

    def keep_revisions_above(self, revision: int, now: float) -> None:
        """For when another daemon's clock is ahead of this one's. Any thread may call it."""
        self._revision_lead += max(0, revision - self.least_revision(now))

    def show(self, now: float) -> None:
        """Bring `shown` up to date. All but `react` and `catch_up` do this themselves."""
        self.shown = self.shown._replace(engine=self._snapshot(now))

    def _snapshot(self, now: float) -> Snapshot:
        while self._unnoted:
            self.history.note_routes(self._unnoted.popleft())
        self.history.note_links(snapshot := self.router.snapshot(now))
        return snapshot

    def _show_afresh(self, snapshot: Snapshot) -> None:
        self._charts = Charts(len(self.router.routes))
        self.shown = Shown(snapshot, self.whole_network, ())
        with suppress(OSError):
            self.fingerprint = sha256(self._options.network_file.read_bytes()).hexdigest()[:12]

    def _new_router(self) -> Router:
        options = self._options
        network = self.whole_network.shard(options.shard)
        return Router(network, options.learner, options.seed, self.stopwatch)

    def _restore(
        self, saved: Saved | None, journal: Journal, now: float
    ) -> tuple[RouteChanges, dict[str, int]]:
        """From as much as the engine will take. The routes and the orders are valid."""
        checked = Journal(journal.routes, orders=journal.orders)
        failure = None
        for learned, journalled in product([saved, None], [journal, checked]):
            try:
                revisions = learned.revisions() if learned else {}
                check_time("revision", max(revisions.values(), default=0), now, per_second=1000)
                changes = self._clocked(now).restore(learned, now, journalled)
            except Exception as error:  # Damaged figures can surface as any error.
                self.router, failure = self._new_router(), error
                continue
            if failure:
                self._validator.refuse("state", str(self._store.folder), failure)
                if learned is not saved:
                    self._store.set_aside(LEARNED, failure)
            return changes, revisions | {route.flow: route.revision for route in journal.routes}
        raise InputError(f"{self._store.folder}: cannot resume from it ({failure}); move it away")

    def _clocked(self, now: float) -> Router:
        self.router.least_revision = self.least_revision(now)
        return self.router

    def _disown(self, once_ours: Iterable[str], now: float) -> set[str]:
        """Returns those that are newly removed. One that another shard has taken is not."""
        existing, before = {flow.name for flow in self.whole_network.flows}, self.removed
        gone = (left := set(once_ours).difference(self.router.routes)) - existing - before.keys()
        removed = [(flow, at) for flow, at in before.items() if flow not in existing]
        self.removed = dict([*removed[-REMOVED_FLOWS_KEPT:], *((flow, now) for flow in gone)])
        self._store.forget_flows(
            left, dict.fromkeys(gone, now) | dict.fromkeys(before.keys() - self.removed.keys())
        )
        return gone

    def _commit(
        self, changes: RouteChanges, *, orders: bool = False, is_urgent: bool = False
    ) -> Payloads:
        self._store.set_outages(self.router.outages())
        return self._release(changes, orders=orders, is_urgent=is_urgent)

    def _release(self, changes: RouteChanges, *, orders: bool = False, is_urgent: bool) -> Payloads:
        """Returns all of a small change, and the first batch of a large one."""
        if self.is_following:
            self._opinions.add(changes.moves)
        if len(changes) <= BATCH:
            payloads = self._journal(changes, changes.moves, orders=orders)
        else:
            first, rest = changes.flows[:FIRST_BATCH], changes.flows[FIRST_BATCH:]
            self.backlog.add(rest, is_urgent=is_urgent)
            payloads = self._journal(*self.router.latest(first), orders=orders)
        if not self.is_following:
            self._unnoted.append(changes)
        return payloads

    def _journal(
        self, routes: Iterable[Route], moves: Iterable[RouteChange], *, orders: bool = False
    ) -> Payloads:
        payloads = {route.flow: _encode(route) for route in routes}
        self._store.journal(
            payloads,
            None if self.is_following else {move.flow: _encode(move) for move in moves},
            self.router.orders if orders else None,
        )
        return payloads

    def _commit_moves(self, moves: Iterable[RouteChange]) -> None:
        listed = list(moves)
        self._store.journal({}, {move.flow: _encode(move) for move in listed})
        self.history.note_moves(listed)

    def _commit_routes(self, routes: Iterable[Route]) -> Payloads:
        payloads = {route.flow: _encode(route) for route in routes}
        self._store.journal(payloads)
        return payloads
