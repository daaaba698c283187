"""containerlab's topology file."""

from collections import Counter
from pathlib import Path

from router.errors import unknown
from router.network.document import Value, read_document
from router.network.graphs.listing import Edge, Listing

HOST_ENDPOINTS = ("host", "macvlan", "mgmt-net")


def read(path: Path) -> Listing:
    topology = read_document(path).mapping("a containerlab file")["topology"].mapping("topology")
    listing, nodes, edges = Listing(), topology["nodes"].mapping("nodes"), []
    for name, node in nodes.items():
        fields = node.mapping("a node")
        addresses = (fields[key].text(key) for key in ("mgmt-ipv4", "mgmt-ipv6") if key in fields)
        listing.add_node(name, other_names=addresses)
    for link in topology["links"].items("links"):
        fields = link.mapping("a link")
        if "endpoint" in fields:  # It leaves the lab.
            continue
        if "endpoints" not in fields or len(ends := fields["endpoints"].items("endpoints")) != 2:
            raise link.error("a link needs two endpoints")
        (src, interface), (dst, _) = map(_endpoint, ends)
        for name in (src, dst):
            if name not in nodes and name not in HOST_ENDPOINTS:
                raise link.error(unknown("node", name, nodes))
        if src in nodes and dst in nodes:
            edges.append(Edge(src, dst, interface or None, is_one_way=False))
    parallel = Counter(frozenset(edge[:2]) for edge in edges)
    listing.edges = [e if parallel[frozenset(e[:2])] > 1 else e._replace(id=None) for e in edges]
    return listing


def _endpoint(end: Value) -> tuple[str, str]:
    if isinstance(end.content, dict):
        return end.content["node"].name("node"), end.content["interface"].name("interface")
    node, _, interface = end.name("an endpoint").partition(":")
    return node, interface
