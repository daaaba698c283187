"""The routes and policy rules that lead the host's packets into the overlay."""

from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_network
from typing import Any, NamedTuple

from router.agent.core.desired import LEAST_MTU
from router.agent.core.site import Site
from router.agent.linux.host import Surroundings
from router.agent.linux.names import METRIC, OUTER_DEVICE, PROTOCOL
from router.agent.linux.programs import Programs
from router.network.model import Address, Prefix

MAIN_TABLE, DEFAULTS_TABLE, FIRST_PRIORITY = 254, 9478, 32700
EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}


class RouteSettings(NamedTuple):
    source: str | None
    mtu: int | None


class Routing(NamedTuple):
    """For one IP version. Each route and rule is written as `ip` takes it."""

    routes: Mapping[str, RouteSettings]
    rules: list[str]


NO_ROUTING = Routing({}, [])


def observe(programs: Programs, version: int) -> Routing:
    """Only what is the agent's own."""
    family, routes = f"-{version}", {}
    for each in programs.listing(family, "route", "show", "table", "all", "proto", str(PROTOCOL)):
        prefix = EVERYWHERE[version] if each["dst"] == "default" else str(ip_network(each["dst"]))
        mtu = each.get("metrics", [{}])[0].get("mtu")
        routes[_route(prefix, each.get("table", MAIN_TABLE))] = RouteSettings(
            each.get("prefsrc"), mtu
        )
    rules = programs.listing(family, "rule")
    return Routing(routes, [_rule(each) for each in rules if each.get("protocol") == str(PROTOCOL)])


def wanted(
    site: Site, around: Surroundings, brokers: Iterable[Address], mtu: int | None, version: int
) -> Routing:
    prefixes = [prefix for prefix in site.prefixes.carried if prefix.version == version]
    # `wg-quick` routes each of a peer's AllowedIPs. Two halves win, and leave its route as it is.
    bypassed = around.bypasses.intersection(prefixes)
    halves = [half for prefix in bypassed for half in prefix.subnets()]
    settings = RouteSettings(
        _own_address(site, around, version), max(mtu, LEAST_MTU[version]) if mtu else None
    )
    routes, rules = {}, []
    for prefix in prefixes + halves:
        if prefix.prefixlen == 0:
            routes[_route(str(prefix), DEFAULTS_TABLE)] = settings
            rules = _default_rules(site, around, brokers, version)
        else:
            for part in _without(prefix, around.wireguard_endpoints):
                routes[_route(str(part), MAIN_TABLE)] = settings
    return Routing(routes, rules)


def commands(has: Routing, wants: Routing) -> list[str]:
    """New routes go in before old ones come out, so that no packet goes astray."""
    lines = []
    for route, settings in wants.routes.items():
        if has.routes.get(route) != settings:
            source = f" src {settings.source}" if settings.source else ""
            mtu = f" mtu lock {settings.mtu}" if settings.mtu else ""
            lines.append(f"route replace {route}{source}{mtu}")
    mark = f"protocol {PROTOCOL}"
    lines += [f"rule add {rule} {mark}" for rule in wants.rules if rule not in has.rules]
    lines += [f"rule delete {rule} {mark}" for rule in has.rules if rule not in wants.rules]
    return lines + [f"route delete {route}" for route in has.routes if route not in wants.routes]


def cautions(site: Site, around: Surroundings) -> Iterator[str]:
    """What is installed, but will not carry all that it should."""
    for prefix in around.bypasses:
        if prefix.num_addresses == 1 and prefix in site.prefixes.carried:
            yield f"{prefix} goes straight through WireGuard; take it out of the peer's AllowedIPs"
    if not around.has_ipv6 and any(prefix.version == 6 for prefix in site.exit.prefixes):
        yield "IPv6 is not carried; set net.ipv6.conf.all.disable_ipv6=0"


def _route(prefix: str, table: int | str) -> str:
    return f"{prefix} dev {OUTER_DEVICE} table {table} protocol {PROTOCOL} metric {METRIC}"


def _own_address(site: Site, around: Surroundings, version: int) -> str | None:
    """What the node's own packets are sent from, so that their replies come back this way."""
    own = [each for each in site.prefixes.own if each.version == version and each.prefixlen]
    for address in around.addresses:
        if address.version == version and any(address in prefix for prefix in own):
            return str(address)
    return None


def _without(prefix: Prefix, endpoints: Iterable[Address]) -> list[Prefix]:
    """A route that held a WireGuard peer's endpoint would send the tunnel into itself."""
    parts: list[Any] = [prefix]
    for endpoint in endpoints:
        for part in [each for each in parts if endpoint in each]:
            parts.remove(part)
            parts += part.address_exclude(ip_network(endpoint))
    return parts


def _default_rules(
    site: Site, around: Surroundings, brokers: Iterable[Address], version: int
) -> list[str]:
    """A default route is for the node's prefixes, and for its own sockets that are not yet bound.

    So the tunnels, and replies from the node's other addresses, leave as they always did. So does
    whatever has a more specific route, WireGuard's own packets, and the way to an outside broker.
    """
    first, last = FIRST_PRIORITY, FIRST_PRIORITY + 6

    def take(selector: str, priority: int) -> list[str]:
        return [
            f"priority {priority} {selector} table {MAIN_TABLE} suppress_prefixlength 0",
            f"priority {priority + 1} {selector} table {DEFAULTS_TABLE}",
        ]

    rules = [f"priority {last} nop"]
    for port in sorted(around.wireguard_ports):
        rules.append(f"priority {first} ipproto 17 sport {port} goto {last}")
    for broker in brokers:
        if broker.version == version and not (broker.is_loopback or site.prefixes.is_owned(broker)):
            rules.append(f"priority {first} to {ip_network(broker)} iif lo table {MAIN_TABLE}")
    for prefix in site.prefixes.own:
        if prefix.version == version and prefix.prefixlen:
            rules += take(f"from {prefix}", first + 1)
    if version == 4:
        return rules + take("from 0.0.0.0/32 iif lo", first + 4)
    # No IPv6 rule matches a missing source, so every other source is sent past.
    rules += [f"priority {first + 3} from {half} goto {last}" for half in ("::/1", "8000::/1")]
    return rules + take("iif lo", first + 4)


def _rule(listed: Mapping[str, Any]) -> str:
    """As `_default_rules` writes it."""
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
    return " ".join(words)
