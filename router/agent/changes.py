"""The `ip` commands that take the kernel's devices, routes and rules to what a site needs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from itertools import chain
from typing import Any

from router.agent.rules import INNER_DEVICE, OUTER_DEVICE, OUTER_MAC, PORT, Device
from router.agent.site import Site, Tunnel
from router.network.model import Address, Prefix
from router.protocol.frames import LONG_LABELS, SHORT_LABELS, is_label
from router.protocol.names import LinkKey

PROTOCOL = 147
"""Marks the routes and rules that are the agent's, as `ALIAS` does its devices."""
ALIAS = "hindsight-router"
METRIC, MAIN_TABLE, DEFAULTS_TABLE, FIRST_PRIORITY = 947, 254, 9478, 32700
MTU = 1500
"""Of the overlay. An IPv4 link that cannot carry that takes fragments; see `Mtus`."""
TUNNEL_BYTES, LEAST_MTU = {4: 50, 6: 70}, {4: 576, 6: 1280}
_TUNNEL_NAME = re.compile(r"hr([0-9a-f]{1,4})-([0-9a-f]{6})")

Listing = Sequence[Mapping[str, Any]]
"""As `ip -json -Numeric` prints it."""


@dataclass(frozen=True)
class Found:
    """The kernel as it is. Routes and rules are only the agent's own, by IP version."""

    links: Listing
    routes: Mapping[int, Listing]
    rules: Mapping[int, Listing]
    ways: Mapping[tuple[Address, Address], str]
    """The interface that leads from a near address to a far one."""
    wireguard_ports: Mapping[str, int]
    """By interface."""
    wireguard_endpoints: Sequence[Address] = ()
    path_mtus: Mapping[Address, int] = field(default_factory=dict)
    """By far address, where the kernel has learned one or a route sets one."""
    has_ipv6: bool = True
    bypasses: frozenset[Prefix] = frozenset()
    """What others route straight into the tunnels' WireGuard, at a metric that beats `METRIC`."""

    def own_links(self) -> dict[str, Mapping[str, Any]]:
        return {each["ifname"]: each for each in self.links if each.get("ifalias") == ALIAS}


def is_plain(interface: str) -> bool:
    return bool(re.fullmatch(r"[\w.@-]+", interface, re.ASCII))


def plan_devices(
    site: Site, found: Found, wireguards: Mapping[str, str], labels: Mapping[int, int]
) -> tuple[dict[LinkKey, Device], dict[LinkKey, str]]:
    """The tunnels to have, and why any others are refused.

    `wireguards` are the interfaces that tunnels went through before, by their ends. `labels` are
    earlier ones, by VNI.
    """
    in_kernel = filter(None, map(_TUNNEL_NAME.fullmatch, found.own_links()))
    earlier = {**labels, **{int(name[2], 16): int(name[1], 16) for name in in_kernel}}
    given = {
        t.vni: earlier[t.vni] for t in site.tunnels.values() if is_label(earlier.get(t.vni, 0))
    }
    # Paths that name a link that is gone may still be in use elsewhere, so its label goes last.
    taken, stale = set(given.values()), set(earlier.values())
    free = iter(
        sorted(
            set(chain(SHORT_LABELS, LONG_LABELS)) - taken,
            key=lambda k: (k in LONG_LABELS, k in stale, k),
        )
    )
    mtus = {each["ifname"]: each["mtu"] for each in found.links}
    devices, refused = {}, {}
    for key, tunnel in site.tunnels.items():
        interface = found.ways.get((tunnel.near, tunnel.far))
        wireguard = interface if interface in found.wireguard_ports else None
        if not (wireguard or tunnel.link.trusted):
            wireguard = wireguards.get(tunnel.ends)  # It is down, and must not be gone round.
        if tunnel.needs_wireguard and not wireguard:
            refused[key] = (
                f"{key} has a public address and does not go through WireGuard, and the agent"
                " encrypts nothing; if it is protected by other means, mark it `trusted: true`"
            )
        elif wireguard and not is_plain(wireguard):
            refused[key] = f"{key} goes through {wireguard!r}; give that interface a plainer name"
        else:
            outer = found.path_mtus.get(tunnel.far) or mtus.get(interface, 0)
            mtu = min(max(outer - TUNNEL_BYTES[tunnel.far.version], 0), MTU)
            devices[key] = Device(tunnel, given.get(tunnel.vni) or next(free), mtu, wireguard)
    return devices, refused


def cautions(site: Site, devices: Iterable[Device], found: Found) -> Iterator[str]:
    """What is installed, but will not carry all that it should."""
    for each in devices:
        tunnel = each.tunnel
        if tunnel.far.version == 6 and 0 < each.mtu < LEAST_MTU[6]:
            yield (
                f"{tunnel.key} drops IPv6 packets over {each.mtu} bytes, unless they are TCP;"
                f" give it an MTU of {LEAST_MTU[6] + TUNNEL_BYTES[6]}, or IPv4 addresses"
            )
        if each.wireguard and found.ways.get((tunnel.near, tunnel.far)) != each.wireguard:
            yield (
                f"{tunnel.key} waits for {each.wireguard}; if it has left WireGuard on purpose,"
                " mark it `trusted: true`"
            )
    for prefix in found.bypasses.intersection(site.matches()):
        if prefix.num_addresses == 1:
            yield f"{prefix} goes straight through WireGuard; take it out of the peer's AllowedIPs"
    if not found.has_ipv6 and any(prefix.version == 6 for prefix in site.delivered):
        yield "IPv6 is not carried; set net.ipv6.conf.all.disable_ipv6=0"


def device_commands(devices: Iterable[Device], found: Found) -> list[str]:
    own, wanted = found.own_links(), {device.name: device.tunnel for device in devices}
    fitting = {name for name, tunnel in wanted.items() if name in own and _fits(own[name], tunnel)}
    if own.keys() >= {OUTER_DEVICE, INNER_DEVICE}:
        fitting |= {OUTER_DEVICE, INNER_DEVICE}
    commands = [f"link delete dev {name}" for name in own.keys() - fitting - {INNER_DEVICE}]
    if OUTER_DEVICE not in fitting:
        commands.append(
            f"link add name {OUTER_DEVICE} address {OUTER_MAC} type veth peer name {INNER_DEVICE}"
        )
    for name in wanted.keys() - fitting:
        tunnel = wanted[name]
        # With an outer checksum that is verified in software, inner UDP arrives marked as corrupt.
        checksums = "noudpcsum" if tunnel.far.version == 4 else "udp6zerocsumtx udp6zerocsumrx"
        commands.append(
            f"link add name {name} type vxlan id {tunnel.vni} local {tunnel.near}"
            f" remote {tunnel.far} dstport {PORT} nolearning {checksums} tos inherit ttl 64"
        )
    for name in (OUTER_DEVICE, INNER_DEVICE, *wanted):
        if name not in fitting:
            quiet = "arp off multicast off" + " addrgenmode none" * found.has_ipv6
            commands.append(f"link set dev {name} alias {ALIAS} {quiet}")
        if name not in fitting or "UP" not in own[name]["flags"] or own[name]["mtu"] != MTU:
            commands.append(f"link set dev {name} mtu {MTU} up")
    return commands


def route_commands(
    site: Site, found: Found, version: int, brokers: Iterable[Address], mtu: int | None = None
) -> list[str]:
    """For one IP version. New routes go in before old ones come out, so no packet goes astray."""
    prefixes = [prefix for prefix in site.matches() if prefix.version == version]
    source, mtu = _own_address(site, found, version), mtu and max(mtu, LEAST_MTU[version])
    # `wg-quick` routes each of a peer's AllowedIPs. Two halves win, and leave its route as it is.
    halves = [half for prefix in found.bypasses.intersection(prefixes) for half in prefix.subnets()]
    parts = {
        part for prefix in prefixes + halves for part in _around(prefix, found.wireguard_endpoints)
    }
    wanted = sorted(_route(str(p), MAIN_TABLE if p.prefixlen else DEFAULTS_TABLE) for p in parts)
    has = {}
    for each in found.routes[version]:
        route = _route(_prefix_text(each["dst"], version), each.get("table", MAIN_TABLE))
        has[route] = each.get("prefsrc"), each.get("metrics", [{}])[0].get("mtu")
    settings = f" src {source}" * bool(source) + f" mtu lock {mtu}" * bool(mtu)
    commands = [f"route replace {r}{settings}" for r in wanted if has.get(r) != (source, mtu)]
    has_default = any(prefix.prefixlen == 0 for prefix in prefixes)
    rules = _default_rules(site, found, version, brokers) if has_default else []
    present = list(map(_rule_text, found.rules[version]))
    commands += [f"rule add {rule} protocol {PROTOCOL}" for rule in rules if rule not in present]
    commands += [f"rule delete {rule} protocol {PROTOCOL}" for rule in present if rule not in rules]
    return commands + [f"route delete {route}" for route in has.keys() - set(wanted)]


def removal_commands(found: Found, version: int) -> list[str]:
    """Routes go with their device."""
    commands = [
        f"rule delete {_rule_text(each)} protocol {PROTOCOL}" for each in found.rules[version]
    ]
    doomed = found.own_links().keys() - {INNER_DEVICE} if version == 4 else ()
    return commands + [f"link delete dev {name}" for name in sorted(doomed)]


def _fits(link: Mapping[str, Any], tunnel: Tunnel) -> bool:
    data, six = link.get("linkinfo", {}).get("info_data", {}), "6" * (tunnel.far.version == 6)
    ends = (data.get(f"{end}{six}") for end in ("local", "remote"))
    return [end and ip_address(end) for end in ends] == [tunnel.near, tunnel.far]


def _own_address(site: Site, found: Found, version: int) -> str | None:
    """What the node's own packets are sent from, so that their replies come back this way."""
    usable = (
        each for link in found.links for each in link["addr_info"] if not each.get("tentative")
    )
    for address in (ip_address(each["local"]) for each in usable if "local" in each):
        if address.version == version and any(
            p.prefixlen and address in p for p in site.node.prefixes
        ):
            return str(address)
    return None


def _route(prefix: str, table: int | str) -> str:
    return f"{prefix} dev {OUTER_DEVICE} table {table} protocol {PROTOCOL} metric {METRIC}"


def bypasses_in(routes: Listing) -> Iterator[Prefix]:
    for each in routes:
        if each["dst"] != "default" and each.get("metric", 0) <= METRIC:
            yield ip_network(each["dst"])


def _prefix_text(listed: str, version: int) -> str:
    return str(
        ip_network(listed if listed != "default" else "0.0.0.0/0" if version == 4 else "::/0")
    )


def _around(prefix: Prefix, endpoints: Iterable[Address]) -> list[Prefix]:
    """A route that held a WireGuard peer's endpoint would send the tunnel into itself."""
    parts: list[Any] = [prefix]
    for hole in map(ip_network, endpoints if prefix.prefixlen else ()):
        for part in [each for each in parts if hole.network_address in each]:
            parts.remove(part)
            parts += part.address_exclude(hole)
    return parts


def _default_rules(site: Site, found: Found, version: int, brokers: Iterable[Address]) -> list[str]:
    """A default route is for the node's prefixes, and for its own sockets that are not yet bound.

    So the tunnels, and replies from the node's other addresses, leave as they always did. So does
    whatever has a more specific route, WireGuard's own packets, and the way to an outside broker.
    """
    first, past = FIRST_PRIORITY, f"goto {FIRST_PRIORITY + 6}"

    def take(selector: str, priority: int) -> list[str]:
        return [
            f"priority {priority} {selector} table {MAIN_TABLE} suppress_prefixlength 0",
            f"priority {priority + 1} {selector} table {DEFAULTS_TABLE}",
        ]

    rules = [f"priority {first + 6} nop"]
    ports = sorted(set(found.wireguard_ports.values()) - {0})
    rules += [f"priority {first} ipproto 17 sport {port} {past}" for port in ports]
    owned = [prefix for node in site.network.nodes.values() for prefix in node.prefixes]
    for broker in brokers:
        if broker.version == version and not any(p.prefixlen and broker in p for p in owned):
            rules.append(f"priority {first} to {ip_network(broker)} iif lo table {MAIN_TABLE}")
    for prefix in site.node.prefixes:
        if prefix.version == version and prefix.prefixlen:
            rules += take(f"from {prefix}", first + 1)
    if version == 4:
        return rules + take("from 0.0.0.0/32 iif lo", first + 4)
    # No IPv6 rule matches a missing source, so every other source is sent past.
    rules += [f"priority {first + 3} from {half} {past}" for half in ("::/1", "8000::/1")]
    return rules + take("iif lo", first + 4)


def _rule_text(rule: Mapping[str, Any]) -> str:
    """As `_default_rules` writes it."""
    words = [f"priority {rule['priority']}"]
    for key, word in (("src", "from"), ("dst", "to")):
        if rule.get(key, "all") != "all":
            length = f"/{rule[f'{key}len']}" if f"{key}len" in rule else ""
            words.append(f"{word} {ip_network(rule[key] + length)}")
    for key in ("iif", "ipproto", "sport", "table", "goto"):
        if key in rule:
            words.append(f"{key} {str(rule[key]).removeprefix('ipproto-')}")
    if "suppress_prefixlen" in rule:
        words.append(f"suppress_prefixlength {rule['suppress_prefixlen']}")
    return " ".join(words + ["nop"] * ("nop" in rule))
