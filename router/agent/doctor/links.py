"""Judging what the node's links run over: their addresses, port, MTUs and uplinks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from router.agent.core.desired import LEAST_MTU, TUNNEL_BYTES, Underlay
from router.agent.core.site import Site, Tunnel
from router.agent.doctor.facts import Host, Route
from router.agent.doctor.findings import Finding
from router.agent.doctor.forwarding import STRICT
from router.agent.linux.names import OUTER_DEVICE, PORT
from router.protocol.wording import first_few

WIREGUARD_BYTES = {4: 60, 6: 80}


def port(host: Host) -> Iterator[Finding]:
    """The kernel holds it for the agent for as long as any tunnel is up."""
    own = (name for name, each in host.interfaces.items() if each.is_own and each.is_up)
    if host.is_port_bound and not any(name.startswith("hr") for name in own):
        what = f"another program has UDP port {PORT}, which the tunnels need"
        cure = f"find it with ss -ulpn sport = :{PORT}, and give it another port"
        yield Finding("problem", "port", what, cure)


def judge(site: Site, host: Host) -> Iterator[Finding]:
    ways = {it: way for it in site.tunnels.values() if (way := host.underlays.get(it.ends))}
    yield from _unusable(site, host, ways)
    yield from _mtus(host, ways)
    yield from _wrong_uplinks(host, ways)
    yield from _shared_uplinks(host, ways)


def _unusable(site: Site, host: Host, ways: dict[Tunnel, Underlay]) -> Iterator[Finding]:
    """One link may just be unplugged."""
    unusable, holders = [each for each, way in ways.items() if not way.interface], host.holders()
    if not unusable:
        return
    first = unusable[0]
    if first.near in holders:
        cause, cure = f"no route to {first.far}", "bring up the interface that leads there"
    else:
        cause = f"no address {first.near}"
        cure = f"bring up the interface that has it, and check that this is the node {site.node}"
    what = f"{_names(unusable)} cannot be used, since the host has {cause}"
    yield Finding("problem" if len(unusable) == len(ways) else "advice", "links", what, cure)


def _mtus(host: Host, ways: dict[Tunnel, Underlay]) -> Iterator[Finding]:
    """These cost fragments. The core reports an MTU that loses packets for certain."""
    version = min((each.version for each in host.vpn_endpoints), default=4)
    least, found = LEAST_MTU[4] + TUNNEL_BYTES[4], []
    for tunnel, way in ways.items():
        name, mtu, uplink = way.interface, way.mtu, way.uplink
        if tunnel.far.version == 4 and 0 < mtu < least:
            what = f"the links over {name} have an MTU of {mtu}, so even TCP crosses in fragments"
            found.append(Finding("advice", "mtu", what, f"raise it to {least} or more"))
        if way.is_wireguard and uplink and (outer := host.interfaces.get(uplink.interface)):
            most = outer.mtu - WIREGUARD_BYTES[version]
            if mtu > most:
                what = (
                    f"{name} has an MTU of {mtu}, but {uplink.interface} has room for {most},"
                    " so large packets leave as fragments, which many networks drop"
                )
                cure = f"run ip link set {name} mtu {most}, and set MTU = {most} in its file"
                found.append(Finding("advice", "mtu", what, cure))
    yield from dict.fromkeys(found)


def _wrong_uplinks(host: Host, ways: dict[Tunnel, Underlay]) -> Iterator[Finding]:
    """A link that has the address of one uplink, and leaves by another."""
    holders, defaults = host.holders(), _default_routes(host)
    astray = defaultdict(list)
    for tunnel, way in ways.items():
        holder = holders.get(tunnel.near, "")
        is_astray = way.interface not in (None, holder, OUTER_DEVICE) and not way.is_wireguard
        if is_astray and (route := defaults.get((holder, tunnel.near.version))):
            astray[tunnel.near, route, way.interface].append(tunnel)
    for (near, route, taken), tunnels in astray.items():
        ip, via = "ip" if near.version == 4 else "ip -6", route.gateway and f" via {route.gateway}"
        table = _free_table(host, route.device)
        what = f"{_names(tunnels)} has the address of {route.device}, but leaves by {taken}"
        cure = (
            f"run {ip} route add default{via or ''} dev {route.device} table {table}"
            f" && {ip} rule add from {near} table {table}"
        )
        if near.version == 4 and host.interfaces[route.device].rp_filter == STRICT:
            what += f", and rp_filter drops what comes back on {route.device}"
            yield Finding("problem", "rp_filter", what, cure)
        else:
            yield Finding("advice", "uplinks", f"{what}, and so shares that uplink's fate", cure)


def _shared_uplinks(host: Host, ways: dict[Tunnel, Underlay]) -> Iterator[Finding]:
    """Parallel links may rightly share a node's only uplink, since the far node may have two."""
    uplinks = {device for device, _ in _default_routes(host)}
    uplinks -= {way.interface for way in ways.values() if way.is_wireguard}
    parallel = defaultdict(list)
    for tunnel, way in ways.items():
        if way.uplink:
            parallel[tunnel.key.dst].append((tunnel, way, way.uplink.interface))
    sharing: dict[tuple[str, str | None], list[Tunnel]] = defaultdict(list)
    for links in parallel.values():
        used = {uplink for *_, uplink in links}
        wireguards = {way.interface for _, way, _ in links if way.is_wireguard}
        if len(used) == 1 and len(wireguards) > 1 and used < uplinks:
            sharing[used.pop(), max(wireguards, key=str)] += [tunnel for tunnel, *_ in links]
    for (uplink, wireguard), tunnels in sharing.items():
        spare = min(uplinks - {uplink})
        table = _free_table(host, spare)
        gateways = (it.gateway for (name, _), it in _default_routes(host).items() if name == spare)
        via = next((f" via {each}" for each in gateways if each), "")
        yield Finding(
            "advice",
            "uplinks",
            f"{_names(tunnels)} all leave by {uplink}, so they fail together while {spare} is idle",
            f"run ip route add default{via} dev {spare} table {table} && ip rule add fwmark"
            f" {table} table {table}, set FwMark = {table} for {wireguard}, and restart it",
        )


def _default_routes(host: Host) -> dict[tuple[str, int], Route]:
    """By interface and IP version."""
    defaults = (it for it in host.routes if it.kind == "unicast" and not it.prefix.prefixlen)
    return {(it.device, it.prefix.version): it for it in defaults if it.device in host.interfaces}


def _free_table(host: Host, interface: str) -> int:
    """Another for each interface, so that two cures can be applied together."""
    used = {each.table for each in host.routes} | {each.table for each in host.rules}
    table = 1000 + list(host.interfaces).index(interface)
    while table in used:
        table += len(host.interfaces)
    return table


def _names(tunnels: Sequence[Tunnel]) -> str:
    return first_few([str(each.key) for each in tunnels])
