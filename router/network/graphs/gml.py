"""GML, with yEd's arrowheads."""

import re
from pathlib import Path
from typing import Any

from router.network.files import read_bytes
from router.network.graphs.listing import Edge, Listing, text_of


def read(path: Path) -> Listing:
    import networkx as nx  # It is slow to import, and only this format needs it.

    text = read_bytes(path).decode("utf-8-sig")
    # Files with parallel links seldom declare them, and NetworkX refuses those that do not.
    text = re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    try:
        graph = nx.parse_gml(text, label=None)
    except nx.NetworkXError as error:
        raise ValueError(error) from None
    is_drawn = graph.is_directed() and re.match(r'\s*Creator\s+"yFiles"', text)
    listing = Listing()
    for id_, data in graph.nodes(data=True):
        listing.add_node(str(id_), data.get("label", data.get("name")))
    for src, dst, data in graph.edges(data=True):
        edge = Edge(str(src), str(dst), text_of(data.get("id")), graph.is_directed())
        listing.edges.append(_as_drawn(edge, data.get("graphics", {})) if is_drawn else edge)
    return listing


def _as_drawn(edge: Edge, graphics: dict[str, Any]) -> Edge:
    at_src, at_dst = (
        graphics.get(key, "none") != "none" or graphics.get("arrow") in (place, "both")
        for key, place in (("sourceArrow", "first"), ("targetArrow", "last"))
    )
    return edge.as_drawn(has_head_at_src=at_src, has_head_at_dst=at_dst)
