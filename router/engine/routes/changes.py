"""Routes and their changes as arrays, which become messages only when somebody reads them."""

from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import isnan
from typing import NamedTuple, TypeVar

import numpy as np

from router.arrays import Bools, Ints, Records, positions_of
from router.columns import Columns, code_of
from router.engine.routes.flow_learner import Weights
from router.flow.search import END
from router.network.arcs import NO_ARC, Arcs, names_along
from router.protocol.control import Order
from router.protocol.names import LinkKey, NamedLink, NamedPath, WeightedPath
from router.protocol.routes import Figures, Reason, Route, RouteChange, RouteState
from router.ranges import Milliseconds, Time

REASONS, STATES = tuple(Reason), tuple(RouteState)
WAITING, OK, NO_ROUTE = map(code_of, (RouteState.WAITING, RouteState.OK, RouteState.NO_ROUTE))

Item = TypeVar("Item")


class Entry(Columns):
    """For each flow, the fields of its `Route` that are not paths."""

    state = RouteState.WAITING
    reason = Reason.WAITING
    revision = 0
    as_of: Time = np.nan
    delay_ms: Milliseconds = 0.0
    unconfirmed = False
    last_resort = False


class Published(NamedTuple):
    """Some flows' routes."""

    flows: Ints
    entries: Records
    rows: Ints
    backups: Ints
    weights: dict[int, Weights]
    """By flow, for those that are spread over several paths."""

    def take(self, positions: Ints) -> "Published":
        flows, entries, rows, backups = (each.take(positions, axis=0) for each in self[:4])
        spread = self.weights.keys() & flows.tolist() if self.weights else ()
        return Published(flows, entries, rows, backups, {k: self.weights[k] for k in spread})

    def routes(self, arcs: Arcs) -> Iterator[Route]:
        keys, flows, weights = arcs.keys, arcs.network.flows, self.weights
        names = "state", "reason", "revision", "as_of", "delay_ms", "unconfirmed", "last_resort"
        fields = (self.entries[name].tolist() for name in names)
        columns = self.flows.tolist(), self.rows.tolist(), self.backups.tolist(), *fields
        for flow, row, backup, state, reason, revision, as_of, delay_ms, unsure, last in zip(
            *columns, strict=True
        ):
            nodes, ids = names_along(keys, row)
            paths = [WeightedPath(nodes, ids, 1.0)] if nodes else []
            if flow in weights:
                heaviest_first = sorted(weights[flow].items(), key=lambda item: -item[1])
                paths = [WeightedPath(*names_along(keys, path), w) for path, w in heaviest_first]
            yield Route(
                flows[flow].name,
                STATES[state],
                nodes,
                ids,
                delay_ms if nodes else None,
                paths,
                NamedPath(*names_along(keys, backup)) if backup[0] != END else None,
                revision,
                None if isnan(as_of) else as_of,
                REASONS[reason],
                unsure,
                last,
            )


class Decisions(NamedTuple):
    """Some flows' changes."""

    flows: Ints
    causes: Records
    before: Ints
    after: Ints
    orders: dict[int, Order]
    """By flow, as is `former`."""
    former: dict[int, NamedPath]
    """Paths from before that the network no longer has the links for."""

    def take(self, positions: Ints) -> "Decisions":
        flows, causes, before, after = (each.take(positions, axis=0) for each in self[:4])
        return Decisions(flows, causes, before, after, self.orders, self.former)

    def events(self, links: Sequence[LinkKey], flow_names: Sequence[str]) -> Iterator[RouteChange]:
        def named(row: list[int]) -> NamedPath | None:
            return NamedPath(*names_along(links, row)) if row[0] != END else None

        fields = [self.causes[name].tolist() for name in ("time", "revision", "reason", "arc")]
        figures = zip(
            *(self.causes[name].tolist() for name in Figures.__struct_fields__), strict=True
        )
        columns = self.flows.tolist(), self.before.tolist(), self.after.tolist(), *fields, figures
        for flow, before, after, time, revision, reason, arc, numbers in zip(*columns, strict=True):
            yield RouteChange(
                time,
                flow_names[flow],
                revision,
                REASONS[reason],
                self.former.get(flow) or named(before),
                named(after),
                NamedLink(*links[arc]) if arc != NO_ARC else None,
                self.orders.get(flow),
                Figures(*[None if isnan(number) else round(number, 6) for number in numbers]),
            )


class LazyList(UserList[Item]):
    """A list that is built on first use. A round can change thousands of routes."""

    def __init__(self, items: Iterable[Item] = (), count: int | None = None) -> None:
        self._items, self._count = items, count

    def __len__(self) -> int:
        return len(self.data) if self._count is None or "data" in vars(self) else self._count

    def __iter__(self) -> Iterator[Item]:
        return iter(self.data)

    @cached_property
    def data(self) -> list[Item]:  # type: ignore[override]
        return list(self._items)


class RouteChanges(LazyList[Route]):
    """The last stage: the routes that changed, as a list. Those that moved come first."""

    events: Sequence[RouteChange] = ()
    """Why, for each of them in the same order."""
    moves: Sequence[RouteChange] = ()
    """Those events in which a path was taken or left, and not only reweighed or backed up anew."""

    @classmethod
    def of(
        cls, arcs: Arcs, published: Published, decisions: Decisions, is_move: Bools
    ) -> "RouteChanges":
        def moves() -> Iterator[RouteChange]:
            yield from decisions.take(positions_of(is_move)).events(arcs.keys, arcs.flow_names)

        changes = cls(published.routes(arcs), len(published.flows))
        changes.events = LazyList(decisions.events(arcs.keys, arcs.flow_names), len(is_move))
        changes.moves = LazyList(moves())
        return changes
