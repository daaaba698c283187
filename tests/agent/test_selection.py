"""Which flow takes a packet, and what room its header has."""

from ipaddress import IPv4Address, IPv6Address, ip_network
from random import Random

import pytest

from lab.overlay import describe
from router.agent.core.prefixes import PrefixSet
from router.agent.core.site import Site
from router.errors import InputError
from router.network.compile import compile_node
from router.network.loader import build_network
from router.protocol import frames

PORTS, MARKS = {"ports": ["udp/5060"]}, {"dscp": ["ef"]}
WIDE, NARROW = {"sources": ["10.1.0.0/16"]}, {"sources": ["10.1.2.0/24"]}


def site_with(prefix, **selectors):
    flows = [
        {"name": name, "src": "a", "dst": "b", "prefixes": [prefix], **each}
        for name, each in selectors.items()
    ]
    return Site(compile_node(build_network(describe("a-b", flows=flows)), "a"))


def test_the_most_specific_flow_is_tried_first():
    expected = {
        "all": WIDE | PORTS | MARKS,
        "sources_ports": WIDE | PORTS,
        "sources_marks": NARROW | MARKS,
        "ports_marks": PORTS | MARKS,
        "narrow": NARROW,
        "wide": WIDE,
        "ports": PORTS,
        "marks": MARKS,
        "plain": {},
    }
    table = site_with("10.2.0.0/16", **dict(reversed(expected.items()))).prefixes
    selectors = table.selectors(table.carried[ip_network("10.2.0.0/16")], 4)
    assert [each.flow.name for each in selectors] == list(expected)


def test_each_of_a_flows_sources_ranks_by_its_own_length_and_ports_by_the_file():
    both = {"sources": ["10.0.0.0/8", "10.1.2.3", "fd10:1::/64"]}
    more = {"ports": ["udp/5000-6000"]}
    table = site_with("10.2.0.0/16", both=both, narrow=NARROW, z=PORTS, y=more).prefixes
    selectors = table.selectors(table.carried[ip_network("10.2.0.0/16")], 4)
    assert [each.flow.name for each in selectors] == ["both", "narrow", "both", "z", "y"]


@pytest.mark.parametrize(
    ("selectors", "loses_packets"),
    [
        ({"f": PORTS}, False),
        ({"f": MARKS}, True),
        ({"f": MARKS | PORTS}, True),
        ({"f": MARKS, "g": {}}, False),
        ({"f": MARKS, "g": WIDE}, True),
        ({"f": WIDE}, False),
        ({"f": NARROW | MARKS, "g": WIDE}, False),
        ({"f": WIDE | MARKS, "g": NARROW}, True),
    ],
)
def test_a_flow_that_would_strand_other_packets_is_refused_or_reported(selectors, loses_packets):
    assert site_with("10.2.0.0/16", **selectors).problems == [], "no other way led there"
    assert bool(site_with("203.0.113.0/24", **selectors).problems) == loses_packets
    if loses_packets:
        with pytest.raises(InputError, match="no way out"):
            site_with("0.0.0.0/0", **selectors)
    else:
        assert site_with("0.0.0.0/0", **selectors).problems == []


@pytest.mark.parametrize(
    ("labels", "used"), [([], 3), ([7, 0xF000], 6), ([7] * 8, 11), ([7] * 9, 12), ([7] * 11, 12)]
)
def test_a_marker_has_room_only_after_the_tag(labels, used):
    assert frames.used_bytes(frames.path_bytes(labels, 0xAB00)) == used


def test_no_path_ends_with_a_label_that_looks_like_a_marker():
    assert frames.path_bytes([1] * 10 + [0xF0FF]) is None


def test_a_prefix_set_finds_what_the_standard_library_does():
    rng = Random(0)
    prefixes = {
        ip_network((kind(rng.getrandbits(6) << bits - 6), rng.randrange(8)), strict=False)
        for kind, bits in [(IPv4Address, 32), (IPv6Address, 128)] * 40
    }
    some = rng.sample(sorted(prefixes, key=str), 20)
    for prefix in prefixes:
        expected = {it for it in some if it.version == prefix.version and prefix.subnet_of(it)}
        assert set(PrefixSet(some).around(prefix)) == expected
