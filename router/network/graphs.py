"""Graph files: GraphML, GML, node-link JSON, NetJSON, containerlab YAML and CSV edge lists."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import networkx as nx

from router.errors import InputError, unknown
from router.network.document import MAX_NAME_CHARACTERS, UNPRINTABLE, Value, read_document
from router.network.files import file_errors, read_bytes
from router.network.model import Link, Network, Node, nodes_of
from router.network.table import LINK_COLUMNS, Table
from router.protocol.names import LinkKey

LAB_HOST_ENDPOINTS = ("host", "macvlan", "mgmt-net")


@dataclass
class Graph:
    """What a file lists, by the file's own node ids."""

    labels: dict[str, str | None]
    links: list[LinkKey]
    directed: bool | None = None
    """None where the format cannot say, and so may list a link from both of its ends."""
    other_names: list[tuple[str, str]] = field(default_factory=list)


def read_graph(path: Path, directed: bool | None = None) -> Network:
    """The nodes and links of a graph file. `directed` overrules what the file says."""
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise InputError.at(path, None, unknown("kind of graph file", suffix, READERS))
    with file_errors(path):
        try:
            graph = READERS[suffix](path)
        except json.JSONDecodeError as error:
            raise InputError.at(path, error.lineno, f"not valid JSON: {error.msg}") from None
        except (InputError, UnicodeDecodeError):
            raise
        except KeyError as error:
            raise InputError.at(path, None, f"not a valid graph: {error} is missing") from None
        except (nx.NetworkXError, ParseError, ValueError, TypeError, AttributeError) as error:
            raise InputError.at(path, None, f"not a valid graph: {str(error)[:200]}") from None
    for id_ in [*graph.labels, *(link.id or "" for link in graph.links)]:
        Value(path, 0, id_ or "-").name(f"the id {id_[:80]!r}")
    names = _node_names(graph.labels)
    listed = [LinkKey(names[a], names[b], id_) for a, b, id_ in graph.links if a != b]
    if not listed:
        raise InputError.at(path, None, "the graph has no links")
    directed = bool(graph.directed) if directed is None else directed
    links = listed if directed or graph.directed is False else _without_mirrors(listed)
    aliases = _aliases(graph, names)
    return Network(
        nodes={name: Node(name, aliases=tuple(aliases[name])) for name in names.values()},
        links=tuple(Link(*key) for key in _told_apart(links, directed)),
        directed=directed,
        mirrored_links=len(listed) - len(links),
    )


def _node_names(labels: dict[str, str | None]) -> dict[str, str]:
    """A node's label where no other node has that label or goes by it, and otherwise its id."""
    names = {id_: _one_line(label or "") or id_ for id_, label in labels.items()}
    while True:
        uses = Counter(names.values())
        clashing = [id_ for id_, name in names.items() if uses[name] > 1 and name != id_]
        if not clashing:
            return names
        names.update(zip(clashing, clashing, strict=True))


def _one_line(label: str) -> str:
    return UNPRINTABLE.sub(" ", label).strip()[:MAX_NAME_CHARACTERS]


def _aliases(graph: Graph, names: dict[str, str]) -> dict[str, list[str]]:
    """For each node, its id and other names, where no other node has a claim to them."""
    owners, aliases = defaultdict(set), defaultdict(list)
    for id_, alias in [*zip(names, names, strict=True), *graph.other_names]:
        owners[alias].add(names[id_])
    taken = set(names.values())
    for alias, nodes in owners.items():
        if len(nodes) == 1 and alias not in taken:
            aliases[nodes.pop()].append(alias)
    return aliases


def _without_mirrors(links: list[LinkKey]) -> list[LinkKey]:
    unpaired: Counter[LinkKey] = Counter()
    kept = []
    for link in links:
        if unpaired[link.reversed()]:
            unpaired[link.reversed()] -= 1
        else:
            unpaired[link] += 1
            kept.append(link)
    return kept


def _told_apart(links: list[LinkKey], directed: bool) -> tuple[LinkKey, ...]:
    """Number parallel links from 1, in the file's order, unless their own ids differ."""
    bundles = defaultdict(list)
    for index, link in enumerate(links):
        bundles[link[:2] if directed else frozenset(link[:2])].append(index)
    for bundle in bundles.values():
        if 1 < len(bundle) > len({links[index].id for index in bundle} - {None}):
            for number, index in enumerate(bundle, 1):
                links[index] = links[index]._replace(id=str(number))
    return tuple(links)


def _text(value: object) -> str | None:
    return None if value is None or value == "" else str(value)


def _from_networkx(graph: Any) -> Graph:
    labels = {str(n): _text(d.get("label", d.get("name"))) for n, d in graph.nodes(data=True)}
    if len(labels) < len(graph):
        raise ValueError("two nodes have ids that read the same")
    links = [LinkKey(str(a), str(b), _text(id_)) for a, b, id_ in graph.edges(data="id")]
    return Graph(labels, links, graph.is_directed())


class _KeepingEveryEdge(nx.GraphMLReader):  # type: ignore[misc]
    """NetworkX merges parallel edges whose id or key repeats."""

    def __init__(self) -> None:
        super().__init__(force_multigraph=True)
        self._keys = count()

    def add_edge(self, graph: Any, element: Element, keys: Any) -> None:
        own_id, key = element.get("id"), next(self._keys)
        element.set("id", str(key))
        super().add_edge(graph, element, keys)
        graph.edges[element.get("source"), element.get("target"), key].setdefault("id", own_id)


def _read_graphml(path: Path) -> Graph:
    content = read_bytes(path).lstrip()
    if b"<!ENTITY" in content:
        raise ValueError("XML entities are not allowed")
    namespace = f'<graphml xmlns="{nx.GraphMLReader.NS_GRAPHML}">'.encode()
    graphs = list(_KeepingEveryEdge()(path=io.BytesIO(content.replace(b"<graphml>", namespace))))
    if len(graphs) != 1:
        raise ValueError(f"expected one GraphML graph, and found {len(graphs)}")
    return _from_networkx(graphs[0])


def _read_gml(path: Path) -> Graph:
    text = read_bytes(path).decode("utf-8-sig")
    # Files with parallel links seldom declare them, and NetworkX refuses those that do not.
    text = re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    return _from_networkx(nx.parse_gml(text, label=None))


def _read_json(path: Path) -> Graph:
    data = json.loads(read_bytes(path), object_pairs_hook=_refusing_repeats)
    edges = data["edges" if "edges" in data else "links"]
    edges = [{**edge, "key": None, "id": edge.get("id", _named_key(edge))} for edge in edges]
    if len({str(node["id"]) for node in data["nodes"]}) < len(data["nodes"]):
        raise ValueError("two nodes have the same id")
    is_netjson = data.get("type") == "NetworkGraph"
    listing = {"nodes": data["nodes"], "edges": edges, "multigraph": True}
    listing["directed"] = is_netjson or data.get("directed", False)
    graph = _from_networkx(nx.node_link_graph(listing, edges="edges"))
    if is_netjson:
        graph.directed = None
        for node in data["nodes"]:
            names = [*node.get("local_addresses", []), node.get("properties", {}).get("hostname")]
            graph.other_names += [(str(node["id"]), str(name)) for name in names if name]
    return graph


def _named_key(edge: dict[str, Any]) -> str | None:
    return edge["key"] if isinstance(edge.get("key"), str) else None


def _refusing_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return mapping


def _read_containerlab(path: Path) -> Graph:
    topology = read_document(path).mapping("a containerlab file")["topology"].mapping("topology")
    nodes = topology["nodes"].mapping("nodes")
    graph = Graph(dict.fromkeys(nodes), [], directed=False)
    for name, node in nodes.items():
        for key, address in node.mapping("a node").items():
            if key in ("mgmt-ipv4", "mgmt-ipv6"):
                graph.other_names.append((name, address.text(key)))
    for link in topology["links"].items("links"):
        # A link with a single `endpoint` leaves the lab.
        if endpoints := link.mapping("a link").get("endpoints"):
            ends = [_lab_endpoint(end) for end in endpoints.items("endpoints")]
            if len(ends) != 2:
                raise link.error("a link needs two endpoints")
            (a, interface), (b, _) = ends
            for node_name in (a, b):
                if node_name not in nodes and node_name not in LAB_HOST_ENDPOINTS:
                    raise link.error(unknown("node", node_name, nodes))
            if a in nodes and b in nodes:
                graph.links.append(LinkKey(a, b, interface or None))
    parallel = Counter(frozenset(link[:2]) for link in graph.links)
    graph.links = [k if parallel[frozenset(k[:2])] > 1 else LinkKey(*k[:2]) for k in graph.links]
    return graph


def _lab_endpoint(end: Value) -> tuple[str, str]:
    if isinstance(end.content, dict):
        return end.content["node"].name("node"), end.content["interface"].name("interface")
    node, _, interface = end.name("an endpoint").partition(":")
    return node, interface


def _read_edge_list(path: Path) -> Graph:
    read_bytes(path)  # Unlike a trace, a graph has a limit on its size.
    table = Table(path, {**LINK_COLUMNS, "link": ("link", "linkid", "id")}, ["src", "dst"])
    links = []
    for line, cells in table:
        if not cells["src"] or not cells["dst"]:
            raise table.error(line, "a link needs both src and dst")
        links.append(LinkKey(cells["src"], cells["dst"], cells.get("link") or None))
    return Graph(dict.fromkeys(nodes_of(links)), links)


READERS: dict[str, Callable[[Path], Graph]] = {
    ".graphml": _read_graphml,
    ".xml": _read_graphml,
    ".gml": _read_gml,
    ".json": _read_json,
    ".yml": _read_containerlab,
    ".yaml": _read_containerlab,
    ".csv": _read_edge_list,
    ".tsv": _read_edge_list,
    ".txt": _read_edge_list,
}
