import json
from pathlib import Path

import networkx as nx
import pytest

from router import build_network, load_network
from router.errors import InputError
from router.network import Link
from router.network.graphs import read_graph
from router.network.template import network_file

SAMPLES = Path(__file__).parent / "files"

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


def graphml(body, default="undirected"):
    yed = 'xmlns:y="http://www.yworks.com/xml/graphml"'
    return f'<graphml {yed}><graph edgedefault="{default}">{body}</graph></graphml>'


def ways(graph):
    return sorted(key.src + key.dst for key, _ in graph.directions())


@pytest.mark.parametrize(
    ("name", "nodes", "links", "flows"),
    [
        ("plain-lines.graphml", ["north", "middle", "south"], 2, 6),
        ("nested.graphml", ["a", "site", "b", "c"], 3, 6),
        ("by-position.json", ["a", "b", "c"], 2, 6),
        ("letter-case.csv", ["ams", "lon", "nyc"], 3, 6),
        ("regions.csv", ["one:north", "two:west", "one:south"], 3, 6),
    ],
)
def test_files_as_other_programs_and_people_write_them(tmp_path, name, nodes, links, flows):
    graph = read_graph(SAMPLES / name)
    (tmp_path / "net.yaml").write_text(network_file(graph, name))
    assert (list(graph.nodes), len(graph.links)) == (nodes, links)
    assert len(load_network(tmp_path / "net.yaml").flows) == flows


@pytest.mark.parametrize("directed", [False, True])
def test_what_networkx_writes_is_read_link_for_link(tmp_path, directed):
    graph = (nx.MultiDiGraph if directed else nx.MultiGraph)(
        nx.gnm_random_graph(30, 90, seed=1, directed=directed)
    )
    graph.add_edges_from(list(graph.edges())[::7])
    nx.write_graphml(graph, tmp_path / "g.graphml")
    nx.write_gml(graph, tmp_path / "g.gml")
    (tmp_path / "g.json").write_text(json.dumps(nx.node_link_data(graph, edges="links")))
    for path in tmp_path.iterdir():
        assert ways(read_graph(path)) == sorted(f"{a}{b}" for a, b in graph.to_directed().edges())


@pytest.mark.parametrize(
    ("heads", "expected"),
    [("", ["ab", "ba"]), ("t", ["ab"]), ("s", ["ba"]), ("st", ["ab", "ba"])],
)
def test_a_drawing_means_what_its_arrowheads_show(read, heads, expected):
    """Beside an ordinary arrow from b to c."""
    edges = [("a", "b", heads), ("b", "c", "t")]
    xml, gml = "".join(f'<node id="{n}"/>' for n in "abc"), ""
    for src, dst, drawn in edges:
        source, target = ("standard" if end in drawn else "none" for end in "st")
        style = f'<y:ArcEdge><y:Arrows source="{source}" target="{target}"/></y:ArcEdge>'
        xml += f'<edge source="{src}" target="{dst}"><data key="d">{style}</data></edge>'
        arrows = ' sourceArrow "delta"' * ("s" in drawn) + ' targetArrow "delta"' * ("t" in drawn)
        gml += f'edge [ source "{src}" target "{dst}" graphics [ fill "#000000"{arrows} ] ]\n'
    nodes = "".join(f'node [ id "{n}" ]\n' for n in "abc")
    assert ways(read("g.graphml", graphml(xml, "directed"))) == [*expected, "bc"]
    gml = f'Creator\t"yFiles"\ngraph [ directed 1 {nodes}{gml} ]'
    assert ways(read("g.gml", gml)) == [*expected, "bc"]


def test_graphml_may_mix_directions_and_hold_data_of_the_wrong_type(read):
    text = graphml(
        '<node id="a"><data key="x">north</data></node><node id="b"/><node id="c"/>'
        '<edge source="a" target="b"/><edge source="c" target="b" directed="true"/>'
    ).replace("<graph ", '<key id="x" attr.name="x" attr.type="double"/><graph ')
    assert ways(read("g.graphml", text)) == ["ab", "ba", "cb"]


@pytest.mark.parametrize(
    ("nodes", "ends", "more"),
    [
        ([{"name": "a"}, {"name": "b"}], [0, 1], {}),
        ([{"name": "a"}, {"name": "b"}], ["a", "B"], {}),
        (["a", "b"], ["a", "b"], {"directed": "false"}),
        ([{"id": "a"}, {"id": "b"}], [{"id": "a", "x": 1}, {"id": "b", "x": 2}], {}),
        ([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}], [0, 1], {}),
        ([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}], ["1", 2], {}),
        ([{"id": 2, "name": "a"}, {"id": 0, "name": "b"}, {"id": 1}], [0, 1], {"graph": []}),
        ([{"id": "a"}, {"id": "b", "local_addresses": ["192.0.2.1"]}], ["a", "192.0.2.1"], {}),
    ],
)
def test_a_json_link_may_name_its_ends_in_any_way(read, nodes, ends, more):
    link = dict(zip(("source", "target"), ends, strict=True))
    graph = read("g.json", json.dumps({"nodes": nodes, "links": [link], **more}))
    assert (len(graph.nodes), ways(graph)) == (len(nodes), ["ab", "ba"])


@pytest.mark.parametrize(
    "text",
    [
        "src,dst\né,b\nB,c\ne\u0301,C\n",
        "From site;To site\né;b\nb;c\n# later; perhaps\né;c\n#b;d\n",
        "node1,node2,id\né,b,x\nb,c,\nc,é,\nb,é,X\n",
        "time,src,dst,rtt\n1,é,b,5\n1,b,c,5\n2,é,b,5\n2,é,c,5\n",
    ],
)
def test_an_edge_list_has_the_nodes_and_links_that_were_meant(read, text):
    graph = read("g.csv", text)
    assert (list(graph.nodes), len(graph.links)) == (["é", "b", "c"], 3)


def test_listed_nodes_that_differ_only_in_case_stay_two(read, tmp_path):
    links = [{"source": "a", "target": "b"}, {"source": "b", "target": "A"}]
    graph = read("g.json", json.dumps({"nodes": ["a", "b", "A", "alone"], "links": links}))
    (tmp_path / "net.yaml").write_text(text := network_file(graph, "g.json"))
    assert list(load_network(tmp_path / "net.yaml").nodes) == ["a", "b", "A"]
    assert "# alone has no link." in text


def test_a_network_file_may_spell_a_node_in_two_ways_unless_a_link_joins_them():
    def nodes(*links):
        listing = [{"src": src, "dst": dst} for src, dst in links]
        return "".join(build_network({"links": listing, "flows": "all"}).nodes)

    assert (nodes("ab", "Bc"), nodes("ab", "bB")) == ("abc", "abB")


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
        ("g.csv", "Mesh\nhere,there\nb,c\n", "line 2: no column src, dst among 'here', 'there'"),
        ("g.csv", "src_ip,src_port,dst_ip,dst_port\na,1,b,2\n", "among 'src_ip', 'src_port'"),
        ("g.graphml", graphml('<node id="a"/><edge source="a" target="b"/>'), "unknown node 'b'"),
        ("g.graphml", graphml('<node id="a"/><node id="a"/>'), "two nodes have the id 'a'"),
        ("g.graphml", graphml('<node id="a"><graph><hyperedge/></graph></node>'), "hyperedge"),
        ("g.json", (SAMPLES / "unlisted-node.json").read_text(), "unknown node 'zz'"),
        ("g.json", '{"nodes": ["a", "b"], "links": [{"source": 0, "target": 2}]}', "node '0'"),
        ("g.json", '{"nodes": [], "links": [1], "edges": [2]}', "both 'links' and 'edges'"),
        ("g.yml", "topology: {nodes: {a: }, links: [{endpoint_s: []}]}", "two endpoints"),
        ("g.csv", "src,dst\na,\x1b[2Jb\n", "no control ones"),
        ("g.dot", "", "unknown kind of graph file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_graph_is_refused(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, text)
