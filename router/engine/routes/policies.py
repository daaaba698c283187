"""What flows with a learner may use, as arrays. Those that differ only in source share a policy."""

from hashlib import sha256

import numpy as np

from router.arrays import Bools, Ints
from router.engine.links.prices import Access
from router.engine.links.states import Rank
from router.engine.routes.finder import RouteFinder
from router.flow.layers import Layers, Queries
from router.flow.search import END, last_arcs, rows_of
from router.network.arcs import Path

DRAINED_EXIT = Rank.DRAINED_EXIT.value


class Policies:
    """It knows a flow once `enrol` has been called for it, so that the others cost nothing."""

    def __init__(self, finder: RouteFinder, seed: int) -> None:
        self._arcs, self._class_of, self._seed = finder.arcs, finder.class_of, seed
        self._searches = finder.searches
        flows = len(finder.everyone)
        self._policy_of = np.full(flows, END)
        self.hop_limits, self.seeds = np.zeros((2, flows), np.int64)
        self.steps = np.zeros(flows)
        """Each flow's `step`, or 0."""
        self._policies: dict[tuple[int, Path, Path], int] = {}
        self._bans: dict[frozenset[str], int] = {}

    def enrol(self, flows: Ints) -> None:
        if not len(flows := flows[self._policy_of[flows] == END]):
            return
        network, node = self._arcs.network, self._arcs.node_index
        for flow in flows.tolist():
            settings = network.flows[flow]
            policy = (
                self._bans.setdefault(settings.avoid_links, len(self._bans)),
                tuple(node[name] for name in settings.exits),
                tuple(sorted(node[name] for name in settings.avoid)),
            )
            self._policy_of[flow] = self._policies.setdefault(policy, len(self._policies))
            self.steps[flow] = settings.step or 0
            self.hop_limits[flow] = min(network.hop_limit(settings), len(node) - 1)
            # By name, so that a flow draws the same on any shard.
            digest = sha256(f"{self._seed}/{settings.name}".encode()).digest()
            self.seeds[flow] = int.from_bytes(digest[:7])
        bans, exits, avoided = zip(*self._policies, strict=True)
        self._ban_of, self._exits, self._avoided = np.array(bans), rows_of(exits), rows_of(avoided)
        self._is_banned = np.zeros((len(self._bans), len(self._arcs)), np.bool_)
        for row, link_ids in zip(self._is_banned, self._bans, strict=True):
            row[self._arcs.with_ids(link_ids)] = True

    def layers(self, access: Access) -> Layers:
        ranks = np.where(self._is_banned, Rank.NEVER.value, access.ranks)
        graph, exit_ranks = self._searches.closing(access.closed), access.drained * DRAINED_EXIT
        return Layers(graph, ranks, exit_ranks, self._ban_of, self._exits, self._avoided)

    def queries(self, flows: Ints, ranks: Ints, hops: Ints) -> Queries:
        sources = self._arcs.sources[flows]
        return Queries(self._policy_of[flows], sources, ranks, hops, self._class_of[flows])

    def allow(self, flows: Ints, walks: Ints, may_loop: Bools) -> Bools:
        """Whether each walk leads from its flow's source to an exit, by what the flow may use."""
        policies, is_arc = self._policy_of[flows], walks != END
        tails, heads = self._arcs.tails[walks], self._arcs.heads[walks]
        sources, exits = self._arcs.sources[flows, None], self._exits[policies]
        stops = np.c_[sources, exits, self._avoided[policies]]
        is_wrong = tails != np.c_[sources, heads[:, :-1]]
        is_wrong |= self._is_banned[self._ban_of[policies, None], walks]
        is_wrong[:, 1:] |= ~is_arc[:, :-1]
        for stop in stops.T:
            is_wrong[:, 1:] |= tails[:, 1:] == stop[:, None]
        left = np.sort(np.where(is_arc, tails, END), axis=1)
        has_loop = ((left[:, 1:] == left[:, :-1]) & (left[:, 1:] != END)).any(axis=1)
        arrives = (self._arcs.heads[last_arcs(walks), None] == exits).any(axis=1)
        return np.asarray(arrives & ~(is_wrong & is_arc).any(axis=1) & (may_loop | ~has_loop))
