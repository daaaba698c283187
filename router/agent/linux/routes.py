"""The routes and policy rules that lead the host's packets into the overlay."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from ipaddress import ip_network
from math import inf
from typing import Any, NamedTuple

from router.agent.core.numbers import number_of
from router.agent.core.prefixes import EVERYWHERE
from router.agent.core.site import Site
from router.agent.linux.host import Surroundings
from router.agent.linux.names import (
    FIRST_PRIORITY,
    LAST_PRIORITY,
    METRIC,
    OUTER_DEVICE,
    PROTOCOL,
    RULE_PROTOCOL,
    is_own_rule,
)
from router.agent.linux.programs import Programs
from router.network.model import Address, Prefix
from router.protocol.config import FlowConfig

MAIN_TABLE, DEFAULTS_TABLE = 254, 9478
SOURCE_TABLES = range(947_000_000, 948_000_000)
"""Each list of sources has one, by its hash."""
LEAST_ROUTE_MTU = {4: 68, 6: 1280}
UNBOUND = {4: "from 0.0.0.0/32 iif lo", 6: "iif lo"}
"""The node's own sockets that have no address yet. Replies from its others are left alone."""


class RouteSettings(NamedTuple):
    source: str | None
    mtu: int | None


class Routing(NamedTuple):
    """For one IP version. Each route and rule is written as `ip` takes it."""

    routes: Mapping[str, RouteSettings]
    rules: list[str]
    """Those of one priority are tried in this order."""


class Lookup(NamedTuple):
    """Which packets try one of the agent's tables, and the lengths of the prefixes there."""

    selector: str
    table: int
    lengths: Collection[int]


NO_ROUTING = Routing({}, [])


def observe(programs: Programs, version: int) -> Routing:
    """Only what is the agent's own."""
    family, routes = f"-{version}", {}
    for each in programs.listing(family, "route", "show", "table", "all", "proto", str(PROTOCOL)):
        prefix = EVERYWHERE[version] if each["dst"] == "default" else ip_network(each["dst"])
        mtu = each.get("metrics", [{}])[0].get("mtu")
        routes[_route(prefix, each.get("table", MAIN_TABLE))] = RouteSettings(
            each.get("prefsrc"), mtu
        )
    rules = programs.listing("-details", family, "rule")
    return Routing(routes, [_rule(each) for each in rules if is_own_rule(each)])


def wanted(
    site: Site,
    around: Surroundings,
    brokers: Iterable[Address],
    mtus: Mapping[str, int],
    version: int,
) -> Routing:
    """`mtus` are by flow, for those that have one."""
    own_address = _own_address(site, around, version)
    source = str(own_address) if own_address else None
    routes, rules, bound, unbound = {}, [], [], []
    for sources, prefixes in _by_sources(site, version).items():
        # `wg-quick` routes each of a peer's AllowedIPs. Two halves win, and leave its route alone.
        bypassed = around.bypasses.intersection(prefixes)
        halves = {half: prefix for prefix in bypassed for half in prefix.subnets()}
        table = SOURCE_TABLES[number_of(sources) % len(SOURCE_TABLES)] if sources else MAIN_TABLE
        for prefix in [*prefixes, *halves]:
            flows = site.prefixes.carried.get(prefix) or site.prefixes.carried[halves[prefix]]
            settings = RouteSettings(source, _mtu(flows, mtus, version))
            if prefix.prefixlen == 0:
                routes[_route(prefix, table if sources else DEFAULTS_TABLE)] = settings
            else:
                for part in _without(prefix, around.wireguard_endpoints):
                    routes[_route(part, table)] = settings
        lengths = {prefix.prefixlen for prefix in prefixes}
        if sources:
            taken = [each for each in site.prefixes.lists[sources] if each.version == version]
            bound += [Lookup(selector, table, lengths) for selector in _from(taken)]
            rules += _spare_tunnels(site, taken)
            if own_address and any(own_address in each for each in taken):
                unbound.append(Lookup(UNBOUND[version], table, lengths))
        elif 0 in lengths:
            own = [each for each in site.prefixes.own if each.version == version and each.prefixlen]
            bound += [Lookup(selector, DEFAULTS_TABLE, [0]) for selector in _from(own)]
            unbound.append(Lookup(UNBOUND[version], DEFAULTS_TABLE, [0]))
    rules += _longest_first(bound, FIRST_PRIORITY + 1)
    if unbound and version == 6:
        # No IPv6 rule matches a missing source, so every other source is sent past.
        past = f"goto {LAST_PRIORITY}"
        rules += [f"priority {FIRST_PRIORITY + 3} {it} {past}" for it in _from([EVERYWHERE[6]])]
    rules += _longest_first(unbound, FIRST_PRIORITY + 4)
    if rules:
        rules = _exemptions(site, around, brokers, version) + rules
    return Routing(routes, [f"{rule} protocol {RULE_PROTOCOL}" for rule in dict.fromkeys(rules)])


def commands(has: Routing, wants: Routing) -> list[str]:
    """New routes go in before old ones come out, so that no packet goes astray."""
    lines = []
    for route, settings in wants.routes.items():
        if has.routes.get(route) != settings:
            source = f" src {settings.source}" if settings.source else ""
            mtu = f" mtu lock {settings.mtu}" if settings.mtu else ""
            lines.append(f"route replace {route}{source}{mtu}")
    for rule in _to_append(has.rules, wants.rules):
        if rule in has.rules:
            lines.append(f"rule delete {rule}")
        lines.append(f"rule add {rule}")
    lines += [f"rule delete {rule}" for rule in has.rules if rule not in wants.rules]
    return lines + [f"route delete {route}" for route in has.routes if route not in wants.routes]


def cautions(site: Site, around: Surroundings) -> Iterator[str]:
    """What is installed, but will not carry all that it should."""
    for prefix in around.bypasses:
        if prefix.num_addresses == 1 and prefix in site.prefixes.carried:
            yield f"{prefix} goes straight through WireGuard; take it out of the peer's AllowedIPs"
    if not around.has_ipv6 and any(prefix.version == 6 for prefix in site.exit.prefixes):
        yield "IPv6 is not carried; set net.ipv6.conf.all.disable_ipv6=0"


def _mtu(flows: Iterable[FlowConfig], mtus: Mapping[str, int], version: int) -> int | None:
    least = min((mtus[flow.name] for flow in flows if flow.name in mtus), default=None)
    return max(least, LEAST_ROUTE_MTU[version]) if least else None


def _route(prefix: Prefix, table: int | str) -> str:
    return f"{prefix} dev {OUTER_DEVICE} table {table} protocol {PROTOCOL} metric {METRIC}"


def _own_address(site: Site, around: Surroundings, version: int) -> Address | None:
    """What the node's own packets are sent from, so that their replies come back this way."""
    own = [each for each in site.prefixes.own if each.version == version and each.prefixlen]
    for address in around.addresses:
        if address.version == version and any(address in prefix for prefix in own):
            return address
    return None


def _without(prefix: Prefix, endpoints: Iterable[Address]) -> list[Prefix]:
    """A route that held a WireGuard peer's endpoint would send the tunnel into itself."""
    parts: list[Any] = [prefix]
    for endpoint in endpoints:
        for part in [each for each in parts if endpoint in each]:
            parts.remove(part)
            parts += part.address_exclude(ip_network(endpoint))
    return parts


def _by_sources(site: Site, version: int) -> dict[str | None, list[Prefix]]:
    """The prefixes to route for each list of sources, and under None for all packets.

    Packets from other sources then leave as they always did.
    """
    by_sources = defaultdict(list)
    for prefix, flows in site.prefixes.carried.items():
        if prefix.version == version:
            lists = dict.fromkeys(flow.sources for flow in flows)
            # A default route for all is only for the node's prefixes, and sources may be others.
            for sources in [None] if None in lists and prefix.prefixlen else lists:
                by_sources[sources].append(prefix)
    return by_sources


def _from(sources: Iterable[Prefix]) -> Iterator[str]:
    """A rule with no source would stand for any other when it is added or deleted."""
    for source in sources:
        for part in [source] if source.prefixlen else source.subnets():
            yield f"from {part}"


def _longest_first(lookups: Collection[Lookup], priority: int) -> list[str]:
    """The longest prefix wins, in the main table or in the agent's. A tie goes to the agent.

    A rule can only pass over routes up to some length, so the tables take turns at each length.
    """
    rules = []
    lengths = sorted({length for each in lookups for length in each.lengths}, reverse=True)
    for length in lengths:
        having = [each for each in lookups if length in each.lengths]
        turns = [(each.selector, MAIN_TABLE, length) for each in having]
        if length != lengths[-1]:
            turns += [(each.selector, each.table, length - 1) for each in having]
        rules += [
            f"priority {priority} {selector} table {table} suppress_prefixlength {too_short}"
            for selector, table, too_short in turns
        ]
    return rules + [f"priority {priority + 1} {it.selector} table {it.table}" for it in lookups]


def _to_append(has: list[str], wants: list[str]) -> Iterator[str]:
    """The rules that are missing or out of turn. The kernel puts each last in its priority."""
    places = {rule: place for place, rule in enumerate(has)}
    reached: dict[str, float] = {}
    for rule in wants:
        priority, place = rule.split()[1], places.get(rule, inf)
        if "suppress_prefixlength" in rule:  # The order of the others makes no difference.
            if place < reached.get(priority, 0):
                place = inf
            reached[priority] = place
        if place == inf:
            yield rule


def _spare_tunnels(site: Site, sources: Collection[Prefix]) -> list[str]:
    return [
        f"priority {FIRST_PRIORITY} from {ip_network(tunnel.near)} to {ip_network(tunnel.far)}"
        f" goto {LAST_PRIORITY}"
        for tunnel in site.tunnels.values()
        if any(tunnel.near in each for each in sources)
    ]


def _exemptions(
    site: Site, around: Surroundings, brokers: Iterable[Address], version: int
) -> list[str]:
    """WireGuard's own packets, and those to an outside broker, leave as they always did."""
    first, last = FIRST_PRIORITY, LAST_PRIORITY
    rules = [f"priority {last} nop"]
    for port in sorted(around.wireguard_ports):
        rules.append(f"priority {first} ipproto 17 sport {port} goto {last}")
    for broker in brokers:
        if broker.version == version and not (broker.is_loopback or site.prefixes.is_owned(broker)):
            rules.append(f"priority {first} to {ip_network(broker)} iif lo table {MAIN_TABLE}")
    return rules


def _rule(listed: Mapping[str, Any]) -> str:
    """As `wanted` writes it."""
    words = [f"priority {listed['priority']}"]
    for key, word in (("src", "from"), ("dst", "to")):
        if listed.get(key, "all") != "all":
            length = f"/{listed[f'{key}len']}" if f"{key}len" in listed else ""
            words.append(f"{word} {ip_network(listed[key] + length)}")
    for key in ("iif", "ipproto", "sport", "table", "goto"):
        if key in listed:
            words.append(f"{key} {str(listed[key]).removeprefix('ipproto-')}")
    if "suppress_prefixlen" in listed:
        words.append(f"suppress_prefixlength {listed['suppress_prefixlen']}")
    if "nop" in listed:
        words.append("nop")
    return " ".join([*words, f"protocol {listed['protocol']}"])
