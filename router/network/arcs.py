"""The network as arrays. An arc is one direction of a link, and the unit of measurement."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from router.arrays import Ints
from router.errors import InputError
from router.flow.search import flattened
from router.network.model import Network
from router.network.spelling import folded
from router.protocol.names import LinkKey, NamedPath

NO_ARC = -1
Path = tuple[int, ...]
"""The arcs of a path, in order."""


class AmbiguousLinkError(InputError):
    pass


class Arcs:
    """Numbers a network's arcs, nodes and flows. It never changes."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.keys = [key for key, _ in network.directions()]
        self.index = {key: arc for arc, key in enumerate(self.keys)}
        self.node_index = {name: node for node, name in enumerate(network.nodes)}
        self.flow_names = [flow.name for flow in network.flows]
        self.flow_index = {name: flow for flow, name in enumerate(self.flow_names)}
        flows, node_index = network.flows, self.node_index
        self.sources = np.array([node_index[flow.src] for flow in flows], np.int64)
        """For each flow, as are `first_exits` and `is_restricted`."""
        self.first_exits = np.array([node_index[flow.exits[0]] for flow in flows], np.int64)
        self.is_restricted = np.array(
            [bool(f.max_hops or f.impassable or f.avoid_links) for f in flows], np.bool_
        )
        """Not every path between those two nodes will do."""
        self.tails = np.array([self.node_index[key.src] for key in self.keys])
        self.heads = np.array([self.node_index[key.dst] for key in self.keys])
        self.twins = np.full(len(self), NO_ARC) if network.directed else np.arange(len(self)) ^ 1
        """The other direction of an undirected link."""
        directions = 1 if network.directed else 2
        links = network.marked_links
        self.extra_ms = np.repeat([float(link.extra_ms) for link in links], directions)
        self.is_last_resort = np.repeat([link.last_resort for link in links], directions)
        self.is_metered = np.repeat([link.is_metered for link in links], directions)
        self.is_transit = np.array([node.transit for node in network.nodes.values()])
        pairs = self.tails * len(self.node_index) + self.heads
        self._by_pair = pairs.argsort(kind="stable")
        self._sorted_pairs = pairs[self._by_pair]
        self._with_id: dict[str | None, list[int]] = defaultdict(list)
        for arc, key in enumerate(self.keys):
            if key.id:
                self._with_id[key.id].append(arc)
        self._node_addresses = {str(node.address) for node in network.nodes.values()}
        self._own_addresses = {
            directions * number + back: {str(end) for end in link.addresses}
            for number, link in enumerate(network.links)
            if link.addresses
            for back in range(directions)
        }

    def __len__(self) -> int:
        return len(self.keys)

    def matching(self, src: str, dst: str, link_id: str | None) -> list[int]:
        """The arcs between two nodes, named in any way. With no id, all the parallel ones."""
        ends = self.network.node(src) or "", self.network.node(dst) or ""
        parallel = self._between(*ends)
        exact = [arc for arc in parallel if link_id in (None, self.keys[arc].id)]
        if exact or not link_id:
            return exact
        return [arc for arc in parallel if folded(self.keys[arc].id or "") == folded(link_id)]

    def with_ids(self, link_ids: Iterable[str]) -> list[int]:
        return [arc for link_id in link_ids for arc in self._with_id.get(link_id, ())]

    def find(self, src: str, dst: str, link_id: str | None) -> int:
        """The one arc that is meant.

        With no id, it is the only link, or the one whose own address was given, or else the one
        without an id.
        """
        if (arc := self.index.get(LinkKey(src, dst, link_id))) is not None:
            return arc
        matching = self.matching(src, dst, link_id)
        if link_id is None and self._own_addresses:
            given = {src.lower(), dst.lower()} - self._node_addresses
            addressed = [arc for arc in matching if given & self._own_addresses.get(arc, set())]
            matching = addressed or matching
        exact = [arc for arc in matching if self.keys[arc].id == link_id]
        if len(exact or matching) == 1:
            return (exact or matching)[0]
        named = repr(str(LinkKey(src[:80], dst[:80], link_id and link_id[:80])))
        if matching:
            ids = ", ".join(str(self.keys[arc].id) for arc in matching)
            raise AmbiguousLinkError(f"{named} could be any of the parallel links {ids}")
        raise InputError(f"the network has no link {named}")

    def named(self, path: Iterable[int]) -> NamedPath:
        return NamedPath(*names_along(self.keys, path))

    def names_in(self, rows: Ints) -> tuple[list[str], list[str | None], list[int]]:
        """As `names_along` for each row of a table, and several times quicker.

        Row k has the nodes `[ends[k] : ends[k + 1]]`. Each comes with the id of the link to it.
        """
        nodes, arcs, ends = flattened(rows, self.tails, self.heads)
        return (
            self._names[0].take(nodes).tolist(),
            self._names[1].take(arcs).tolist(),
            ends.tolist(),
        )

    def _between(self, src: str, dst: str) -> list[int]:
        if src not in self.node_index or dst not in self.node_index:
            return []
        pair = self.node_index[src] * len(self.node_index) + self.node_index[dst]
        first, end = self._sorted_pairs.searchsorted((pair, pair + 1))
        return list(self._by_pair[first:end].tolist())

    @cached_property
    def _names(self) -> tuple[np.ndarray, np.ndarray]:
        ids = [key.id for key in self.keys]
        return np.array(list(self.node_index), object), np.array(ids, object)

    def path_for(self, flow: int, way: NamedPath) -> Path:
        """The inverse of `named`. Empty if a link is missing, or the flow may not go that way."""
        hops = way.hops()
        is_missing = not self.index.keys() >= set(hops)
        if is_missing or self.network.objection(self.network.flows[flow], way):
            return ()
        return tuple(self.index[hop] for hop in hops)


def names_along(keys: Sequence[LinkKey], path: Iterable[int]) -> tuple[list[str], list[str | None]]:
    """A path's nodes and its link ids. Negative arcs are padding."""
    nodes: list[str] = []
    ids = []
    for arc in path:
        if arc < 0:
            break
        src, dst, link_id = keys[arc]
        nodes += (dst,) if nodes else (src, dst)
        ids.append(link_id)
    return nodes, ids
