"""The two nftables tables: the one that forwards packets, and the one that guards the tunnels.

The source writes a packet's whole path into its frame. Each node on the way reads the first label,
shifts it out and sends the frame on, so no loop can form, and a reroute changes only the source.

Only numbers, parsed addresses and names made of numbers go into these rules, and the name of a
WireGuard interface once the core has found it plain.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby

from router.agent.core.desired import BUCKETS, DesiredState, NextHop, Setup
from router.agent.core.flow_rates import counter_of
from router.agent.core.numbers import number_of
from router.agent.core.site import Site, Tunnel
from router.agent.linux import classes
from router.agent.linux.names import INNER_DEVICE, OUTER_DEVICE, OUTER_MAC, PORT
from router.agent.linux.nftables import Chain, Hook, VerdictMap, WantedTable, one_of
from router.network.model import Prefix
from router.protocol import frames
from router.protocol.config import FlowConfig

HEADER_BYTES = {4: 40, 6: 60}
"""Of IP and TCP."""
LEAST_MSS_BYTES = 536
IP = {4: "ip", 6: "ip6"}

Indexes = frozenset[tuple[str, str]]
"""Each device that exists, and its index. A rule that named a device would fail if it went."""


def forwarding_table(
    desired: DesiredState, indexes: Indexes, broker_port: int | None = None
) -> WantedTable:
    """It leaves out what needs a device that is not there."""
    fixed, index_of = _fixed_part(desired.setup, indexes, broker_port), dict(indexes)
    chains = dict(fixed.chains)
    names = _flow_names(desired.setup.site)
    for flow in desired.setup.site.flows:
        (chain, counter), next_hops = names[flow.name], desired.flows.get(flow.name)
        chains[chain] = None if next_hops is None else _flow(flow, counter, next_hops, index_of)
    return WantedTable(chains, fixed.maps, fixed.counters, fixed.sets)


@lru_cache(maxsize=1)
def filter_table(setup: Setup) -> WantedTable:
    """What keeps strangers out of the tunnels, and the tunnels out of the open."""
    groups: dict[tuple[int, str | None], list[Tunnel]] = defaultdict(list)
    for device in setup.devices.values():
        groups[device.tunnel.far.version, device.wireguard].append(device.tunnel)
    admit, guard = [], []
    for (version, wireguard), tunnels in groups.items():
        ip = IP[version]
        ends = one_of(f"{each.far} . {each.near} . {each.vni}" for each in tunnels)
        rule = f"{ip} saddr . {ip} daddr . @th,96,24 {ends} fib saddr . iif oif exists accept"
        if wireguard:
            admit.append(f'iifname "{wireguard}" {rule}')
            far = one_of(dict.fromkeys(each.far for each in tunnels))
            guard.append(f'{ip} daddr {far} oifname != "{wireguard}" drop')
        else:
            admit.append(rule)
    outer = f'"{OUTER_DEVICE}"'
    hooked = {
        "input": f"udp dport {PORT} goto tunnels",
        "output": f"udp dport {PORT} goto guard",
        # What has come out of the overlay never goes back in, so two exits cannot make a loop.
        "forward": f"iifname {outer} oifname {outer} drop",
        "prerouting": f"iifname {outer} goto clamp",
        "postrouting": f"oifname {outer} goto clamp",
    }
    chains = {
        "tunnels": Chain((*admit, "drop")),
        "guard": Chain(tuple(guard)),
        "clamp": _clamp(setup.mtus.whole),
    }
    for hook, rule in hooked.items():
        chains[hook] = Chain((rule,), Hook(f"type filter hook {hook} priority -10", "accept"))
    return WantedTable(chains)


def _clamp(mtu: int | None) -> Chain:
    if mtu is None:
        return Chain(())
    rules = []
    for version, header_bytes in HEADER_BYTES.items():
        most = max(LEAST_MSS_BYTES, mtu - header_bytes)
        syn = f"meta nfproto ipv{version} tcp flags & syn == syn"
        rules.append(f"{syn} tcp option maxseg size > {most} tcp option maxseg size set {most}")
    return Chain(tuple(rules))


def _flow_chain(flow: FlowConfig) -> str:
    """Rules that are left as they are must not lead to an exit that the flow no longer has."""
    return f"flow_{number_of(flow.name, flow.exits):x}"


@lru_cache(maxsize=1)
def _flow_names(site: Site) -> dict[str, tuple[str, str]]:
    """Of each flow's chain and counter. A failover must not wait for them to be hashed."""
    return {flow.name: (_flow_chain(flow), counter_of(flow.name)) for flow in site.flows}


def _flow(
    flow: FlowConfig, counter: str, next_hops: Sequence[NextHop], index_of: Mapping[str, str]
) -> Chain:
    """The counter is an object of its own, so it outlives the rules that a reroute replaces."""
    voice = f" {classes.MARKER} set {frames.VOICE_MARKER}" if flow.is_voice else ""
    rules = [f'counter name "{counter}"{voice} jump prioritise']
    for device, header, buckets in next_hops:
        if device in index_of:
            match = f"symhash mod {BUCKETS} {one_of(_ranges(buckets))} " if buckets else ""
            rules.append(f"{match}{_write(header)} fwd to {index_of[device]}")
    return Chain((*rules, "drop"))


def _write(header: bytes) -> str:
    """It spares the marker if it can."""
    if frames.used_bytes(header) < frames.PATH_BYTES:
        header = header[:-1]
    rest = header[6:]
    return f"ether daddr set {header[:6].hex(':')} @ll,48,{8 * len(rest)} set 0x{rest.hex()}"


def _pass_on(label: int, index: str) -> Chain:
    """It shifts the label out, and fills in with zeros up to any marker."""
    bits = 8 * frames.label_bytes(label)
    rest = 8 * frames.PATH_BYTES - bits
    up_to_marker = f" @ll,{rest},{bits - 8} set 0" if bits > 8 else ""
    return Chain(
        (
            f"@ll,0,{rest} set @ll,{bits},{rest}{up_to_marker}",
            f"{classes.IS_MARKED} fwd to {index}",
            f"{classes.MARKER} set 0 fwd to {index}",
        )
    )


@lru_cache(maxsize=1)
def _fixed_part(setup: Setup, indexes: Indexes, broker_port: int | None) -> WantedTable:
    site, index_of = setup.site, dict(indexes)
    lookups = _prefix_lookups(site)
    chains = {**lookups.chains, "prioritise": classes.PRIORITISE}
    onward: dict[int, list[str]] = defaultdict(list)
    for device in setup.devices.values():
        if index := index_of.get(device.name):
            chains[f"from_{device.name.replace('-', '_')}"] = _arrival(device.name, index)
            if site.carries_transit:
                bits = 8 * frames.label_bytes(device.label)
                chains[f"label_{device.label}"] = _pass_on(device.label, index)
                onward[bits].append(f"{device.label} : goto label_{device.label}")
    chains["data"] = Chain(
        (
            f"@ll,0,{8 + 8 * frames.TAG_BYTES} {{ 0, {site.exit.tag} }} goto deliver",
            "jump prioritise",
            *(f"@ll,0,{bits} vmap {one_of(entries)}" for bits, entries in onward.items()),
        )
    )
    chains["to_host"] = Chain(())
    if index := index_of.get(INNER_DEVICE):
        # Through the veth, so that replies leave by the interface that requests came in on.
        chains["to_host"] = Chain((f"ether daddr set {OUTER_MAC} fwd to {index}",))
        chains["classify"] = Chain(("goto from_host",), _ingress(INNER_DEVICE, index))
    chains["from_host"] = Chain((*classes.marking(broker_port), "goto by_destination"))
    counters = frozenset(counter for _, counter in _flow_names(site).values())
    return WantedTable(chains, lookups.maps, counters, classes.SETS)


def _arrival(device: str, index: str) -> Chain:
    echo = (
        f"@nh,0,8 set {frames.ECHO}"
        f" @nh,{frames.COUNT_OFFSET_BITS},32 set numgen inc mod {2**32 - 1}"
        # VXLAN drops a frame that comes back with the receiver's own address as its source.
        " ether saddr set 00:00:00:00:00:00"
    )
    rules = (
        "ether type { ip, ip6 } goto data",
        f"ether type {frames.PROBE_TYPE} @nh,0,8 {frames.PROBE} {echo} fwd to {index}",
        f"ether type {frames.PROBE_TYPE} @nh,0,8 {frames.ECHO} {classes.RENEW_LEASE}",
        f"ether type {{ {frames.PROBE_TYPE}, {frames.NOTICE_TYPE} }} accept",
    )
    return Chain(rules, _ingress(device, index))


def _ingress(device: str, index: str) -> Hook:
    return Hook(f'type filter hook ingress device "{device}" priority 0', "drop", index)


@lru_cache(maxsize=1)
def _prefix_lookups(site: Site) -> WantedTable:
    """Which flow a packet from the host belongs to, and whether one that arrives is delivered."""
    chains: dict[str, Chain] = {}
    verdicts: dict[tuple[int, tuple[FlowConfig, ...]], str] = {}
    carried = {}
    for prefix, flows in site.prefixes.carried.items():
        group = prefix.version, flows
        if group not in verdicts:
            rules = tuple(_selection(flow, prefix.version) for flow in flows)
            name = f"to_{number_of(*rules):x}"
            chains[name], verdicts[group] = Chain(rules), f"jump {name}"
        carried[prefix] = verdicts[group]
    chains["by_destination"], to_flows = _longest_match("carried", carried)
    delivered = dict.fromkeys(site.exit.prefixes, "goto to_host")
    chains["deliver"], to_host = _longest_match("delivered", delivered)
    return WantedTable(chains, to_flows | to_host)


def _selection(flow: FlowConfig, version: int) -> str:
    """A flow with no rules yet is passed over."""
    marks = f"{IP[version]} dscp {one_of(flow.dscp)} " if flow.dscp else ""
    return f"{marks}jump {_flow_chain(flow)}"


def _longest_match(
    name: str, verdicts: Mapping[Prefix, str]
) -> tuple[Chain, dict[str, VerdictMap]]:
    """A hash map for each length. nft reads all of an interval set back before every change."""
    by_length: dict[tuple[int, int], dict[Prefix, str]] = defaultdict(dict)
    for prefix, verdict in verdicts.items():
        by_length[prefix.prefixlen, prefix.version][prefix] = verdict
    rules, maps = [], {}
    for length, version in sorted(by_length, reverse=True):
        alike, map_name = by_length[length, version], f"{name}_v{version}_{length}"
        rules.append(f"{IP[version]} daddr & {next(iter(alike)).netmask} vmap @{map_name}")
        entries = {str(prefix.network_address): verdict for prefix, verdict in alike.items()}
        maps[map_name] = VerdictMap(f"ipv{version}_addr", entries)
    return Chain(tuple(rules)), maps


def _ranges(numbers: Sequence[int]) -> Iterable[str]:
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])
