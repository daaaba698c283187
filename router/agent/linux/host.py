"""Observing the host: its interfaces and addresses, and how it reaches each neighbour."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from router.agent.core.desired import Underlay, Uplink
from router.agent.core.site import Tunnel
from router.agent.linux.names import METRIC
from router.agent.linux.programs import Listing, Programs
from router.network.model import Address, Prefix

USERSPACE_WIREGUARD = Path("/var/run/wireguard")


class WireGuard(NamedTuple):
    port: int
    mark: int
    endpoints: Mapping[Prefix, Address]
    """Of the peer that has each allowed prefix."""

    def endpoint_for(self, far: Address) -> Address | None:
        lengths = range(far.max_prefixlen, -1, -1)
        prefixes = (ip_network((far, length), strict=False) for length in lengths)
        return next((self.endpoints[each] for each in prefixes if each in self.endpoints), None)


@dataclass(frozen=True)
class Surroundings:
    """What the agent's routes must fit in with."""

    addresses: tuple[Address, ...]
    has_ipv6: bool
    wireguard_ports: frozenset[int]
    wireguard_endpoints: frozenset[Address]
    bypasses: frozenset[Prefix]
    """What others route straight into the tunnels' WireGuard, at a metric that beats `METRIC`."""


class Observation(NamedTuple):
    links: Listing
    underlays: dict[str, Underlay]
    surroundings: Surroundings


def observe(programs: Programs, tunnels: Collection[Tunnel]) -> Observation:
    links = list_links(programs)
    mtus = {link["ifname"]: link["mtu"] for link in links}
    wireguards = dict(_wireguards(programs, links))
    ways = _ways(programs, (f"{tunnel.far} from {tunnel.near}" for tunnel in tunnels), "from")
    underlays = dict.fromkeys((tunnel.ends for tunnel in tunnels), Underlay())
    to_endpoints: dict[str, dict[str, Address]] = {name: {} for name in wireguards}
    for tunnel in tunnels:
        if way := ways.get((tunnel.far, tunnel.near)):
            name = way["dev"]
            # The kernel may have learned a path's MTU, or a route may set one.
            mtu = way.get("metrics", [{}])[0].get("mtu") or mtus.get(name, 0)
            if name not in wireguards:
                underlays[tunnel.ends] = Underlay(name, mtu, uplink=Uplink(name))
                continue
            underlays[tunnel.ends] = Underlay(name, mtu, is_wireguard=True)
            if endpoint := wireguards[name].endpoint_for(tunnel.far):
                to_endpoints[name][tunnel.ends] = endpoint
    for name, endpoints in to_endpoints.items():
        questions = (f"{each} mark {wireguards[name].mark}" for each in set(endpoints.values()))
        ways = _ways(programs, questions)
        for ends, endpoint in endpoints.items():
            if way := ways.get((endpoint,)):
                underlays[ends] = underlays[ends]._replace(uplink=Uplink(way["dev"]))

    in_use = {each.interface for each in underlays.values() if each.interface in wireguards}
    surroundings = Surroundings(
        tuple(_addresses(links)),
        _setting("ipv6/conf/default/disable_ipv6") == "0",
        frozenset(each.port for each in wireguards.values() if each.port),
        frozenset(peer for each in wireguards.values() for peer in each.endpoints.values()),
        frozenset(prefix for name in in_use if name for prefix in _bypasses(programs, name)),
    )
    return Observation(links, underlays, surroundings)


def list_links(programs: Programs) -> Listing:
    return programs.listing("-details", "address")


def _ways(
    programs: Programs, questions: Iterable[str], *more_keys: str
) -> dict[tuple[Address, ...], dict[str, Any]]:
    """The answers of `ip route get`, by destination. One with no route has none."""
    batch = "".join(f"route get {question}\n" for question in questions)
    answers = programs.read("ip", "-json", "-force", "-batch", "-", text=batch) if batch else ""
    ways = (way for line in answers.splitlines() for way in json.loads(line))
    return {tuple(ip_address(way[key]) for key in ("dst", *more_keys)): way for way in ways}


def _wireguards(programs: Programs, links: Listing) -> Iterator[tuple[str, WireGuard]]:
    for link in links:
        name, kind = link["ifname"], link.get("linkinfo", {}).get("info_kind")
        has_socket = kind == "tun" and (USERSPACE_WIREGUARD / f"{name}.sock").exists()
        if kind != "wireguard" and not has_socket:
            continue
        rows = [line.split("\t") for line in programs.read("wg", "show", name, "dump").splitlines()]
        if rows:
            yield name, _wireguard(rows)
        elif kind == "wireguard":  # A socket that nothing answers on was left, and proves nothing.
            yield name, WireGuard(0, 0, {})


def _wireguard(rows: list[list[str]]) -> WireGuard:
    """The first row of a dump is the interface's, and each of the others a peer's."""
    port, mark = rows[0][2:4]
    endpoints: dict[Prefix, Address] = {}
    for _, _, endpoint, allowed, *_ in rows[1:]:
        if "(none)" not in (endpoint, allowed):
            address = ip_address(endpoint.rpartition(":")[0].strip("[]").partition("%")[0])
            endpoints |= dict.fromkeys(map(ip_network, allowed.split(",")), address)
    return WireGuard(int(port), 0 if mark == "off" else int(mark, 16), endpoints)


def _addresses(links: Listing) -> Iterator[Address]:
    for link in links:
        for address in link["addr_info"]:
            if "local" in address and not address.get("tentative"):
                yield ip_address(address["local"])


def _bypasses(programs: Programs, interface: str) -> Iterator[Prefix]:
    for family in ("-4", "-6"):
        for route in programs.listing(family, "route", "show", "dev", interface):
            if route["dst"] != "default" and route.get("metric", 0) <= METRIC:
                yield ip_network(route["dst"])


def _setting(name: str) -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/net", name).read_text().strip()
    return None
