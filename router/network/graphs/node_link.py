"""JSON with a list of nodes and a list of links: NetworkX's, D3's and NetJSON's."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from router.network.files import read_bytes
from router.network.graphs.listing import Edge, Listing, text_of


def read(path: Path) -> Listing:
    data = json.loads(read_bytes(path), object_pairs_hook=_refusing_repeats)
    if not isinstance(data, dict):
        raise ValueError("expected an object with 'nodes' and 'links'")
    links = data.get("edges") or data["links"]
    if (data.get("links") or links) != links:
        raise ValueError("it has both 'links' and 'edges'; keep one")
    listing, ids = Listing(), []
    for position, node in enumerate(data["nodes"]):
        fields = node if isinstance(node, dict) else {"id": node}
        ids.append(_id(fields.get("id", position)))
        hostname = (fields.get("properties") or {}).get("hostname")
        other_names = *(fields.get("local_addresses") or ()), hostname
        listing.add_node(ids[-1], fields.get("label", fields.get("name")), other_names)

    is_netjson = data.get("type") == "NetworkGraph"
    is_one_way = msgspec.convert(data.get("directed") or False, bool, strict=False)
    ends = [_id(link[end]) for link in links for end in ("source", "target")]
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


def _are_positions(ends: list[str], ids: list[str], data: dict[str, Any]) -> bool:
    """NetworkX 1 and D3 3 count along the list of nodes. The former wrote `graph` as a list."""
    could_be = {*ends} <= {*map(str, range(len(ids)))}
    return could_be and (isinstance(data.get("graph"), list) or not {*ends} <= {*ids})


def _refusing_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return mapping
