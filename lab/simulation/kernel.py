"""A stand-in for a node's kernel. It forwards by the bytes of a header, as the real rules do."""

from collections.abc import Callable, Iterator, Mapping
from ipaddress import IPv4Address

from router.agent.core.desired import Branch, DesiredState, Device, HostFacts, NextHop, Underlay
from router.agent.core.site import Site, Tunnel
from router.protocol.config import FlowConfig
from router.protocol.frames import CONTROL_MARKER, PATH_BYTES


class Kernel:
    def __init__(self) -> None:
        self.site: Site | None = None
        self.by_name: dict[str, Device] = {}
        self.by_vni: dict[int, Device] = {}
        self._by_label: dict[int, Device] = {}
        self._flows: dict[tuple, tuple[Branch, ...] | None] = {}

    def observe(self, tunnels: list[Tunnel]) -> HostFacts:
        underlays = {tunnel.ends: Underlay("eth0", 1500) for tunnel in tunnels}
        return HostFacts(underlays, {vni: device.label for vni, device in self.by_vni.items()})

    def install(self, desired: DesiredState) -> None:
        self.site, devices = desired.setup.site, desired.setup.devices.values()
        self.by_name = {device.name: device for device in devices}
        self.by_vni = {device.tunnel.vni: device for device in devices}
        self._by_label = {device.label: device for device in devices}
        self._flows = {
            (name, exits): desired.flows.get(name, self._flows.get((name, exits)))
            for name, exits in ((flow.name, flow.exits) for flow in self.site.flows)
        }

    def classify(self, address: IPv4Address) -> tuple[FlowConfig | None, tuple[NextHop, ...]]:
        """By the longest prefix. A flow that has no rules yet is passed over."""
        carried = self.site.prefixes.carried if self.site else {}
        for prefix in sorted((p for p in carried if address in p), key=lambda p: -p.prefixlen):
            for flow, _ in self.site.prefixes.selectors(carried[prefix], address.version):
                if (branches := self._flows[flow.name, flow.exits]) is not None:
                    return flow, tuple(hop for branch in branches for hop in branch.next_hops)
        return None, ()

    def delivers(self, header: bytes, address: IPv4Address) -> bool:
        is_for_here = int.from_bytes(header[:3]) in (0, self.site.exit.tag, self.site.exit.copy_tag)
        return is_for_here and any(address in prefix for prefix in self.site.exit.prefixes)

    def pass_on(self, header: bytes) -> tuple[Device | None, bytes]:
        size = 2 if header[0] >= 0xF0 else 1
        device = self._by_label.get(int.from_bytes(header[:size]))
        marker = header[-1] if header[-1] >= CONTROL_MARKER else 0
        filling = marker.to_bytes(size)
        return device if self.site.carries_transit else None, header[size:] + filling


def _frames(next_hops: tuple[NextHop, ...]) -> Iterator[tuple[str, bytes]]:
    """The device and the header of each."""
    for hop in next_hops:
        if hop.copy:
            yield hop.device, hop.copy.first_header.ljust(PATH_BYTES, b"\xff")
            yield hop.copy.device, hop.copy.second_header.ljust(PATH_BYTES, b"\xff")
        else:
            yield hop.device, hop.header


def trace(
    kernels: Mapping[str, Kernel], src: str, address: IPv4Address, is_cut: Callable[[int], bool]
) -> Iterator[tuple[FlowConfig, str | None]]:
    """For each path of the flow that takes this address, the node that delivers it, if any."""
    flow, next_hops = kernels[src].classify(address)
    for name, header in _frames(next_hops):
        device, delivered_at = kernels[src].by_name.get(name), None
        while device and not is_cut(device.tunnel.vni):
            node = device.tunnel.key.dst
            if node not in kernels or device.tunnel.vni not in kernels[node].by_vni:
                break
            if header[0] == 0:
                delivered_at = node if kernels[node].delivers(header, address) else None
                break
            device, header = kernels[node].pass_on(header)
        yield flow, delivered_at
