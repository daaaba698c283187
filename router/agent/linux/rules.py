"""The nftables table that forwards packets.

The source writes a packet's whole path into its frame. Each node on the way reads the first label,
shifts it out and sends the frame on, so no loop can form, and a reroute changes only the source.

Only numbers, parsed addresses and names made of numbers go into these rules.
"""

from collections import defaultdict
from functools import lru_cache

from router.agent.core.desired import DesiredState, Setup
from router.agent.core.flow_rates import counter_of
from router.agent.linux import classes, connections, copies, selection
from router.agent.linux.connections import IP
from router.agent.linux.flow_rules import FlowRules
from router.agent.linux.names import INNER_DEVICE, OUTER_MAC
from router.agent.linux.nftables import Chain, Hook, WantedTable, one_of
from router.protocol import frames

Indexes = frozenset[tuple[str, str]]
"""Each device that exists, and its index. A rule that named a device would fail if it went."""


def forwarding_table(
    desired: DesiredState, indexes: Indexes, broker_port: int | None = None
) -> WantedTable:
    """It leaves out what needs a device that is not there."""
    fixed = _fixed_part(desired.setup, indexes)
    members = {branch.members for branches in desired.flows.values() for branch in branches}
    flows = FlowRules(dict(indexes), members)
    for flow in desired.setup.site.flows:
        flows.add(flow, desired.flows.get(flow.name))
    chains, sets = {**fixed.chains, **flows.chains}, {**fixed.sets, **flows.sets}
    chains["prioritise"] = classes.PRIORITISE if desired.has_shapers else Chain(())
    chains["prepare"] = _preparation(desired)
    blank, marks = f"{classes.MARKER} set 0 jump prepare", classes.marking(broker_port)
    chains["from_host"] = Chain((blank, *marks, "goto by_destination"))
    return WantedTable(chains, fixed.maps, fixed.counters, sets)


def _preparation(desired: DesiredState) -> Chain | None:
    """A packet's connection is found only if some rule goes by it, as one left as it is may."""
    flows = desired.setup.site.flows
    branches = (branch for each in desired.flows.values() for branch in each)
    if any(flow.ports for flow in flows) or any(each.loads or each.members for each in branches):
        return Chain(("goto identify",))
    return Chain(()) if all(flow.name in desired.flows for flow in flows) else None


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
def _fixed_part(setup: Setup, indexes: Indexes) -> WantedTable:
    site, index_of = setup.site, dict(indexes)
    lookups = selection.lookups(site)
    chains = {**lookups.chains, **connections.CHAINS}
    chains["first_copy"] = copies.FIRST_COPY
    onward: dict[int, list[str]] = defaultdict(list)
    for device in setup.devices.values():
        if index := index_of.get(device.name):
            chains[f"from_{device.name.replace('-', '_')}"] = _arrival(device.name, index)
            if site.carries_transit:
                bits = 8 * frames.label_bytes(device.label)
                chains[f"label_{device.label}"] = _pass_on(device.label, index)
                onward[bits].append(f"{device.label} : goto label_{device.label}")
    tag = f"@ll,8,{8 * frames.TAG_BYTES}"
    chains["arrived"] = Chain(
        (
            f"{tag} {site.exit.tag} goto deliver",
            f"{tag} {site.exit.copy_tag} goto first_copy",
            f"{tag} 0 goto deliver",
        )
    )
    chains["data"] = Chain(
        (
            "@ll,0,8 0 goto arrived",
            "jump prioritise",
            *(f"@ll,0,{bits} vmap {one_of(entries)}" for bits, entries in onward.items()),
        )
    )
    chains["to_host"] = Chain(())
    if index := index_of.get(INNER_DEVICE):
        # Through the veth, so that replies leave by the interface that requests came in on.
        chains["to_host"] = Chain((f"ether daddr set {OUTER_MAC} fwd to {index}",))
        chains["classify"] = Chain(("goto from_host",), _ingress(INNER_DEVICE, index))
    counters = frozenset(counter_of(flow.name) for flow in site.flows)
    return WantedTable(
        chains, lookups.maps, counters, classes.SETS | connections.SETS | copies.SETS
    )


def _arrival(device: str, index: str) -> Chain:
    echo = (
        f"@nh,0,8 set {frames.ECHO}"
        f" @nh,{frames.COUNT_OFFSET_BITS},32 set numgen inc mod {2**32 - 1}"
        # VXLAN drops a frame that comes back with the receiver's own address as its source.
        " ether saddr set 00:00:00:00:00:00"
    )
    rules = (
        *(f"meta protocol {ip} goto data" for ip in IP.values()),
        f"ether type {frames.PROBE_TYPE} @nh,0,8 {frames.PROBE} {echo} fwd to {index}",
        f"ether type {frames.PROBE_TYPE} @nh,0,8 {frames.ECHO} {classes.RENEW_LEASE}",
        f"ether type {{ {frames.PROBE_TYPE}, {frames.NOTICE_TYPE} }} accept",
    )
    return Chain(rules, _ingress(device, index))


def _ingress(device: str, index: str) -> Hook:
    return Hook(f'type filter hook ingress device "{device}" priority 0', "drop", index)
