"""The nftables table that guards the tunnels.

Only numbers and parsed addresses go into these rules, and the name of a WireGuard interface once
the core has found it plain.
"""

from collections import defaultdict
from functools import lru_cache

from router.agent.core.desired import Setup
from router.agent.core.site import Tunnel
from router.agent.linux.connections import IP
from router.agent.linux.names import OUTER_DEVICE, PORT
from router.agent.linux.nftables import Chain, Hook, WantedTable, one_of

HEADER_BYTES = {4: 40, 6: 60}
"""Of IP and TCP."""
LEAST_MSS_BYTES = 536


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
