"""The nftables rules that forward packets.

The source writes a packet's whole path into its frame. Each node on the way reads the first label,
shifts it out and sends the frame on, so no loop can form, and a reroute changes only the source.

Only numbers, parsed addresses and names made of numbers go into these scripts, and the name of a
WireGuard interface once `is_plain` has passed it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import collapse_addresses
from itertools import groupby
from typing import Any, NamedTuple

from router.agent.paths import BUCKETS
from router.agent.site import Site, Tunnel, number_of
from router.network.model import Prefix
from router.protocol import frames

TABLE = "hindsight"
PORT = 9479
OUTER_DEVICE, INNER_DEVICE = "hindsight0", "hindsight1"
"""A veth pair. The node's routes lead into the outer end, and deliveries come out of it."""
OUTER_MAC = "02:48:52:00:00:01"
HEADER_BYTES = {4: 40, 6: 60}
"""Of IP and TCP."""


@dataclass(frozen=True)
class Device:
    """A tunnel as the kernel has it."""

    tunnel: Tunnel
    label: int
    mtu: int
    """Of the packets that it carries whole, or 0 while its far end is out of reach."""
    wireguard: str | None
    """The interface that its packets must keep to."""

    @cached_property
    def name(self) -> str:
        return f"hr{self.label:x}-{self.tunnel.vni:06x}"


class Share(NamedTuple):
    device: str
    header: bytes
    buckets: Sequence[int]
    """Empty for all."""


Chains = dict[str, list[str] | None]
"""The rules of each chain. None leaves a chain's rules as they are."""


def flow_chain(name: str) -> str:
    return f"flow_{number_of(name):x}"


def flow_rules(shares: Sequence[Share]) -> list[str]:
    rules = []
    for share in shares:
        match = f"symhash mod {BUCKETS} {_set(_ranges(share.buckets))} " if share.buckets else ""
        first, second = share.header[:6].hex(":"), share.header[6:].hex(":")
        rules.append(
            f'{match}ether daddr set {first} ether saddr set {second} fwd to "{share.device}"'
        )
    return [*rules, "drop"]


def flows_script(chains: Chains) -> str:
    """Replaces these chains' rules in one step."""
    return _script("netdev", chains, {}, ())


def forwarding_script(
    site: Site, devices: Sequence[Device], flows: Chains, existing: Collection[str]
) -> str:
    """The whole table, in one step. `existing` are the chains that the kernel has now."""
    hooks = {f"from_{device.name.replace('-', '_')}": device.name for device in devices}
    chains: Chains = {"deliver": _delivery(site.delivered), **flows}
    chains["onward"] = _transit(devices, chains) if site.node.transit else []
    echo = (
        f"@nh,0,8 set {frames.ECHO}"
        f" @nh,{frames.COUNT_OFFSET_BITS},32 set numgen inc mod {2**32 - 1}"
        # VXLAN drops a frame that comes back with the receiver's own address as its source.
        " ether saddr set 00:00:00:00:00:00"
    )
    for chain, device in hooks.items():
        chains[chain] = [
            "ether type { ip, ip6 } goto data",
            f'ether type {frames.PROBE_TYPE} @nh,0,8 {frames.PROBE} {echo} fwd to "{device}"',
            f"ether type {{ {frames.PROBE_TYPE}, {frames.NOTICE_TYPE} }} accept",
        ]
    chains["data"] = ["@ll,0,8 0 goto deliver", "goto onward"]
    chains["classify"] = _classification(site, chains)
    hooks["classify"] = INNER_DEVICE
    headers = {
        chain: f'type filter hook ingress device "{device}" priority 0; policy drop;'
        for chain, device in hooks.items()
    }
    return _script("netdev", chains, headers, existing)


def filter_script(devices: Sequence[Device], least_mtu: int | None) -> str:
    """What keeps strangers out of the tunnels, and the tunnels out of the open."""
    groups: dict[tuple[int, str | None], list[Tunnel]] = defaultdict(list)
    for device in devices:
        groups[device.tunnel.far.version, device.wireguard].append(device.tunnel)
    admit, guard, clamp = [], [], []
    for (version, wireguard), tunnels in groups.items():
        ip, on_it = _family(version), f'iifname "{wireguard}" ' if wireguard else ""
        ends = _set(f"{each.far} . {each.near} . {each.vni}" for each in tunnels)
        admit.append(
            f"{on_it}{ip} saddr . {ip} daddr . @th,96,24 {ends} fib saddr . iif oif exists accept"
        )
        if wireguard:
            far = _set({each.far for each in tunnels})
            guard.append(f'udp dport {PORT} {ip} daddr {far} oifname != "{wireguard}" drop')
    for version, header_bytes in HEADER_BYTES.items() if least_mtu else ():
        most = max(536, (least_mtu or 0) - header_bytes)
        syn = f"meta nfproto ipv{version} tcp flags & syn == syn"
        clamp.append(f"{syn} tcp option maxseg size > {most} tcp option maxseg size set {most}")
    outer = f'"{OUTER_DEVICE}"'
    chains: Chains = {
        "tunnels": [*admit, "drop"],
        "clamp": clamp,
        "input": [f"udp dport {PORT} goto tunnels"],
        "output": guard,
        # What has come out of the overlay never goes back in, so two exits cannot make a loop.
        "forward": [f"iifname {outer} oifname {outer} drop"],
        "prerouting": [f"iifname {outer} goto clamp"],
        "postrouting": [f"oifname {outer} goto clamp"],
    }
    headers = {hook: f"type filter hook {hook} priority -10;" for hook in list(chains)[2:]}
    return _script("inet", chains, headers, ())


def removal_script() -> str:
    """Adding a table first makes deleting it succeed whether or not it was there."""
    return "".join(
        f"{verb} table {family} {TABLE}\n"
        for family in ("netdev", "inet")
        for verb in ("add", "delete")
    )


def _delivery(prefixes: Collection[Prefix]) -> list[str]:
    """Through the veth, so that replies leave by the interface that requests came in on."""
    rules = []
    for version in (4, 6):
        if own := list[Any](each for each in prefixes if each.version == version):
            to_host = f'ether daddr set {OUTER_MAC} fwd to "{INNER_DEVICE}"'
            rules.append(f"{_family(version)} daddr {_set(collapse_addresses(own))} {to_host}")
    return rules


def _transit(devices: Sequence[Device], chains: Chains) -> list[str]:
    """Adds a chain for each link to `chains`, and returns the rules that choose among them."""
    by_bits: dict[int, list[str]] = defaultdict(list)
    for device in devices:
        bits = 8 if device.label in frames.SHORT_LABELS else 16
        rest = 8 * frames.PATH_BYTES - bits
        shift = f"@ll,0,{rest} set @ll,{bits},{rest} @ll,{rest},{bits} set 0"
        chains[f"label_{device.label}"] = [f'{shift} fwd to "{device.name}"']
        by_bits[bits].append(f"{device.label} : goto label_{device.label}")
    return [f"@ll,0,{bits} vmap {_set(entries)}" for bits, entries in by_bits.items()]


def _classification(site: Site, chains: Chains) -> list[str]:
    """One lookup for each length of prefix, longest first. A flow with no rules yet is passed."""
    by_length: dict[tuple[int, int], list[str]] = defaultdict(list)
    for prefix, flows in site.matches().items():
        ip, chain = _family(prefix.version), f"to_{number_of(str(prefix)):x}"
        marks = [f"{ip} dscp {_set(sorted(flow.dscp))} " if flow.dscp else "" for flow in flows]
        chains[chain] = [
            f"{mark}jump {flow_chain(flow.name)}" for mark, flow in zip(marks, flows, strict=True)
        ]
        by_length[-prefix.prefixlen, prefix.version].append(f"{prefix} : jump {chain}")
    return [
        f"{_family(v)} daddr vmap {_set(entries)}" for (_, v), entries in sorted(by_length.items())
    ]


def _script(
    family: str, chains: Chains, headers: Mapping[str, str], existing: Collection[str]
) -> str:
    table, obsolete = f"{family} {TABLE}", sorted(set(existing) - chains.keys())
    lines = [f"add table {table}"]
    lines += [
        f"add chain {table} {name}" + (f" {{ {headers[name]} }}" if name in headers else "")
        for name in chains
    ]
    lines += [
        f"flush chain {table} {name}"
        for name in [*obsolete, *chains]
        if chains.get(name, []) is not None
    ]
    lines += [
        f"add rule {table} {name} {rule}" for name, rules in chains.items() for rule in rules or ()
    ]
    lines += [f"delete chain {table} {name}" for name in obsolete]
    return "\n".join(lines) + "\n"


def _family(version: int) -> str:
    return "ip" if version == 4 else "ip6"


def _set(items: Iterable[object]) -> str:
    return f"{{ {', '.join(map(str, items))} }}"


def _ranges(numbers: Sequence[int]) -> Iterable[str]:
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        (_, first), *rest = run
        yield f"{first}-{rest[-1][1]}" if rest else str(first)
