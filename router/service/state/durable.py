"""A router whose state outlasts its process: all that the daemon does apart from talking.

One thread at a time may call it. Each method that changes routes has journalled them before it
returns them for publishing, so a route that anyone has seen survives a crash.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, time
from typing import NamedTuple

import msgspec

from router.engine.links.estimates import Outage
from router.engine.router import Router
from router.engine.routes.changes import RouteChanges
from router.engine.snapshot import Snapshot
from router.engine.stopwatch import Stopwatch
from router.network import Network
from router.network.loader import load_network
from router.protocol.control import Command, Order
from router.protocol.names import Shard
from router.protocol.routes import Route
from router.service.state.store import Store
from router.service.status import ChartPoint, Charts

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
    def __init__(self, options: RoutingOptions, store: Store) -> None:
        self._options, self._store = options, store
        self.stopwatch = Stopwatch(perf_counter)
        self.whole_network = load_network(options.network_file)
        network = self.whole_network.shard(options.shard)
        self.router = Router(network, options.learner, options.seed, self.stopwatch)
        self.removed: set[str] = set()
        """Flows that left the network file, until their retained routes are cleared."""
        self._outages: list[Outage] | None = None
        self._stored_revisions: dict[str, int] = {}
        self._stored = store.read_learned(), store.read_journal()
        self._show_afresh(time())

    def resume(self, now: float) -> None:
        """Take up the stored state. This runs kernels, so they should be compiled."""
        saved, journal = self._stored
        del self._stored
        changes = self._clocked(now).restore(saved, now, journal)
        known = {route.flow: route.revision for route in journal.routes}
        self._stored_revisions = (saved.revisions() if saved else {}) | known
        self._disown(set(self._stored_revisions))
        self._commit(changes, orders=True)
        self.show(now)
        if saved or journal.routes:
            log.info("resumed from %s", self._store.folder)

    def reload(self, now: float) -> Payloads:
        """Raises `InputError` for a bad file, and then changes nothing."""
        network, before = load_network(self._options.network_file), set(self.router.routes)
        changes = self._clocked(now).apply(network.shard(self._options.shard), now)
        self.whole_network = network
        self._disown(self.removed | before)
        payloads = self._commit(changes) | self._commit_routes(self.router.reissue_unpublished())
        self._show_afresh(now)
        return payloads

    def close_round(self, now: float) -> Payloads:
        changes = self._clocked(now).step(now)
        with self.stopwatch.phase("saving"):
            payloads = self._commit(changes)
        snapshot = self.router.snapshot(now)
        self.shown = Shown(snapshot, self.whole_network, self._charts.add(snapshot))
        return payloads

    def react(self, now: float) -> Payloads:
        return self._commit(self._clocked(now).react(now))

    def obey(self, command: Command, now: float) -> Payloads:
        payloads = self._commit(self._clocked(now).command(command, now), orders=True)
        self.show(now)
        return payloads

    def adopt_orders(self, orders: Iterable[Order], now: float) -> Payloads | None:
        """None if there was nothing new."""
        changes = self._clocked(now).adopt_orders(orders, now)
        if changes is None:
            return None
        self.show(now)
        return self._commit(changes, orders=True)

    def all_routes(
        self, now: float, retained: Sequence[Route] = (), *, renew: bool = False
    ) -> Payloads:
        """Every route, after taking over those retained ones that are newer than the stored."""
        router = self._clocked(now)
        stored, existing = self._stored_revisions, {flow.name for flow in self.whole_network.flows}
        if strays := {route.flow for route in retained} - existing - self.removed:
            message = "%d retained routes, such as %r, are for no flow here, and are left alone"
            log.warning(message, len(strays), min(strays))
        newer = (route for route in retained if route.revision > stored.get(route.flow, 0))
        self._commit(router.adopt_routes(newer, now))
        (router.reissue_all if renew else router.reissue_unpublished)()
        self.show(now)
        return self._commit_routes(router.published())

    def forget_route(self, flow: str) -> None:
        if flow in self.removed:
            self.removed.discard(flow)
            self._store.forget_flows([flow])

    def show(self, now: float) -> None:
        """Bring `shown` up to date. All but `react` do this themselves."""
        self.shown = self.shown._replace(engine=self.router.snapshot(now))

    def _show_afresh(self, now: float) -> None:
        self._charts = Charts(len(self.router.routes))
        self.shown = Shown(self.router.snapshot(now), self.whole_network, ())

    def _clocked(self, now: float) -> Router:
        """Revisions follow the clock, so they rise even if state is lost or shards change."""
        self.router.least_revision = int(now * 1000)
        return self.router

    def _disown(self, once_ours: set[str]) -> None:
        """A flow that another shard has taken is that shard's to publish, and is not cleared."""
        existing = {flow.name for flow in self.whole_network.flows}
        self.removed = once_ours - existing
        self._store.forget_flows(once_ours & existing - set(self.router.routes))

    def _commit(self, changes: RouteChanges, *, orders: bool = False) -> Payloads:
        payloads, outages = {route.flow: _encode(route) for route in changes}, self.router.outages()
        self._store.journal(
            payloads,
            {move.flow: _encode(move) for move in changes.moves},
            self.router.orders if orders else None,
            outages if outages != self._outages else None,
        )
        self._outages = outages
        return payloads

    def _commit_routes(self, routes: Iterable[Route]) -> Payloads:
        payloads = {route.flow: _encode(route) for route in routes}
        self._store.journal(payloads)
        return payloads
