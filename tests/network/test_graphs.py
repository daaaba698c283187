import json

import pytest

from router import load_network
from router.errors import InputError
from router.network import Link
from router.network.graphs import read_graph
from router.network.template import network_file

# A repeated label, a label that is another node's id, an island, parallel links and a self-loop.
LABELS = ["A/B #1", "twin", "twin", "1", "island"]
EDGES = [(0, 1), (0, 1), (1, 2), (2, 2), (2, 3)]
NODES = [{"id": k, "label": label} for k, label in enumerate(LABELS)]
LINKS = [{"source": a, "target": b, "key": 0} for a, b in EDGES]
FILES = {
    "g.gml": "graph [\n"
    + "".join(f'node [ id {k} label "{label}" ]\n' for k, label in enumerate(LABELS))
    + "".join(f"edge [ source {a} target {b} ]\n" for a, b in EDGES)
    + "]",
    "g.graphml": '<graphml><key id="l" for="node" attr.name="label" attr.type="string"/>'
    '<key id="k" for="edge" attr.name="key" attr.type="int"/><graph edgedefault="undirected">'
    + "".join(
        f'<node id="{k}"><data key="l">{label}</data></node>' for k, label in enumerate(LABELS)
    )
    + "".join(f'<edge source="{a}" target="{b}"><data key="k">0</data></edge>' for a, b in EDGES)
    + "</graph></graphml>",
    "links.json": json.dumps({"multigraph": False, "nodes": NODES, "links": LINKS}),
    "edges.JSON": json.dumps({"nodes": NODES, "edges": LINKS}),
    "netjson.json": json.dumps({"type": "NetworkGraph", "nodes": NODES, "links": LINKS}),
}


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text)
        return read_graph(tmp_path / name)

    return read


@pytest.mark.parametrize("name", FILES)
def test_no_node_is_merged_and_no_link_is_lost(read, tmp_path, name):
    graph = read(name, FILES[name])
    assert tuple(graph.nodes) == ("A/B #1", "1", "2", "3", "island")
    parallel = Link("A/B #1", "1", "1"), Link("A/B #1", "1", "2")
    assert graph.links == (*parallel, Link("1", "2"), Link("2", "3"))

    (tmp_path / "by-name.yaml").write_text(f"graph: {name}\nflows: [{{name: f, src: 0, dst: 3}}]")
    assert load_network(tmp_path / "by-name.yaml").flows[0].src == "A/B #1"
    (tmp_path / "written.yaml").write_text(network_file(graph, name))
    assert load_network(tmp_path / "written.yaml").links == graph.links


def test_a_link_listed_from_both_ends_is_one_link(read):
    graph = read("g.csv", "My mesh\n\nTarget;Source;cost\nb;a;1\na;b;2\nc;b;3\n")
    assert (graph.links, graph.mirrored_links) == ((Link("a", "b"), Link("b", "c")), 1)


def test_netjson_addresses_become_aliases_unless_two_nodes_claim_them(read):
    nodes = [{"id": k, "label": k * 2, "local_addresses": [f"{k}.lan", "shared"]} for k in "ab"]
    text = {"type": "NetworkGraph", "nodes": nodes, "links": [{"source": "a", "target": "b"}]}
    nodes = read("g.json", json.dumps(text)).nodes
    assert [node.aliases for node in nodes.values()] == [("a", "a.lan"), ("b", "b.lan")]


def test_containerlab(read):
    graph = read(
        "lab.clab.yml",
        """
name: lab
topology:
  nodes: {r1: {mgmt-ipv4: 192.0.2.1}, r2: , r3: {kind: linux}}
  links:
    - endpoints: ["r1:eth1", "r2:eth1"]
    - endpoints: [{node: r1, interface: eth2}, {node: r2, interface: eth2}]
    - endpoints: ["r2:eth3", "r3:eth1"]
    - endpoints: ["r3:eth2", "host:veth0"]
    - {type: dummy, endpoint: {node: r3, interface: eth9}}
""",
    )
    assert graph.links == (Link("r1", "r2", "eth1"), Link("r1", "r2", "eth2"), Link("r2", "r3"))
    assert graph.node("192.0.2.1") == "r1"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.gml", "graph [ node [ id 0 ] edge [ source 0 target 9 ] ]", "undefined target"),
        ("g.gml", "graph [" + " a [" * 5000, "nested"),
        ("g.graphml", "<graphml><graph>", "line 1"),
        ("g.graphml", '<!DOCTYPE a [<!ENTITY b "c">]><graphml/>', "entities"),
        ("g.json", "[" * 100_000, "nested"),
        ("g.json", '{"nodes": []}', "'links' is missing"),
        ("g.json", '{"nodes": [],\n"links": [}', "line 2: not valid JSON"),
        ("g.csv", "a,b\nb,c\n", "the columns needed are src,dst"),
        ("g.csv", "src,dst\na,\x1b[2Jb\n", "no control ones"),
        ("g.dot", "", "unknown kind of graph file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_graph_is_refused(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, text)
