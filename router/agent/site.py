"""One node's part in a network."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

from router.errors import InputError, unknown
from router.network import Flow, Link, Network
from router.network.model import Address, Prefix
from router.protocol.frames import MOST_LINKS_AT_A_NODE
from router.protocol.names import LinkKey


def number_of(*names: object) -> int:
    """63 bits that stand for some names, alike on every node. Only these reach the kernel."""
    return int.from_bytes(blake2b(repr(names).encode(), digest_size=8).digest()) >> 1


def link_number(key: LinkKey) -> int:
    """The same for both directions."""
    return number_of(*sorted(key[:2]), key.id)


def end_number(key: LinkKey) -> int:
    """For the end that `key` leaves from."""
    return 2 * link_number(key) + (key.src > key.dst)


@dataclass(frozen=True)
class Tunnel:
    """One of the node's own links."""

    key: LinkKey
    """From this node."""
    near: Address
    far: Address
    link: Link

    @cached_property
    def vni(self) -> int:
        return link_number(self.key) % 0xFFFFFF + 1

    @property
    def ends(self) -> str:
        return f"{self.near} {self.far}"

    @property
    def needs_wireguard(self) -> bool:
        return (self.near.is_global or self.far.is_global) and not self.link.trusted


class Site:
    def __init__(self, network: Network, name: str) -> None:
        """Raises `InputError` if an agent cannot run there."""
        if (node := network.node(name)) is None:
            raise InputError(unknown("node", name, network.nodes))
        self.network, self.node = network, network.nodes[node]
        self.links = {key: link for key, link in network.directions() if network.ends_of(link)}
        """The directions that can carry packets."""
        self.leaving: dict[str, list[LinkKey]] = defaultdict(list)
        for key in self.links:
            self.leaving[key.src].append(key)
        self.tunnels = self._tunnels()
        self.flows = [
            flow for flow in network.flows if flow.src == node and network.carried_by(flow)
        ]
        as_exit = (network.carried_by(flow) for flow in network.flows if node in flow.exits)
        self.delivered: set[Prefix] = set(self.node.prefixes).union(*as_exit)
        self._check_default_routes()

    def matches(self) -> dict[Prefix, list[Flow]]:
        """The flows that carry each prefix, those with marks first."""
        matches = defaultdict(list)
        for flow in sorted(self.flows, key=lambda flow: not flow.dscp):
            for prefix in self.network.carried_by(flow):
                matches[prefix].append(flow)
        return matches

    def _tunnels(self) -> dict[LinkKey, Tunnel]:
        """A link that is directed has a tunnel too, since its probes must come back."""
        name, tunnels, by_vni = self.node.name, {}, dict[int, LinkKey]()
        for link in self.network.links:
            if name in (link.src, link.dst) and (ends := self.network.ends_of(link)):
                key, (near, far) = (
                    (link.key, ends) if link.src == name else (link.key.reversed(), ends[::-1])
                )
                if key not in tunnels or link.src == name:
                    tunnels[key] = Tunnel(key, near, far, link)
                if by_vni.setdefault(tunnels[key].vni, key) != key:
                    other = by_vni[tunnels[key].vni]
                    raise InputError(f"{key} and {other} have the same tunnel number; change an id")
        if not tunnels:
            raise InputError(
                f"{name!r} has no link with an address at both ends; give nodes an `address`"
            )
        if len(tunnels) > MOST_LINKS_AT_A_NODE:
            raise InputError(f"{name!r} has more than the limit of {MOST_LINKS_AT_A_NODE:,} links")
        return tunnels

    def _check_default_routes(self) -> None:
        for prefix, flows in self.matches().items():
            if prefix.prefixlen == 0 and flows[-1].dscp:
                raise InputError(
                    f"the flow {flows[-1].name!r} takes {prefix} for marked packets only, which"
                    " would leave the others no way out; add a flow for them, or list its prefixes"
                )
