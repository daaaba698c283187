"""The routes as published. It turns choices into changes, each with a revision.

A route goes out when its path, its weights or its backup change, when it is found to have no hope
of a path, and when it starts or stops resting on a silent link.
"""

from collections.abc import Collection, Iterable
from enum import Enum
from typing import NamedTuple

import msgspec
import numpy as np

from router.arrays import Bools, Floats, Ints, Records, positions_of
from router.columns import GONE, code_of, duplicate
from router.engine.links.prices import Access, Prices
from router.engine.links.states import LinkState, Rank
from router.engine.routes.backups import Backups
from router.engine.routes.causes import Causes, CauseWriter
from router.engine.routes.changes import (
    NO_ROUTE,
    OK,
    WAITING,
    Decisions,
    Entry,
    Published,
    RouteChanges,
)
from router.engine.routes.chooser import Choices
from router.engine.routes.finder import PathFinder
from router.engine.routes.flow_learner import Weights
from router.engine.routes.moves import MoveLog
from router.engine.saved import Renumbering, SavedPart
from router.flow.jit import kernel
from router.flow.search import END, overwrite, rows_of
from router.network.arcs import Path, names_along
from router.protocol.names import NamedPath
from router.protocol.routes import Reason, Route
from router.ranges import require

IS_DRIFT = np.isin(list(Reason), [Reason.REBALANCED, Reason.GUARDED, Reason.UNGUARDED])
"""By code, the reasons for which a change of weights alone is not a move."""


class Stamp(NamedTuple):
    time: float
    as_of: float | None
    least_revision: int


class RouteTable:
    def __init__(self, finder: PathFinder) -> None:
        self._finder, self._arcs = finder, finder.arcs
        self._entries = Entry.rows(len(finder.everyone))
        self._rows: Ints = np.full((len(finder.everyone), 1), END)
        self._backup_rows: Ints = self._rows.copy()
        self._weights: dict[int, Weights] = {}
        self._outdated: dict[int, NamedPath] = {}
        """Flows whose published route does not fit the network any more, with its path."""
        self._backups = Backups(finder)
        self.log = MoveLog(finder.arcs)

    def published(self, flows: Ints | None = None) -> Published:
        """A copy of these flows' routes, or of all."""
        everyone, rows, backups = self._finder.everyone, self._rows, self._backup_rows
        if flows is not None:
            return Published(everyone, self._entries, rows, backups, self._weights).take(flows)
        copies = duplicate(self._entries), rows.copy(), backups.copy(), self._weights.copy()
        return Published(everyone, *copies)

    def using(self, arcs: Bools) -> Bools:
        """The flows whose path or backup has any of these arcs."""
        return np.asarray(arcs[self._rows].any(axis=1) | arcs[self._backup_rows].any(axis=1))

    def publish(self, choices: Choices, prices: Prices, stamp: Stamp) -> RouteChanges:
        flows, rows = choices.flows, choices.rows
        before = self._rows.take(flows, axis=0)
        self._rows, moved = overwrite(self._rows, flows, rows)
        former, self._outdated = self._outdated, {}
        is_outdated = _marked(flows, former)
        decided = moved | is_outdated | _marked(flows, self._reweigh(flows, choices.weights))
        stranded, blocked_ways = self._newly_stranded(flows, rows, prices)
        unconfirmed, last_resort = self._flags(rows, prices)
        reflagged = unconfirmed != self._entries["unconfirmed"][flows]
        relabelled = last_resort != self._entries["last_resort"][flows]
        old_backups = self._backup_rows.take(flows, axis=0)
        renewed, backups = self._backups.renew(choices, old_backups, moved | is_outdated, prices)
        self._backup_rows, is_new_backup = overwrite(self._backup_rows, flows[renewed], backups)

        is_main = decided | reflagged | relabelled
        is_main[stranded] = True
        backed_up = renewed[is_new_backup & ~is_main[renewed]]
        if not len(changed := np.concatenate((positions_of(is_main), backed_up))):
            return RouteChanges()

        # From here on, everything is for the changed flows alone.
        flows, rows, before, moved = flows[changed], rows[changed], before[changed], moved[changed]
        causes = Causes(choices.causes.rows.take(changed), choices.causes.orders.copy())
        writer, entries = (
            CauseWriter(self._finder, prices, flows, causes),
            self._entries.take(flows),
        )
        is_move = moved | (decided[changed] & ~IS_DRIFT[causes.rows["reason"]])
        if len(backed_up):
            writer.afresh(np.arange(len(changed) - len(backed_up), len(changed)), Reason.BACKUP)
        if len(at := positions_of((is_main & ~decided)[changed])):
            writer.afresh(at, Reason.RELOADED)
            silenced = at[reflagged[changed[at]] & unconfirmed[changed[at]]]
            writer.obstructed(silenced, rows[silenced], np.full((len(silenced), 1), END))
            writer.afresh(at[reflagged[changed[at]] & ~unconfirmed[changed[at]]], Reason.RESTORED)
        if len(stranded):
            at = np.searchsorted(changed[: len(changed) - len(backed_up)], stranded)
            has_way = blocked_ways[:, 0] != END
            writer.obstructed(at[has_way], blocked_ways[has_way], rows[at[has_way]])
            writer.afresh(at[~has_way], Reason.NO_PATH)
            is_move[at] = True
        if len(at := positions_of(moved & (entries["state"] == NO_ROUTE))):
            writer.because(at[causes.rows["reason"][at] == code_of(Reason.FIRST)], Reason.RESTORED)
        if former:
            writer.afresh(positions_of(is_outdated[changed]), Reason.RELOADED)
            moved = moved | (is_outdated[changed] & (before[:, 0] == END))

        entries["state"] = np.where(rows[:, 0] == END, NO_ROUTE, OK)
        entries["reason"], entries["as_of"] = causes.rows["reason"], stamp.as_of
        entries["delay_ms"] = delays_along(rows, prices.estimates.conditions)
        entries["unconfirmed"], entries["last_resort"] = unconfirmed[changed], last_resort[changed]
        entries["revision"] = np.maximum(entries["revision"] + 1, stamp.least_revision)
        self._entries.put(flows, entries)
        causes.rows["time"], causes.rows["revision"] = stamp.time, entries["revision"]
        decisions = Decisions(flows, causes.rows, before, rows, causes.orders, former)
        if len(at := positions_of(is_move)):
            had_path = (before[at, 0] != END) | is_outdated[changed[at]]
            self.log.record(
                decisions if len(at) == len(flows) else decisions.take(at),
                positions_of(moved[at] & had_path),
            )
        weights = (
            {k: self._weights[k] for k in self._weights.keys() & flows.tolist()}
            if self._weights
            else {}
        )
        published = Published(flows, entries, rows, self._backup_rows.take(flows, axis=0), weights)
        return RouteChanges.of(self._arcs, published, decisions, is_move)

    def reissue(self, flows: Ints, least_revision: int | Ints) -> Published:
        """Give these routes new revisions, as they are."""
        revisions = self._entries["revision"]
        revisions[flows] = np.maximum(revisions[flows] + 1, least_revision)
        return self.published(flows)

    def adopt(self, routes: Iterable[Route]) -> Published:
        """Take these as published. Returns them as far as they fit the network."""
        index = self._arcs.flow_index
        by_flow = {index[route.flow]: route for route in routes if route.flow in index}
        paths, backups = [], []
        for flow, route in by_flow.items():
            way = NamedPath(route.path, route.links)
            path, spare = (self._arcs.path_for(flow, w) if w else () for w in (way, route.backup))
            weights = {self._arcs.path_for(flow, each): each.weight for each in route.paths}
            self._install(flow, way, path, weights, is_whole=bool(spare) == bool(route.backup))
            paths.append(path)
            backups.append(spare)
        flows, routes = np.array(list(by_flow), np.int64), by_flow.values()
        for name, default in Entry.defaults.items():
            values = [getattr(route, name) for route in routes]
            if isinstance(default, Enum):
                values = list(map(code_of, values))
            self._entries[name][flows] = [default if each is None else each for each in values]
        self._rows, _ = overwrite(self._rows, flows, rows_of(paths))
        self._backup_rows, _ = overwrite(self._backup_rows, flows, rows_of(backups))
        return self.published(flows)

    def save(self) -> SavedPart:
        return {
            "entries": Entry.save(self._entries),
            "rows": self._rows.copy(),
            "backup_rows": self._backup_rows.copy(),
            "weights": {flow: list(weights.items()) for flow, weights in self._weights.items()},
            "reviews": self._backups.save(),
        }

    def restore(self, saved: SavedPart, moved: Renumbering) -> Published:
        """Returns the routes of the flows that must learn afresh."""
        Entry.restore(self._entries, saved["entries"], moved.flows)
        no_paths = np.full((len(moved.flows), 1), END)
        paths = saved if saved["entries"] and "rows" in saved else {}
        old_rows, old_backups = paths.get("rows", no_paths), paths.get("backup_rows", no_paths)
        self._backups.restore(saved["reviews"], moved)
        kept, is_redefined = moved.flows != GONE, moved.flows != moved.unchanged_flows
        rows, lost_path = moved.routes("rows", old_rows)
        backups, lost_backup = moved.routes("backup_rows", old_backups)
        if paths:
            is_ok = self._entries["state"][moved.flows[kept]] == OK
            require(is_ok | (old_rows[kept, 0] == END), "a route that is not ok has a path")
        require((old_rows[:, 0] != END) | (old_backups[:, 0] == END), "a backup has no route")
        spread = msgspec.convert(saved["weights"], dict[int, list[tuple[Path, float]]])
        for old, weighted in spread.items():
            moved.weights(old, weighted)
        doubtful = lost_path | lost_backup | is_redefined | _marked(np.arange(len(kept)), spread)
        for old in positions_of(doubtful & kept).tolist():
            flow = int(moved.flows[old])

            def named(path: Iterable[int]) -> NamedPath:
                return NamedPath(*names_along(moved.saved_links, path))

            way, spare = named(old_rows[old]), named(old_backups[old])
            path, backup = self._arcs.path_for(flow, way), self._arcs.path_for(flow, spare)
            weighted = spread.get(old, [(old_rows[old], 1.0)] * bool(way.path))
            weights = {self._arcs.path_for(flow, named(each)): w for each, w in weighted}
            self._install(flow, way, path, weights, is_whole=bool(backup) == bool(spare.path))
            rows[old, len(path) :] = backups[old, len(backup) :] = END
        self._rows, _ = overwrite(self._rows, moved.flows[kept], rows[kept])
        self._backup_rows, _ = overwrite(self._backup_rows, moved.flows[kept], backups[kept])
        for flow in positions_of(
            (self._entries["state"] == OK) & (self._rows[:, 0] == END)
        ).tolist():
            self._outdated.setdefault(flow, NamedPath([], []))
        return self.published(moved.flows[is_redefined])

    def _install(
        self, flow: int, way: NamedPath, path: Path, weights: Weights, *, is_whole: bool
    ) -> None:
        """Take a published route's weights, and note if any path of it no longer fits."""
        self._weights.pop(flow, None)
        self._outdated.pop(flow, None)
        if () in weights or bool(path) != bool(way.path) or not is_whole:
            self._outdated[flow] = way
        if () not in weights and path in weights and len(weights) > 1:
            self._weights[flow] = weights

    def _reweigh(self, flows: Ints, chosen: dict[int, Weights]) -> list[int]:
        """Take the chosen weights. Returns the flows for which they differ."""
        spread = self._weights.keys() & flows.tolist() if self._weights else set()
        differing = [k for k in spread | chosen.keys() if self._weights.get(k) != chosen.get(k)]
        for flow in spread - chosen.keys():
            del self._weights[flow]
        self._weights.update(chosen)
        return differing

    def _flags(self, rows: Ints, prices: Prices) -> tuple[Bools, Bools]:
        """Which paths have a silent link, and which a last resort."""
        if not prices.access.has_fallbacks:
            return (none := np.zeros(len(rows), np.bool_)), none
        is_silent = np.r_[prices.states == LinkState.SILENT.code, False]
        is_last_resort = np.r_[self._arcs.is_last_resort, False]
        return np.asarray(is_silent[rows].any(axis=1)), np.asarray(is_last_resort[rows].any(axis=1))

    def _newly_stranded(self, flows: Ints, rows: Ints, prices: Prices) -> tuple[Ints, Ints]:
        """A flow waits only while links that are yet to be measured could still give it a path.

        Returns the positions of those that no longer can, and their paths with fewest obstacles.
        """
        at = positions_of(rows[:, 0] == END)
        if not len(at := at[self._entries["state"][flows[at]] == WAITING]):
            return at, rows[:0]
        finder, access, hops = self._finder, prices.access, np.ones_like(prices.costs)
        is_blocked = (access.ranks == Rank.NEVER) & (prices.states != LinkState.UNMEASURED.code)
        hopeful = access.with_ranks(np.where(is_blocked, Rank.NEVER.value, 0))
        at = at[finder.search(hops, hopeful, flows[at]).best.ranks == Rank.NEVER]
        obstacles = is_blocked.astype(np.int64) + access.drained[self._arcs.tails]
        unhindered = Access(obstacles, ~self._arcs.is_transit, np.zeros_like(access.drained))
        return at, finder.search(hops, unhindered, flows[at]).best.rows


@kernel
def delays_along(rows: Ints, conditions: Records) -> Floats:
    """The sum of each row's latest measurements, to the nanosecond."""
    totals = np.zeros(len(rows))
    for row in range(len(rows)):
        for hop in range(rows.shape[1]):
            if rows[row, hop] != END:
                totals[row] += conditions[rows[row, hop]]["delay_ms"]
        totals[row] = np.rint(totals[row] * 1e6) / 1e6
    return totals


def _marked(flows: Ints, some: Collection[int]) -> Bools:
    """Which of `flows`, which are sorted, are among `some`, which are all among them."""
    marks = np.zeros(len(flows), np.bool_)
    if some:
        marks[np.searchsorted(flows, list(some))] = True
    return marks
