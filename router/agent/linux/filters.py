"""The nftables table that guards the tunnels.

Only numbers and parsed addresses go into these rules, and the name of a WireGuard interface once
the core has found it plain.
"""

from collections import defaultdict
from functools import lru_cache

from router.agent.core.desired import Setup
from router.agent.linux.connections import IP
from router.agent.linux.names import OUTER_DEVICE, PORT
from router.agent.linux.nftables import Chain, WantedTable, base_chain, one_of
from router.network.model import Address

_SOURCE_PORT, _VNI = "@th,0,16", "@th,96,24"


@lru_cache(maxsize=1)
def filter_table(setup: Setup) -> WantedTable:
    """What keeps strangers out of the tunnels, and the tunnels out of the open."""
    chains, by_vni = {}, []
    guarded: dict[tuple[int, str], dict[Address, None]] = defaultdict(dict)
    for device in setup.devices.values():
        tunnel, name = device.tunnel, f"tunnel_{device.tunnel.vni:06x}"
        ip = IP[tunnel.far.version]
        admit = f"{ip} saddr {tunnel.far} {ip} daddr {tunnel.near} accept"
        if device.wireguard:
            admit = f'iifname "{device.wireguard}" {admit}'
            guarded[tunnel.far.version, device.wireguard][tunnel.far] = None
        chains[name] = Chain((admit, "drop"))
        by_vni.append(f"{tunnel.vni} : goto {name}")
    # A chain for each tunnel, since nftables 0.9.8 takes no raw payload in a concatenation.
    chains["tunnels"] = Chain((f"{_VNI} vmap {one_of(by_vni)}", "drop") if by_vni else ("drop",))
    guard = [
        f'{IP[version]} daddr {one_of(far)} oifname != "{wireguard}" drop'
        for (version, wireguard), far in guarded.items()
    ]
    chains["guard"] = Chain(tuple(guard))
    outer = f'"{OUTER_DEVICE}"'
    hooked = {
        "input": f"udp dport {PORT} goto tunnels",
        "output": f"udp dport {PORT} goto guard",
        # What has come out of the overlay never goes back in, so two exits cannot make a loop.
        "forward": f"iifname {outer} oifname {outer} drop",
    }
    for hook, rule in hooked.items():
        chains[hook] = base_chain("filter", hook, -10, rule)
    # Linux 5.10 has `fib` only before routing, where packets for other hosts pass too.
    chains["reverse_path"] = base_chain(
        "filter",
        "prerouting",
        -10,
        f"udp dport {PORT} fib saddr . iif oif missing fib daddr type local drop",
    )
    # Routers choose among equal paths by port, and firewalls keep an entry for each. With one
    # port, probes share the data's fate. A device of an earlier release picks many.
    chains["one_port"] = base_chain(
        "filter", "output", -310, f"udp dport {PORT} udp checksum 0 {_SOURCE_PORT} set {PORT}"
    )
    return WantedTable(chains)
