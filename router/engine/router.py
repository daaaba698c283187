"""The engine: measurements in, routes out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from router.arrays import Ints, positions_of
from router.engine.explain import Explanation, explain
from router.engine.links.bills import Biller
from router.engine.links.estimates import Estimator, LinkEstimates, Outage
from router.engine.links.prices import Prices, Tariff
from router.engine.links.reports import Collector
from router.engine.orders import OrderBook, Restrictions
from router.engine.regret import Ledger
from router.engine.routes.changes import Published, RouteChanges
from router.engine.routes.chooser import Choices, Chooser
from router.engine.routes.finder import PathFinder
from router.engine.routes.moves import MoveLog
from router.engine.routes.table import RouteTable, Stamp
from router.engine.saved import Renumbering, Saved, definition, naming
from router.engine.snapshot import Snapshot, current_routes
from router.engine.stopwatch import Stopwatch
from router.errors import InputError, unknown
from router.flow.search import END
from router.network import Network
from router.network.arcs import Arcs
from router.protocol.control import Command, Order
from router.protocol.measurements import Measurement, RejectedError
from router.protocol.routes import Route, RouteChange, RouteState
from router.ranges import BadStateError


class Journal(NamedTuple):
    """What is known to have happened, and may be newer than what was saved."""

    routes: Sequence[Route] = ()
    moves: Sequence[RouteChange] = ()
    orders: Sequence[Order] = ()
    outages: Sequence[Outage] | None = None


class Router:
    """Call `observe` for each measurement and `step` once a round. It is not thread-safe.

    >>> from router import load_network
    >>> router = Router(load_network("first"))
    >>> router.observe("ams", "nyc", 38.2, link="fibre")
    >>> router.observe("ams", "nyc", 280.0, link="satellite")
    >>> [route.links for route in router.step(now=1.0)]
    [['fibre'], ['fibre']]
    >>> router.drain(link="fibre").events[0].cause
    'an operator drained a node or link that it used: drain [fibre]'

    Each method that can change routes returns those that changed. Where `now` is optional, it is
    by default the last time that the router was told.
    """

    def __init__(
        self,
        network: Network,
        learner: str = "auto",
        seed: int = 0,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """`learner` is for the flows that do not name their own."""
        self.network = network
        self.least_revision = 0
        """No route is published under a lower revision than this."""
        self._learner, self._seed, self._stopwatch = learner, seed, stopwatch or Stopwatch()
        self._arcs = arcs = Arcs(network)
        self._tariff = tariff = Tariff(arcs)
        self._finder = finder = PathFinder(arcs, tariff.class_of, self._stopwatch)
        self._collector = Collector(arcs)
        self._estimator = Estimator(arcs)
        self._orders = OrderBook(arcs)
        self._biller = Biller(arcs, tariff)
        self._ledger = Ledger(finder, tariff.names)
        self._chooser = Chooser(finder, learner, seed, self._stopwatch)
        self._table = RouteTable(finder)
        self._now = 0.0
        self._prices = tariff.price(self._estimator.current(), self._orders.restrictions(0.0))
        self._definitions: list[str] = []
        self._preview: tuple[list[int], Router] | None = None

    # Measurements and rounds

    def observe(
        self,
        src: str,
        dst: str,
        delay_ms: float | None,
        loss: float | None = 0.0,
        link: str | None = None,
        time: float | None = None,
        received: float | None = None,
        *,
        sent: int | None = None,
        jitter_ms: float | None = None,
        probe: str | None = None,
    ) -> None:
        """Take one measurement. Of a probe's delays in one round the newest counts; packets add up.

        A delay of None or a loss of 1 means no reply. `time` is by the probe's clock and
        `received` by the caller's. Raises `RejectedError`, a ValueError, and then changes nothing.
        """
        spelling = src, dst, link, probe
        self._collector.observe(spelling, delay_ms, loss, time, received, sent, jitter_ms)

    def observe_all(
        self, batch: Sequence[Measurement], received: float
    ) -> list[tuple[Measurement, RejectedError]]:
        """As `observe` for each. Returns those that were refused."""
        return self._collector.observe_all(batch, received)

    def step(self, now: float) -> RouteChanges:
        """Close the round."""
        self._now, before = now, self._prices
        restrictions = self._restrictions()
        reports = self._collector.close(now)
        if reports is None:
            has_news = restrictions.in_force != before.restrictions.in_force
            return self._repair(before.estimates, restrictions) if has_news else RouteChanges()
        with self._stopwatch.phase("forecast"):
            estimates = self._estimator.update(reports)
        if not np.count_nonzero(estimates.fresh):
            return self._repair(estimates, restrictions)
        prices = self._tariff.price(estimates, restrictions, before)
        bill = self._biller.bill(prices)
        score = self._ledger.score(self._chooser.in_play(before.access), prices, bill)
        choices = self._chooser.after_round(prices, bill, score)
        return self._publish(choices, prices)

    @property
    def has_failures(self) -> bool:
        """Whether a probe has reported no reply since the last `react` or `step`."""
        return bool(self._collector.failing_arcs)

    def react(self, now: float | None = None) -> RouteChanges:
        """Move routes off links that went down, without waiting for the round to close."""
        self._now = self._now if now is None else now
        failed, estimates = self._take_down_failed()
        if not len(failed):
            return RouteChanges()
        is_hit = np.zeros(len(self._arcs) + 1, np.bool_)  # The last is for the ends of rows.
        is_hit[failed] = True
        flows = positions_of(self._chooser.using(is_hit) | self._table.using(is_hit))
        return self._repair(estimates, self._prices.restrictions, flows)

    # Operators

    def drain(
        self,
        node: str | None = None,
        dst: str | None = None,
        *,
        link: str | None = None,
        expires_in: float | None = None,
        now: float | None = None,
    ) -> RouteChanges:
        """Keep traffic off a node, off the links between two, or off the links with an id."""
        node, src = (None, node) if dst else (node, None)
        return self.command(Command("drain", node, src, dst, link, expires_in=expires_in), now)

    def undrain(
        self,
        node: str | None = None,
        dst: str | None = None,
        *,
        link: str | None = None,
        now: float | None = None,
    ) -> RouteChanges:
        node, src = (None, node) if dst else (node, None)
        return self.command(Command("undrain", node, src, dst, link), now)

    def pin(
        self,
        flow: str,
        path: list[str] | None = None,
        links: list[str | None] | None = None,
        *,
        expires_in: float | None = None,
        now: float | None = None,
    ) -> RouteChanges:
        """Hold a flow on a path, by default its present one, while that path is live."""
        pin = Command("pin", flow=flow, path=path, links=links, expires_in=expires_in)
        return self.command(pin, now)

    def unpin(self, flow: str, *, now: float | None = None) -> RouteChanges:
        return self.command(Command("unpin", flow=flow), now)

    def command(self, command: Command, now: float | None = None) -> RouteChanges:
        """Obey an operator, or raise `InputError` and change nothing."""
        now = self._now if now is None else now
        if command.action == "pin" and not command.path and command.flow in self._arcs.flow_index:
            route = self.routes[command.flow]
            if route.state != RouteState.OK:
                raise InputError(f"{command.flow!r} has no route to pin; name a path")
            command = replace(command, path=route.path, links=route.links)
        self._orders.merge([self._orders.spell_out(command, now)])
        return self._refit(now)

    def adopt_orders(self, orders: Iterable[Order], now: float) -> RouteChanges | None:
        """Take orders that were given elsewhere. None if they are no news."""
        return self._refit(now) if self._orders.merge(orders) else None

    # Reading, which changes nothing

    @property
    def routes(self) -> Mapping[str, Route]:
        """With the weights and delays as they are now, and as `react` would leave them."""
        return _CurrentRoutes(self)

    @property
    def orders(self) -> list[Order]:
        """The latest about each node, link and flow, in force or not."""
        return self._orders.orders

    @property
    def heard_at(self) -> float | None:
        """When the last round with any report closed."""
        return self._collector.heard_at

    def outages(self) -> list[Outage]:
        return self._estimator.outages()

    def published(self) -> Iterator[Route]:
        """Every route as it was last returned."""
        return self._table.published().routes(self._arcs)

    def explain(self, flow: str, now: float | None = None) -> Explanation:
        """Why a flow is on its path."""
        if flow not in self._arcs.flow_index:
            raise InputError(unknown("flow", flow, self._arcs.flow_index))
        return explain(self._reacted().snapshot(now), flow)

    def snapshot(self, now: float | None = None) -> Snapshot:
        now, accounts = self._now if now is None else now, self._ledger.accounts()
        return Snapshot(
            time=now,
            as_of=self._collector.as_of,
            is_blind=self._collector.is_all_quiet(now) or self._prices.estimates.is_mostly_quiet,
            finder=self._finder,
            prices=self._prices,
            published=self._table.published(),
            played=self._chooser.in_play(self._prices.access),
            calm_rows=self._chooser.calm_rows(),
            moves=self._table.log.past(),
            learners=self._chooser.learner_names,
            guarded=self._chooser.guarded(),
            credits=self._chooser.credits(),
            accounts=accounts,
            bounds_ms=self._chooser.bounds() + accounts["excused_ms"],
            fewest_hop_rows=self._ledger.fewest_hop_rows(),
        )

    def copy(self) -> Self:
        """A router that carries on exactly as this one would. They share what never changes."""
        constants = self.network, self._arcs, self._tariff, self._finder, self._stopwatch
        values = self._prices, self._definitions, self._preview, self._chooser.learner_names
        return deepcopy(self, {id(each): each for each in (*constants, *values)})

    # State

    def save(self) -> Saved:
        """All that has been learned, sharing nothing that the router will change."""
        return self._save(with_open_round=False)

    def restore(
        self, saved: Saved | None, now: float, journal: Journal | None = None
    ) -> RouteChanges:
        """Start a new router from what another saved, and from anything newer in its journal.

        Raises `BadStateError`, a ValueError, if `saved` is unsound. The router is then as new.
        """
        journal = journal or Journal()
        if saved:
            try:
                self._take_up(saved)
            except BadStateError:
                vars(self).update(vars(self._new(self.network)))
                raise
        self._orders.merge(journal.orders)
        self._table.log.adopt(journal.moves)
        if journal.outages is not None:
            self._collector.presume(self._estimator.adopt_outages(journal.outages))
        revisions = self._table.published().entries["revision"]
        index = self._arcs.flow_index
        newer = (
            r for r in journal.routes if r.flow in index and r.revision > revisions[index[r.flow]]
        )
        return self.adopt_routes(newer, now)

    def apply(self, network: Network, now: float | None = None) -> RouteChanges:
        """Route a changed network from now on, keeping all that still applies.

        Raises `InputError`, and then changes nothing.
        """
        successor = self._new(network)
        changes = successor.restore(
            self._save(with_open_round=True), self._now if now is None else now
        )
        vars(self).update(vars(successor))
        return changes

    def adopt_routes(self, routes: Iterable[Route], now: float) -> RouteChanges:
        """Take routes that were published before in place of the router's own."""
        adopted = self._table.adopt(routes)
        self._adopt(adopted)
        hops = np.maximum((adopted.rows != END).sum(axis=1), 1)
        per_hop = dict(zip(adopted.flows.tolist(), adopted.entries["delay_ms"] / hops, strict=True))
        delays = {
            arc: per_hop[flow]
            for flow, *rows in zip(
                adopted.flows.tolist(), adopted.backups.tolist(), adopted.rows.tolist(), strict=True
            )
            for path in (*adopted.weights.get(flow, ()), *rows)
            for arc in path
            if arc != END
        }
        self._estimator.presume_up(
            np.array(list(delays), np.int64), np.array(list(delays.values()))
        )
        self._collector.presume(
            [], float(np.fmax.reduce(adopted.entries["as_of"], initial=-np.inf))
        )
        self._prices = self._prices._replace(estimates=self._estimator.current())
        return self._refit(now)

    def reissue(self, revisions: Mapping[str, int]) -> Iterator[Route]:
        """Give these flows' routes higher revisions than these, which others have published."""
        flows = np.array([self._arcs.flow_index[name] for name in revisions], np.int64)
        least = np.maximum(np.array(list(revisions.values()), np.int64) + 1, self.least_revision)
        return self._table.reissue(flows, least).routes(self._arcs)

    def reissue_unpublished(self) -> Iterator[Route]:
        """Give a first revision to the flows that are still waiting for a route."""
        flows = positions_of(self._table.published().entries["revision"] == 0)
        return self._table.reissue(flows, self.least_revision).routes(self._arcs)

    def _new(self, network: Network) -> "Router":
        router = Router(network, self._learner, self._seed, self._stopwatch)
        router.least_revision = self.least_revision
        return router

    def _take_up(self, saved: Saved) -> None:
        with naming("keys"):
            moved = Renumbering(saved, self._arcs, self._flow_definitions())
        for name, part in self._parts().items():
            with naming(name):
                part.restore(saved.part(name), moved)
        with naming("probes"):
            self._collector.restore(saved.part("probes"), moved)
        with naming("routes"):
            self._adopt(self._table.restore(saved.part("routes"), moved))

    def _restrictions(self) -> Restrictions:
        known = self._prices.restrictions
        is_current = known.since <= self._now < known.until
        return known if is_current else self._orders.restrictions(self._now)

    def _take_down_failed(self) -> tuple[Ints, LinkEstimates]:
        estimates, suspects = self._prices.estimates, self._collector.take_failures()
        if not suspects:
            return np.empty(0, np.int64), estimates
        failed = self._estimator.newly_failed(self._collector.so_far(), suspects)
        return failed, self._estimator.take_down(failed, suspects, estimates)

    def _refit(self, now: float) -> RouteChanges:
        """Make every route fit the links and orders as they now are."""
        self._now = now
        return self._repair(self._take_down_failed()[1], self._orders.restrictions(now))

    def _repair(
        self, estimates: LinkEstimates, restrictions: Restrictions, flows: Ints | None = None
    ) -> RouteChanges:
        prices = self._tariff.price(estimates, restrictions)
        flows = self._finder.everyone if flows is None else flows
        return self._publish(self._chooser.repair(flows, prices), prices)

    def _publish(self, choices: Choices, prices: Prices) -> RouteChanges:
        self._prices, self._preview = prices, None
        stamp = Stamp(self._now, self._collector.as_of, self.least_revision)
        with self._stopwatch.phase("routes"):
            return self._table.publish(choices, prices, stamp)

    def _reacted(self) -> "Router":
        """This router as `react` would leave it: itself, or a copy, kept while it is true."""
        if not (suspects := self._collector.failing_arcs):
            return self
        failed = self._estimator.newly_failed(self._collector.so_far(), suspects).tolist()
        if failed and not (self._preview and self._preview[0] == failed):
            self._preview = failed, self.copy()
            self._preview[1].react()
        return self._preview[1] if failed and self._preview else self

    def _current_route(self, flow: int) -> Route:
        published, weights = self._table.published(np.array([flow])), self._chooser.weights_of(flow)
        return current_routes(self._arcs, published, weights, self._prices, self._collector.as_of)[
            0
        ]

    def _adopt(self, routes: Published) -> None:
        self._chooser.adopt(routes.flows, routes.rows, routes.weights)

    def _parts(self) -> dict[str, Estimator | OrderBook | Biller | Ledger | Chooser | MoveLog]:
        return {
            "links": self._estimator,
            "orders": self._orders,
            "bills": self._biller,
            "regret": self._ledger,
            "choices": self._chooser,
            "moves": self._table.log,
        }

    def _save(self, *, with_open_round: bool) -> Saved:
        parts = {name: part.save() for name, part in self._parts().items()}
        parts["probes"] = self._collector.save(with_open_round=with_open_round)
        parts["routes"] = self._table.save()
        arcs, definitions = self._arcs, self._flow_definitions()
        keys = list(arcs.node_index), arcs.keys, arcs.flow_names
        return Saved(*keys, definitions, self._collector.probe_arcs, parts)

    def _flow_definitions(self) -> list[str]:
        if not self._definitions:
            self._definitions = list(
                map(definition, self.network.flows, self._chooser.learner_names)
            )
        return self._definitions


class _CurrentRoutes(Mapping[str, Route]):
    def __init__(self, router: Router) -> None:
        self._router = router

    def __getitem__(self, name: str) -> Route:
        return self._router._reacted()._current_route(self._router._arcs.flow_index[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._router._arcs.flow_names)

    def __len__(self) -> int:
        return len(self._router._arcs.flow_names)
