import pytest

from router import load_network
from router.errors import InputError
from router.network import Link
from router.network.loader import bundled_networks

CLEAN = """\
links:
  - {src: no, dst: 007}
  - {src: 007, dst: São Paulo, id: 1.10}
flows:
  - {name: null, src: no, dst: São Paulo, mode: split}
"""
LINK = "links: [{src: ams, dst: lon}]\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "net.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_network(path)

    return load


def test_names_stay_as_typed(load):
    network = load(CLEAN)
    assert network.links == (Link("no", "007"), Link("007", "São Paulo", "1.10"))
    assert (network.flows[0].name, network.directed, network.interval) == ("null", False, 1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("links", "Links").replace("split", "SPLIT"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("- {src: no,", "- {<<: &from {src: no},").replace(
            "src: no, dst: S", "<<: *from, dst: S"
        ),
    ],
)
def test_a_file_saved_another_way_reads_the_same(load, content):
    assert load(content) == load(CLEAN)


def test_all_is_every_connected_ordered_pair(load):
    network = load("directed: true\nlinks: [{src: a, dst: b}, {src: b, dst: c}]\nflows: all")
    assert [flow.name for flow in network.flows] == ["a-b", "a-c", "b-c"]


def test_aliases_and_letter_case_find_a_node(load):
    network = load(LINK + "flows: all\nnodes: {lon: {aliases: [gw1, 192.0.2.7]}}")
    assert [network.node(name) for name in ("GW1", "192.0.2.7", "AMS", "x")] == [
        "lon",
        "lon",
        "ams",
        None,
    ]


@pytest.mark.parametrize("name", bundled_networks())
def test_the_bundled_networks_load_by_name(name):
    assert load_network(name).flows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("- a", "line 1: the network must be a mapping"),
        ("links:\n\t- x", "line 2: not valid YAML.*spaces, not tabs"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (
            LINK + "flows: all\nflows: all",
            "line 3: the key 'flows' is repeated; it was first on line 2",
        ),
        (LINK + "flows: all\nintervall: 2", "line 3: .*did you mean 'interval'"),
        (LINK + "flows: all\ninterval: 0,5", "interval must be a number.*'0,5'"),
        (LINK + "flows: all\ngraph: g.gml", "either 'links' or 'graph'"),
        (
            LINK + "flows:\n- {name: f, src: ams, dst: lno}",
            "line 3: unknown node 'lno'; did you mean 'lon'",
        ),
        (LINK + "flows: [{name: f, src: ams, dst: ams}]", "starts and ends"),
        (LINK + "flows: [{name: f, src: ams, dst: lon, max_hops: 0}]", "max_hops"),
        (LINK + "flows: [{name: f, src: ams, dst: lon, learner: odg}]", "did you mean 'ogd'"),
        (LINK + "flows: [&f {name: f, src: ams, dst: lon}, *f]", "two flows are named 'f'"),
        (LINK + "flows: all\nnodes: {ams: {aliases: [lon]}}", "already stands for 'lon'"),
        (LINK + "flows: all\ninputs: [{topic: a#, format: ripe-atlas}]", "not a topic filter"),
        ("links: [{src: a, dst: b}, {src: b, dst: a}]\nflows: all", "stands for both directions"),
        ('links: [{src: "\\e[2J", dst: b}]\nflows: all', "no control ones"),
        pytest.param("[" * 100 + "]" * 100, "nested more than 64 deep", id="deep"),
        pytest.param("[" * 200_000, "nest", id="bottomless"),
        pytest.param(b"#" * (33 * 2**20), "larger than the limit of 32 MiB", id="large"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k},' * 9}]\n" for k in range(12)),
            "more than the limit",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(load, content, message):
    with pytest.raises(InputError, match=f"net.yaml.*{message}"):
        load(content)
