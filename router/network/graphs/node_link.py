"""JSON with a list of nodes and a list of links: NetworkX's, D3's, NetJSON's and Meshviewer's."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from router.network.files import read_bytes
from router.network.graphs.listing import Edge, Listing, text_of

OTHER_ID_KEYS = ("node_id", "nodeid", "nodeId", "nodeID", "ID", "Id", "key")


def read(path: Path) -> Listing:
    data = json.loads(read_bytes(path), object_pairs_hook=_refusing_repeats)
    if not isinstance(data, dict):
        raise ValueError("expected an object with 'nodes' and 'links'")
    data = data.get("batadv", data)  # Freifunk's graph.json.
    links = data.get("edges") or data["links"]
    if (data.get("links") or links) != links:
        raise ValueError("it has both 'links' and 'edges'; keep one")
    ends = [_id(link[end]) for link in links for end in ("source", "target")]
    nodes = [node if isinstance(node, dict) else {"id": node} for node in data["nodes"]]
    listing, ids, id_key = Listing(), [], _id_key(nodes, ends)
    for position, fields in enumerate(nodes):
        ids.append(_id(fields.get("id", fields.get(id_key, position))))
        label = fields.get("label", fields.get("name"))
        hostname = (fields.get("properties") or {}).get("hostname")
        addresses = fields.get("local_addresses") or ()
        if id_key == "node_id":
            label, addresses = label or fields.get("hostname"), fields.get("addresses") or ()
        listing.add_node(ids[-1], label, (*addresses, hostname))

    is_netjson = data.get("type") == "NetworkGraph"
    is_one_way = msgspec.convert(data.get("directed") or False, bool, strict=False)
    if not is_netjson and _are_positions(ends, ids, data):
        ends = [ids[int(end)] for end in ends]
    for link, src, dst in zip(links, ends[::2], ends[1::2], strict=True):
        named_key = link["key"] if isinstance(link.get("key"), str) else None
        link_id = text_of(link.get("id", named_key))
        listing.edges.append(Edge(src, dst, link_id, None if is_netjson else is_one_way))
    return listing


def _id(value: object) -> str:
    """D3 replaces a link's end by the node itself, and NetworkX writes a tuple as a list."""
    value = value["id"] if isinstance(value, dict) else value
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return str(tuple(value) if isinstance(value, list) else value)


def _id_key(nodes: list[dict[str, Any]], ends: list[str]) -> str:
    """The key that links go by, for nodes that have no `id`.

    Numbers that could be positions are taken for those, unless each is one node's `node_id`.
    """
    nameless = [node for node in nodes if "id" not in node]
    known = {_id(node["id"]) for node in nodes if "id" in node}
    could_be_positions = {*ends} <= {*map(str, range(len(nodes)))}
    for key in OTHER_ID_KEYS:
        ids = [_id(node[key]) for node in nameless if key in node]
        is_sure = key == "node_id" and len({*ids}) == len(ids) and {*ends} <= {*ids, *known}
        if {*ids} & {*ends} and (is_sure or not could_be_positions):
            return key
    is_named = any(node.keys() & {"id", "label", "name"} for node in nodes)
    if nodes and not (could_be_positions or is_named):
        keys = ", ".join(map(repr, list(nodes[0])[:10]))
        raise ValueError(f"its nodes have no 'id' for links to name; the first has {keys}")
    return "id"


def _are_positions(ends: list[str], ids: list[str], data: dict[str, Any]) -> bool:
    """NetworkX 1 and D3 3 count along the list of nodes. The former wrote `graph` as a list."""
    could_be = {*ends} <= {*map(str, range(len(ids)))}
    return could_be and (isinstance(data.get("graph"), list) or not {*ends} <= {*ids})


def _refusing_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return mapping
