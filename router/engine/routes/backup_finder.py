"""The search for backups, set up for one network's flows. It never changes."""

from math import inf
from typing import NamedTuple

import numpy as np

from router.arrays import Floats, Ints, positions_of
from router.engine.links.prices import Access
from router.engine.links.states import Rank
from router.engine.routes.finder import RouteFinder, least_of_each
from router.flow import backup
from router.flow.search import END, overwrite
from router.flow.searches import NO_REACH


class BackupPaths(NamedTuple):
    shares: Ints
    """How much each has in common with its path. `backup.NO_BACKUP` for an empty row."""
    rows: Ints
    work: int
    """What finding them took, in arcs scanned."""


class BackupFinder:
    def __init__(self, finder: RouteFinder) -> None:
        self._finder = finder
        self._tolls = backup.TOLL * finder.arcs.is_last_resort.astype(np.int64)

    def search(
        self, costs: Floats, access: Access, flows: Ints, rows: Ints, reach: Floats
    ) -> BackupPaths:
        """`reach` is from a search for these flows, or has no rows.

        Every arc that `access` ranks must be a last resort, which a backup too does without if it
        can.
        """
        unbanned = np.full(len(flows), END)
        found = self._search(costs + access.barrier, access, flows, rows, unbanned, reach)
        if not access.has_fallbacks:
            return found
        lacking = positions_of((found.shares == backup.NO_BACKUP) & (rows[:, 0] != END))
        if not len(lacking):
            return found
        # Any other path does without one of this one's arcs, so each is banned in turn.
        tries, hops = np.nonzero(rows[lacking] != END)
        tried, costs = lacking[tries], np.where(access.ranks < Rank.NEVER.value, costs, inf)
        others = self._search(costs, access, flows[tried], rows[tried], rows[tried, hops], NO_REACH)
        sums = self._finder.sums(flows[tried], others.rows, costs)
        best = least_of_each(tries, others.shares, sums)
        found.shares[lacking] = others.shares[best]
        spares, _ = overwrite(found.rows, lacking, others.rows[best])
        return BackupPaths(found.shares, spares, found.work + others.work)

    def shares(self, flows: Ints, rows: Ints, backups: Ints) -> Ints:
        """As in `BackupPaths`. An exit is a node that can be shared, if there are others."""
        finder = self._finder
        shares = backup.shares(finder.searches.graph, self._tolls, rows, backups)
        if finder.has_further_legs:
            is_same = (finder.exits_of(rows) == finder.exits_of(backups)) & (backups[:, 0] != END)
            shares += finder.has_exits[flows] & is_same
        return shares

    def _search(
        self, costs: Floats, access: Access, flows: Ints, rows: Ints, banned: Ints, reach: Floats
    ) -> BackupPaths:
        finder, searches, closed = self._finder, self._finder.searches, access.closed
        graph = searches.closing(closed)
        legs, owners = finder.legs_of(flows)
        if len(legs) > len(flows):
            rows, banned = rows[owners], banned[owners]
        guide = reach if len(reach) else searches.new_reach()
        shares, backups, work = np.empty(len(legs), np.int64), np.full((len(legs), 1), END), 0
        for members, arc_costs in finder.by_group(legs, costs):
            if guide is not reach:
                work += searches.fill_reach(closed, arc_costs, legs[members], guide)
            wanted = legs[members], rows[members], banned[members]
            prices = arc_costs, self._tolls
            shares[members], paths, more = backup.backup_paths(
                graph, searches.demands, prices, guide, *wanted
            )
            backups, _ = overwrite(backups, members, paths)
            work += more
        if len(legs) == len(flows):
            return BackupPaths(shares, backups, work)
        flows = flows[owners]
        backups[finder.ranks_of(flows, backups, access) >= Rank.DRAINED_EXIT.value] = END
        shares = self.shares(flows, rows, backups)
        best = least_of_each(owners, shares, finder.sums(flows, backups, costs))
        return BackupPaths(shares[best], backups[best], work)
