"""The shared searches, set up for one network's flows. A finder never changes.

A *leg* is a flow with one of its exits. Leg k is flow k's first, and further legs come after those.
Legs that see the same costs, having one class and avoiding the same links, are searched together.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import numpy as np

from router.arrays import Bools, Floats, Indices, Ints, positions_of
from router.engine.links.prices import Access
from router.engine.links.states import Rank
from router.engine.stopwatch import Stopwatch
from router.flow import backup, search
from router.flow.dense import all_distances, mesh_paths
from router.flow.jit import lean_kernel
from router.flow.ranked import BARRED, appraise, least_ranked_paths
from router.flow.search import END, Graph, last_arcs, overwrite, rows_of, sums_along
from router.network.arcs import Arcs

DENSE_ADVANTAGE = 10
"""About how many steps of Floyd-Warshall fit in the time that a search spends on one arc."""
SHALLOW_HOPS = 4
"""With no more hops than this, relaxing every arc at each is quicker than keeping track."""


class Paths(NamedTuple):
    """An empty row has an infinite cost and the rank `BARRED`."""

    costs: Floats
    ranks: Ints
    rows: Ints

    def take(self, positions: Ints) -> "Paths":
        return Paths(self.costs[positions], self.ranks[positions], self.rows[positions])


class Found(NamedTuple):
    best: Paths
    """For each flow that was asked about."""
    by_leg: Paths
    owners: Ints
    """For each leg, its flow's position among those asked about."""
    reach: Floats
    """The least cost from each of their origins to each node, over ordinary arcs."""


class PathFinder:
    def __init__(self, arcs: Arcs, class_of: Ints, stopwatch: Stopwatch) -> None:
        flows, node = arcs.network.flows, arcs.node_index
        self.arcs, self.class_of, self._stopwatch = arcs, class_of, stopwatch
        self.everyone = np.arange(len(flows))
        self.has_exits = np.array([len(flow.exits) > 1 for flow in flows], np.bool_)
        """The flows with more than one."""
        legs = [(k, flow.exits[0]) for k, flow in enumerate(flows)]
        legs += [(k, name) for k, flow in enumerate(flows) for name in flow.exits[1:]]
        self._flow_of = np.array([flow for flow, _ in legs], np.int64)
        self._has_further_legs = len(legs) > len(flows)

        groups: dict[tuple[int, frozenset[str]], int] = {}
        origins: dict[tuple[str, frozenset[str], int], int] = {}
        group_of, origin_of = [], []
        for flow, kind in zip(flows, class_of.tolist(), strict=True):
            group_of.append(group := groups.setdefault((kind, flow.avoid_links), len(groups)))
            origin_of.append(origins.setdefault((flow.src, flow.impassable, group), len(origins)))
        self._groups = [(kind, arcs.with_ids(link_ids)) for kind, link_ids in groups]
        self._group_of = np.array(group_of, np.int64)[self._flow_of]
        self._graph = search.build_graph(arcs.tails, arcs.heads, arcs.twins, len(node))
        self._demands = search.Demands(
            origin=np.array(origin_of, np.uint32)[self._flow_of],
            sink=np.array([node[name] for _, name in legs], np.uint32),
            max_hops=np.array([arcs.network.hop_limit(flows[k]) for k, _ in legs], np.int64),
            source=np.array([node[src] for src, _, _ in origins], np.uint32),
            avoided=rows_of([tuple(node[name] for name in names) for _, names, _ in origins]),
        )
        self._sources = self._demands.source[self._demands.origin]
        self._tolls = backup.TOLL * arcs.is_last_resort.astype(np.int64)
        is_limited = any(
            flow.impassable or flow.avoid_links or (flow.max_hops or inf) < len(node) - 1
            for flow in flows
        )
        is_dense = len(groups) * len(node) ** 3 < DENSE_ADVANTAGE * len(origins) * len(arcs)
        self._is_free_mesh = is_dense and not is_limited
        self._is_shallow = (
            len(groups) == 1
            and not (self._is_free_mesh or self._has_further_legs)
            and self._demands.max_hops.max() <= SHALLOW_HOPS
        )
        self._no_costs = np.zeros((class_of.max(initial=0) + 1, len(arcs)))

    def search(self, costs: Floats, access: Access, flows: Ints) -> Found:
        """The cheapest path of the least rank. `costs` has a row for each class."""
        legs, owners = self._legs_of(flows)
        graph = self._graph_for(access)
        reach = np.empty((len(self._demands.source), len(access.closed)))
        totals, rows = np.empty(len(legs)), np.full((len(legs), 1), END)
        with self._stopwatch.phase("linear_step"):
            for members, arc_costs in self._by_group(legs, costs):
                is_mesh = self._is_free_mesh and len(members) > len(access.closed)
                totals[members], paths = (mesh_paths if is_mesh else search.cheapest_paths)(
                    graph, self._demands, arc_costs + access.barrier, legs[members], reach
                )
                if is_mesh and paths.shape[1] > self.arcs.network.longest_path:
                    totals[members], paths = search.cheapest_paths(
                        graph, self._demands, arc_costs + access.barrier, legs[members], reach
                    )
                rows = paths if len(members) == len(legs) else overwrite(rows, members, paths)[0]
                if access.has_fallbacks and len(stuck := members[totals[members] == inf]):
                    stuck = stuck[np.argsort(self._demands.origin[legs[stuck]], kind="stable")]
                    paths = least_ranked_paths(
                        graph, self._demands, arc_costs, access.ranks, legs[stuck]
                    )
                    rows, _ = overwrite(rows, stuck, paths)
        if access.has_fallbacks or self._has_further_legs:
            by_leg = self.appraise(flows[owners], rows, costs, access)
        else:
            by_leg = Paths(totals, np.where(totals < inf, 0, BARRED), rows)
        if len(legs) == len(flows):
            return Found(by_leg, by_leg, owners, reach)
        hops = (rows != END).sum(axis=1)
        return Found(
            by_leg.take(_least(owners, by_leg.ranks, by_leg.costs, hops)), by_leg, owners, reach
        )

    def to_same_exits(self, found: Found, rows: Ints) -> Paths:
        """The best to where each of `rows` ends, if no other exit outranks it."""
        exits = self.exits_of(found.by_leg.rows)
        is_other = exits != self.exits_of(rows)[found.owners]
        return found.by_leg.take(
            _least(found.owners, found.by_leg.ranks, is_other, found.by_leg.costs)
        )

    def exits_of(self, rows: Ints) -> Ints:
        return np.where(rows[:, 0] == END, END, self.arcs.heads[last_arcs(rows)])

    def least_costs(self, costs: Floats, access: Access) -> Floats:
        """For every flow, where the paths themselves are not wanted."""
        if not (self._is_free_mesh or self._is_shallow):
            return self.search(costs, access, self.everyone).best.costs
        graph, least = self._graph_for(access), np.empty(len(self.everyone))
        with self._stopwatch.phase("linear_step"):
            for members, arc_costs in self._by_group(self.everyone, costs):
                ordinary = arc_costs + access.barrier
                if self._is_shallow:
                    least[members] = search.least_costs(graph, self._demands, ordinary, members)
                else:
                    ends = self._sources, self._demands.sink
                    _pick(all_distances(graph, ordinary), *ends, members, least)
        if access.has_fallbacks and len(stuck := positions_of(least == inf)):
            least[stuck] = self.search(costs, access, stuck).best.costs
        return least

    def appraise(self, flows: Ints, rows: Ints, costs: Floats, access: Access) -> Paths:
        """A drained exit is the worst of ranks, but a flow's only destination has none."""
        kinds, tails = self.class_of.take(flows), self._graph.tails
        totals, ranks = appraise(rows, kinds, costs, access.ranks, tails, access.closed)
        if self._has_further_legs and access.drained.any():
            is_drained = self.has_exits[flows] & access.drained[self.exits_of(rows)]
            ranks = np.minimum(ranks + Rank.DRAINED_EXIT.value * is_drained, BARRED)
        return Paths(totals, ranks, rows)

    def sums(self, flows: Ints, rows: Ints, figures: Floats) -> Floats:
        return sums_along(rows, self.class_of.take(flows), figures)

    def ranks_of(self, flows: Ints, rows: Ints, access: Access) -> Ints:
        return self.appraise(flows, rows, self._no_costs, access).ranks

    def ways_of_rank(self, flow: int, access: Access, rank: int) -> tuple[Bools, list[int]]:
        """Arcs and exits such that every path over those arcs to those exits has this rank."""
        arcs, settings = self.arcs, self.arcs.network.flows[flow]
        impassable = access.closed.copy()
        impassable[[arcs.node_index[name] for name in settings.impassable]] = True
        impassable[arcs.node_index[settings.src]] = False
        usable = (access.ranks < BARRED) & ~impassable[arcs.tails]
        usable[arcs.with_ids(settings.avoid_links)] = False
        least = np.zeros(len(impassable))
        if rank:
            ranks, legs = np.where(usable, access.ranks, inf), self.everyone[flow : flow + 1]
            reach = np.empty((len(self._demands.source), len(impassable)))
            graph = self._graph_for(access)
            search.cheapest_paths(graph, self._demands, ranks, legs, reach)
            least = reach[self._demands.origin[flow]]
        usable &= least[arcs.tails] + access.ranks == least[arcs.heads]
        at_exit = least + Rank.DRAINED_EXIT.value * (access.drained & self.has_exits[flow])
        exits = (arcs.node_index[name] for name in settings.exits)
        return usable, [node for node in exits if at_exit[node] == rank]

    def backups(
        self, costs: Floats, access: Access, flows: Ints, rows: Ints, reach: Floats
    ) -> tuple[Ints, Ints]:
        """How much each backup shares, and its row. `reach` is from a search for these flows.

        Every arc that `access` ranks must be a last resort, which a backup too does without if it
        can.
        """
        unbanned = np.full(len(flows), END)
        shares, backups = self._backups(
            costs + access.barrier, access, flows, rows, unbanned, reach
        )
        if not access.has_fallbacks:
            return shares, backups
        if len(lacking := positions_of((shares == backup.NO_BACKUP) & (rows[:, 0] != END))):
            # Any other path does without one of this one's arcs, so each is banned in turn.
            tries, hops = np.nonzero(rows[lacking] != END)
            tried, costs = lacking[tries], np.where(access.ranks < BARRED, costs, inf)
            reach = self.search(costs, access.with_ranks(0 * access.ranks), flows[lacking]).reach
            found = self._backups(
                costs, access, flows[tried], rows[tried], rows[tried, hops], reach
            )
            best = _least(tries, found[0], self.sums(flows[tried], found[1], costs))
            shares[lacking], (backups, _) = (
                found[0][best],
                overwrite(backups, lacking, found[1][best]),
            )
        return shares, backups

    def shares(self, flows: Ints, rows: Ints, backups: Ints) -> Ints:
        """On the scale of `backups`. An exit is a node that can be shared, if there are others."""
        shares = backup.shares(self._graph, self._tolls, rows, backups)
        if self._has_further_legs:
            is_same_exit = (self.exits_of(rows) == self.exits_of(backups)) & (backups[:, 0] != END)
            shares += self.has_exits[flows] & is_same_exit
        return shares

    def _backups(
        self, costs: Floats, access: Access, flows: Ints, rows: Ints, banned: Ints, reach: Floats
    ) -> tuple[Ints, Ints]:
        legs, owners = self._legs_of(flows)
        graph = self._graph_for(access)
        shares, backups = np.empty(len(legs), np.int64), np.full((len(legs), 1), END)
        for members, arc_costs in self._by_group(legs, costs):
            wanted = legs[members], rows[owners[members]], banned[owners[members]]
            shares[members], paths = backup.backup_paths(
                graph, self._demands, (arc_costs, self._tolls), reach, *wanted
            )
            backups, _ = overwrite(backups, members, paths)
        if len(legs) == len(flows):
            return shares, backups
        backups[self.ranks_of(flows[owners], backups, access) >= Rank.DRAINED_EXIT.value] = END
        shares = self.shares(flows[owners], rows[owners], backups)
        best = _least(owners, shares, self.sums(flows[owners], backups, costs))
        return shares[best], backups[best]

    def _graph_for(self, access: Access) -> Graph:
        return Graph._make((*self._graph[:-1], access.closed))

    def _legs_of(self, flows: Ints) -> tuple[Ints, Ints]:
        """All legs of these flows, and for each its flow's position in `flows`."""
        positions = self.everyone if len(flows) == len(self.everyone) else np.arange(len(flows))
        if not self._has_further_legs:
            return flows, positions
        further = self._flow_of[len(self.everyone) :]
        firsts, ends = np.searchsorted(further, flows), np.searchsorted(further, flows, "right")
        owners = np.repeat(positions, ends - firsts)
        legs = (
            len(self.everyone) + np.arange(len(owners)) + (ends - (ends - firsts).cumsum())[owners]
        )
        return np.r_[flows, legs], np.r_[positions, owners]

    def _by_group(self, legs: Ints, costs: Floats) -> Iterator[tuple[Ints, Floats]]:
        """Positions in `legs` that see the same costs, with those costs."""
        if not len(legs):
            return
        batches = [np.arange(len(legs))]
        if len(self._groups) > 1:
            order = np.argsort(groups := self._group_of[legs], kind="stable")
            batches = np.split(order, positions_of(np.diff(groups[order]) > 0) + 1)
        for members in batches:
            kind, avoided = self._groups[self._group_of[legs[members[0]]]]
            arc_costs = costs[kind]
            if avoided:
                arc_costs = arc_costs.copy()
                arc_costs[avoided] = inf
            yield members, arc_costs


@lean_kernel
def _pick(distances: Floats, sources: Indices, sinks: Indices, flows: Ints, least: Floats) -> None:
    for flow in flows:
        least[flow] = distances[sources[flow], sinks[flow]]


def _least(owners: Ints, *keys: Ints | Floats | Bools) -> Ints:
    """For each owner, from 0 up, the position of its entry with the least keys."""
    order = np.lexsort((*reversed(keys), owners))
    return order[positions_of(np.diff(owners[order], prepend=-1) > 0)]
