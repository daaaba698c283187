"""What the core knows of its host, and what it wants of the kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from router.agent.core.site import Site, Tunnel
from router.protocol.agents import Installed
from router.protocol.names import LinkKey

MTU = 1500
"""Of the overlay. An IPv4 link that cannot carry that takes fragments; see `Mtus`."""
TUNNEL_BYTES, LEAST_MTU = {4: 50, 6: 70}, {4: 576, 6: 1280}
BUCKETS = 256
"""A spread flow's connections are hashed into this many, and each goes to one path."""


class Uplink(NamedTuple):
    """A way out of the host. The links over one share its capacity and its fate."""

    interface: str


class Underlay(NamedTuple):
    """How the host reaches the far end of a tunnel. The defaults mean that it does not."""

    interface: str | None = None
    mtu: int = 0
    is_wireguard: bool = False
    uplink: Uplink | None = None
    """That interface, or the one that its WireGuard packets leave by."""


@dataclass(frozen=True)
class HostFacts:
    underlays: Mapping[str, Underlay]
    """By `Tunnel.ends`, for each tunnel that was asked about."""
    labels: Mapping[int, int] = field(default_factory=dict)
    """Of the devices in the kernel, by VNI."""


@dataclass(frozen=True)
class Device:
    """A tunnel as the kernel should have it."""

    tunnel: Tunnel
    label: int
    mtu: int
    """Of the packets that it carries whole, or 0 while its far end is out of reach."""
    wireguard: str | None
    """The interface that its packets must keep to."""
    uplink: Uplink | None

    @cached_property
    def name(self) -> str:
        return f"hr{self.label:x}-{self.tunnel.vni:06x}"


class Mtus(NamedTuple):
    """The largest packets that every link carries."""

    whole: int | None = None
    at_all: int | None = None
    """The kernel fragments a tunnel's packets over IPv4, but never over IPv6."""


@dataclass(frozen=True, eq=False)
class Setup:
    """The part that seldom changes. The core makes a new one only when it does."""

    site: Site
    devices: Mapping[LinkKey, Device]
    mtus: Mtus


class NextHop(NamedTuple):
    device: str
    header: bytes
    """The rest of the path."""
    buckets: tuple[int, ...]
    """The connections that take it. Empty for all."""


@dataclass(frozen=True)
class DesiredState:
    setup: Setup
    flows: Mapping[str, tuple[NextHop, ...]]
    """With no next hop a flow's packets are dropped. One that is left out stays as it is."""
    described: Mapping[str, Installed]
    """The flows as the report will give them, once the kernel has them."""
