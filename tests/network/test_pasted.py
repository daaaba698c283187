"""Files that were pasted from a web page, left unfinished, or written by a community's map."""

import json

import pytest

from router import build_network, load_network
from router.errors import InputError
from router.network.graphs import read_graph
from router.network.loader import build_published

CLEAN = """\
nodes:
  hq: {address: 100.64.0.1, prefixes: [10.1.0.0/24, 10.9.0.0/24]}
  dc:
    address: 100.64.0.2  # Its comment.
    transit: false
links:
  - {src: hq, dst: dc}
flows:
  - src: "*"
    dst: hq
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="net.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("space", "\u00a0\u2003\u202f\u3000")
def test_any_space_is_a_space(write, space):
    clean = load_network(write(CLEAN))
    one_by_one = [CLEAN[:k] + space + CLEAN[k + 1 :] for k, c in enumerate(CLEAN) if c == " "]
    for text in (CLEAN.replace(" ", space), CLEAN.replace("\n", f"{space}\n"), *one_by_one):
        assert load_network(write(text)) == clean, text


@pytest.mark.parametrize("unseen", "\u200b\ufeff\u00ad")
def test_what_has_no_width_changes_nothing(write, unseen):
    assert load_network(write(unseen.join(CLEAN))) == load_network(write(CLEAN))
    table = write(f"src,dst\na{unseen},b\nc,a\n", "links.csv")
    assert list(read_graph(table).nodes) == ["a", "b", "c"]


def test_a_long_dash_begins_an_entry(write):
    assert load_network(write(CLEAN.replace("- ", "– "))) == load_network(write(CLEAN))


@pytest.mark.parametrize(
    "name",
    [
        "São\u00a0Paulo",
        "L’Aquila",
        "’s-Hertogenbosch",
        "‘Aiea",
        "“A” site",
        "“A” or “B”",
        "خرم\u200cآباد",
    ],
)
def test_a_name_that_is_spelt_with_such_characters_stays_as_typed(write, name):
    assert name in load_network(write(f"links: [{{src: {name}, dst: b}}]\nflows: all")).nodes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"*"', "“*”", "line 9: “\\*” is in curly quotes"),
        ("dst: dc", "dst: ‘dc’", "line 7: ‘dc’ is in curly quotes"),
        ("transit", "“transit”", "line 5: “transit” is in curly quotes"),
        ("false", "fal\x08se", "line 5: U.0008 is a control character"),
        ("nodes:", "```yaml\nnodes:", "line 1: .*backticks"),
        (" false", "", "line 5: in a node, 'transit' is empty"),
        ("false", "null", "line 5: in a node, 'transit' is empty"),
        ("dst: dc", "dst: dc, last_resort: ", "line 7: in a link, 'last_resort' is empty"),
        ("dst: hq", "dst:", "line 10: in a flow, 'dst' is empty"),
        *(
            ("dst: hq", f"dst: hq\n    {key}:", f"line 11: in a flow, '{key}' is empty")
            for key in ("ports", "sources", "dscp", "prefixes", "max_hops", "class")
        ),
    ],
)
def test_the_true_cause_is_named(write, old, new, message):
    with pytest.raises(InputError, match=message):
        load_network(write(CLEAN.replace(old, new)))


def test_a_key_may_be_empty_where_that_can_only_mean_none(write):
    text = CLEAN.replace("false", "false\n    prefixes:\n    aliases:")
    text += "    avoid:\n    max_hops: null\ninputs:\n"
    network, clean = load_network(write(text)), load_network(write(CLEAN))
    assert (network.nodes, network.flows) == (clean.nodes, clean.flows)


def test_a_network_that_was_stored_with_an_empty_key_still_opens():
    stored = {"links": [{"src": "“a”", "dst": "b"}], "nodes": {"b": {"transit": None}}}
    assert build_published(stored | {"flows": "all"}).nodes["b"].transit
    assert "“a”" in build_network(stored | {"flows": "all"}).nodes


def graph(write, nodes, *links):
    links = [{"source": a, "target": b, "type": "wifi"} for a, b in links]
    return read_graph(write(json.dumps({"nodes": nodes, "links": links}), "map.json"))


def test_a_meshviewer_map_goes_by_node_id_and_host_name(write):
    nodes = [
        {"node_id": "c04a00dd692a", "hostname": "roof", "addresses": ["fd00::1"]},
        {"node_id": "e8de27590fa0", "hostname": "cafe"},
    ]
    network = graph(write, nodes, ("e8de27590fa0", "c04a00dd692a"))
    assert [str(link.key) for link in network.links] == ["cafe → roof"]
    assert network.node("c04a00dd692a") == network.node("fd00::1") == "roof"


def test_numbers_are_node_ids_if_they_can_be_and_otherwise_positions(write):
    nodes = [{"node_id": k, "name": name} for k, name in ((2, "a"), (1, "b"), (7, "c"))]
    assert str(graph(write, nodes, (2, 1)).links[0].key) == "a → b"
    assert str(graph(write, nodes, (2, 0)).links[0].key) == "c → a"


@pytest.mark.parametrize(
    ("key", "values"), [("key", (2, 0, 1)), ("ID", (1, 0, 7)), ("node_id", (1, 0, 1))]
)
def test_positions_stay_positions_whatever_other_numbers_the_nodes_carry(write, key, values):
    nodes = [{key: value, "name": name} for value, name in zip(values, "abc", strict=True)]
    assert str(graph(write, nodes, (0, 1)).links[0].key) == "a → b"


def test_a_graph_is_refused_for_the_true_cause(write):
    with pytest.raises(InputError, match=r"nodes have no 'id'.* the first has 'mac'"):
        graph(write, [{"mac": "x"}, {"mac": "y"}], ("x", "y"))
    with pytest.raises(InputError, match=r"line 2: .*U.00A0, a no-break space"):
        read_graph(write('{"nodes": [],\n"links":\u00a0[]}', "map.json"))
