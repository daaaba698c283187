"""Names from the network file never become nftables or `ip` syntax."""

import re
from ipaddress import ip_address

import pytest

from router.agent import changes, rules
from router.agent.site import Site
from router.errors import InputError
from router.network.loader import build_network

MARK = "zzq"
HOSTILE = ['" ; flush ruleset ; "', "' $(reboot) `id`", "} table inet x { #", "\\", "$x @y *", "é→"]


def site_named(text):
    here, there, beyond, link, flow = (f"{MARK}{k}{text}{MARK}" for k in range(5))
    nodes = {
        here: {"address": "192.168.0.1", "prefixes": ["10.1.0.0/24", "fd01::/64"]},
        there: {"address": "192.168.0.2", "prefixes": ["10.2.0.0/24", "fd02::/64"]},
        beyond: {"prefixes": ["10.3.0.0/24"]},
    }
    links = [
        {"src": here, "dst": there, "id": link},
        {"src": beyond, "dst": here, "id": link, "addresses": ["fd99::3", "fd99::1"]},
    ]
    flows = [
        "all",
        {"name": flow, "src": here, "dst": there, "dscp": ["ef"]},
        {
            "name": f"{flow}2",
            "src": here,
            "dst": [there, beyond],
            "prefixes": ["0.0.0.0/0", "::/0"],
        },
    ]
    return Site(build_network({"nodes": nodes, "links": links, "flows": flows}), here)


def found_with(site, interface):
    link = {"ifname": interface, "mtu": 1420, "flags": ["UP"], "addr_info": [{"local": "10.1.0.1"}]}
    ways = {(tunnel.near, tunnel.far): interface for tunnel in site.tunnels.values()}
    return changes.Found([link], {4: [], 6: []}, {4: [], 6: []}, ways, {interface: 51820})


def all_text(site, interface="wg0"):
    found = found_with(site, interface)
    devices = list(changes.plan_devices(site, found, {}, {})[0].values())
    shares = [rules.Share(device.name, bytes(12), [1, 2, 7]) for device in devices]
    flows = {rules.flow_chain(flow.name): rules.flow_rules(shares) for flow in site.flows}
    brokers = [ip_address("192.168.0.9")]
    return "\n".join(
        [
            rules.forwarding_script(site, devices, flows, ()),
            rules.flows_script(flows),
            rules.filter_script(devices, 1280),
            *changes.device_commands(devices, found),
            *changes.route_commands(site, found, 4, brokers),
            *changes.route_commands(site, found, 6, brokers),
        ]
    )


def words_in(text):
    """Without numbers, which are all that a name may change."""
    return set(re.sub("[0-9a-f]+", "", text).split())


@pytest.mark.parametrize("name", HOSTILE)
def test_a_name_changes_nothing_but_numbers(name):
    text = all_text(site_named(name))
    assert text.count("type vxlan") == 2 and '"wg0"' in text and "dscp" in text
    assert MARK not in text
    assert words_in(text) == words_in(all_text(site_named("plain")))


@pytest.mark.parametrize("name", ["\nflush ruleset\n", "\r", "\0"])
def test_a_name_cannot_have_a_control_character(name):
    with pytest.raises(InputError):
        site_named(name)


@pytest.mark.parametrize("name", [*HOSTILE, "\n"])
def test_a_wireguard_interface_with_an_odd_name_is_refused(name):
    site, interface = site_named("plain"), MARK + name
    devices, refused = changes.plan_devices(site, found_with(site, interface), {}, {})
    assert not devices and refused.keys() == site.tunnels.keys()
    assert MARK not in all_text(site, interface)


@pytest.mark.parametrize(
    ("node", "flow"),
    [
        ({"address": f"fd99::2%{MARK};x"}, {}),
        ({"prefixes": [f"fd02::%{MARK};x/64"]}, {}),
        ({"prefixes": [f"fd02::1%{MARK};x"]}, {}),
        ({}, {"prefixes": [f"fd03::%{MARK};x/64"]}),
    ],
)
def test_an_address_cannot_carry_text_as_its_zone(node, flow):
    """Python keeps whatever follows a `%` in an IPv6 address, and prints it again."""
    nodes = {
        "a": {"address": "fd99::1", "prefixes": ["fd01::/64"]},
        "b": {"address": "fd99::2", "prefixes": ["fd02::/64"], **node},
    }
    flows = [{"src": "a", "dst": "b", **flow}]
    with pytest.raises(InputError):
        build_network({"nodes": nodes, "links": "all", "flows": flows})
