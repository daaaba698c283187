import json

import pytest

from router import load_network
from router.cli import main
from router.errors import InputError
from router.network.compile import compile_network
from router.network.loader import build_published
from router.network.selectors import port_text

SITES = """\
nodes:
  hq: {address: 100.64.0.1, prefixes: [10.1.0.0/24, "fd10:1::/64"]}
  dc: {address: 100.64.0.2, prefixes: [10.2.0.0/24]}
  shop: {address: 100.64.0.3, prefixes: [10.3.0.0/24]}
links: all
flows:
  - {src: "*", dst: "*"}
"""


@pytest.fixture
def load(network_file):
    def load(*settings, ends="src: shop, dst: hq"):
        flows = (f"  - {{name: f{k}, {ends}, {each}}}\n" for k, each in enumerate(settings))
        network_file.write_text(SITES + "".join(flows))
        return load_network(network_file)

    return load


@pytest.mark.parametrize(
    ("typed", "ranges"),
    [
        ("[udp/16384-32767, udp/5060]", "udp/5060 udp/16384-32767"),
        ("5060", "tcp/5060 udp/5060"),
        ("[UDP/5060, 443/Tcp, udp 53, 'tcp:22']", "tcp/22 tcp/443 udp/53 udp/5060"),
        ("[' udp / 10 - 20 ', 'udp/30:40', 50–60/udp]", "udp/10-20 udp/30-40 udp/50-60"),
        ("'udp/1, tcp/65535'", "tcp/65535 udp/1"),
        ("[udp/10-20, udp/21, udp/12-13, udp/23, tcp/22]", "tcp/22 udp/10-21 udp/23"),
    ],
)
def test_ports_are_read_as_people_type_them(load, typed, ranges):
    network = load(f"ports: {typed}")
    assert " ".join(map(port_text, network.flows[-1].ports)) == ranges
    assert build_published(json.loads(json.dumps(network.description))) == network


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("ports: sip", "'sip' is not a TCP or UDP port"),
        ("ports: sctp/5060", "not a TCP or UDP port"),
        ("ports: udp/5060/tcp", "not a TCP or UDP port"),
        ("ports: udp/0", "from 1 to 65535"),
        ("ports: 1-65536", "from 1 to 65535"),
        ("ports: udp/20-10", "did you mean 10-20"),
        ("ports: [udp: 5060]", "such as udp/5060"),
        ("ports: 'udp/5060,5061'", "give every port a protocol"),
        ("ports: '5060,5061/udp'", "give every port a protocol"),
        ("ports: []", "lists no port"),
        pytest.param(f"ports: {list(range(1, 259, 2))}", "limit of 256 ranges", id="many"),
        ("sources: []", "from 1 to 1,024 prefixes"),
        ("sources: 10.3.0.1/24", "did you mean 10.3.0.0/24"),
        ("copies: 3", "unknown copies '3'"),
        ("copies: 2, mode: split", "has no copy"),
    ],
)
def test_a_bad_selector_is_refused_by_line(load, settings, message):
    with pytest.raises(InputError, match=f"line 8: .*{message}"):
        load(settings)


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ("class: Voice", "auto"),
        ("class: voice, copies: 1", "1"),
        ("copies: 2", "2"),
        ("copies: AUTO", "auto"),
        ("class: default", "1"),
    ],
)
def test_only_calls_are_copied_unless_the_file_says(load, settings, copies):
    assert load(f"dscp: ef, {settings}").flows[-1].copies == copies


@pytest.mark.parametrize(
    "flows",
    [
        ("ports: udp/53", "ports: tcp/53"),
        ("ports: udp/53", "ports: udp/1-1000"),
        ("ports: udp/53", "dscp: ef", "ports: udp/53, dscp: ef", "sources: 10.3.0.0/25"),
        ("sources: 10.3.0.0/24", "sources: 10.3.0.0/25"),
        ("sources: 10.3.0.0/25, dscp: 1", "sources: 10.3.0.0/25, dscp: 2"),
        (
            "sources: ['fd::/64', 10.3.0.1], prefixes: 9.0.0.0/8",
            "sources: 'fd::/64', prefixes: 9.0.0.0/8",
        ),
    ],
)
def test_flows_that_a_packet_can_tell_apart_share_a_prefix(load, flows):
    assert len(load(*flows).flows) == 6 + len(flows)


@pytest.mark.parametrize(
    ("flows", "message"),
    [
        (("ports: udp/53", "ports: 53/udp"), "with port udp/53; tell them apart"),
        (("ports: 1-1000", "ports: udp/53"), "udp/53; put the one with fewer ports first"),
        (("sources: [10.3.0.1, 10.3.0.2]", "sources: 10.3.0.2"), "with source 10.3.0.2/32"),
        (("sources: 'fd::/64'", "sources: 'fd::/64'"), "to fd10:1::/64 with source fd::/64"),
        (("ports: tcp/1, dscp: [1, 2]", "ports: tcp/1, dscp: 2"), "port tcp/1 and dscp 2"),
    ],
)
def test_flows_that_match_the_same_packets_are_refused(load, flows, message):
    with pytest.raises(InputError, match=f"line 9: .*'f1' and 'f0', on line 8.*{message}"):
        load(*flows)


def test_the_flows_to_one_prefix_are_limited(load, monkeypatch):
    monkeypatch.setattr("router.network.addresses.MAX_FLOWS_TO_A_PREFIX", 2)
    with pytest.raises(InputError, match="line 9: more than the limit of 2 flows from shop"):
        load("ports: 1", "ports: 2")


@pytest.mark.parametrize(
    ("sources", "starts"),
    [
        ("10.3.0.128/25", {"shop"}),
        ("[10.3.0.128/25, 'fd10:1::5']", {"shop", "hq"}),
        ("192.168.0.0/24", {"shop", "hq", "dc"}),
        ("10.2.0.0/15", {"shop", "hq", "dc"}),
    ],
)
def test_a_pattern_with_sources_starts_only_where_they_can_be(load, sources, starts):
    flows = load(f"sources: {sources}", ends='src: "*", dst: "*"').flows
    assert {flow.src for flow in flows if flow.sources} == starts


def test_agents_are_told_the_selectors_and_that_they_need_them(load):
    network = load("class: voice, ports: udp/5060", "sources: [10.3.0.2, 10.3.0.1]", "dscp: ef")
    topology, configs = compile_network(network)
    calls, guests, marked = configs["shop"].flows[-3:]
    assert [port_text(each) for each in calls.ports] == ["udp/5060"]
    assert topology.prefix_lists[guests.sources] == ["10.3.0.1/32", "10.3.0.2/32"]
    assert [(each.is_voice, each.needs) for each in (calls, guests, marked)] == [
        (True, ("selectors",)),
        (False, ("selectors",)),
        (False, ()),
    ]


@pytest.mark.parametrize("selector", ["ports: udp/5060", "dscp: ef"])
def test_check_refuses_a_default_route_for_some_packets_only(load, network_file, capsys, selector):
    load(f"prefixes: 0.0.0.0/0, {selector}")
    assert main(["check", str(network_file)]) == 2
    assert "'f0' takes 0.0.0.0/0 for some ports or marks only" in capsys.readouterr().err
    load(f"prefixes: 0.0.0.0/0, {selector}", "prefixes: 0.0.0.0/0")
    assert main(["check", str(network_file)]) == 0
