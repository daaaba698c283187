"""GraphML, with nested graphs, mixed directions, and yEd's labels and arrowheads."""

from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

from router.network.files import read_bytes
from router.network.graphs.listing import Edge, Listing

GRAPHML = "{http://graphml.graphdrawing.org/xmlns}"
YED = "{http://www.yworks.com/xml/graphml}"


def read(path: Path) -> Listing:
    content = read_bytes(path).lstrip()
    if b"<!ENTITY" in content:
        raise ValueError("XML entities are not allowed")
    root = fromstring(content)
    for element in root.iter():
        element.tag = element.tag.removeprefix(GRAPHML)  # Files typed by hand leave it out.
        if element.tag in ("hyperedge", "locator"):
            raise ValueError(f"a <{element.tag}> cannot be read; write out each node and edge")
    if len(outermost := root.findall("graph")) != 1:
        raise ValueError(f"expected one GraphML graph, and found {len(outermost)}")
    keys = {key.get("id"): key.get("attr.name", "") for key in root.findall("key")}
    listing = Listing()
    for graph in outermost[0].iter("graph"):
        default = graph.get("edgedefault", outermost[0].get("edgedefault"))
        for node in graph.findall("node"):
            listing.add_node(node.attrib["id"], _label(node, _data(node, keys)))
        for edge in graph.findall("edge"):
            listing.edges.append(_edge(edge, _data(edge, keys), default == "directed"))
    return listing


def _data(element: Element, keys: dict[str | None, str]) -> dict[str, str | None]:
    return {keys.get(data.get("key"), ""): data.text for data in element.findall("data")}


def _label(node: Element, data: dict[str, str | None]) -> str | None:
    drawn = (label.text for label in node.iterfind(f"data//{YED}NodeLabel"))
    labels = *drawn, data.get("label"), data.get("name")
    return next((label for label in labels if label and label.strip()), None)


def _edge(element: Element, data: dict[str, str | None], is_directed: bool) -> Edge:
    is_directed = element.get("directed", str(is_directed)).lower() in ("true", "1")
    ends = element.attrib["source"], element.attrib["target"]
    edge = Edge(*ends, data.get("id") or element.get("id") or None, is_directed)
    if is_directed and (arrows := element.find(f"data/*/{YED}Arrows")) is not None:
        at_src, at_dst = (arrows.get(end, "none") != "none" for end in ("source", "target"))
        return edge.as_drawn(has_head_at_src=at_src, has_head_at_dst=at_dst)
    return edge
