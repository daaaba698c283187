"""A WireGuard mesh, by wireguard-go: one interface at each site, with all others as its peers."""

import secrets
import signal
from collections.abc import Callable, Mapping
from itertools import combinations
from pathlib import Path

from lab.namespaces import Namespace
from lab.processes import Process, eventually
from lab.wires import Relay, Wire

PORT = 51820


class WireGuard(Process):
    def __init__(self, site: Namespace, address: str, folder: Path) -> None:
        # The control sockets of all namespaces share one folder.
        self.site, self.device = site, f"wg{secrets.token_hex(4)}"
        super().__init__(site.line("wireguard-go", "-f", self.device), folder / self.device)
        self.start()
        eventually(Path(f"/var/run/wireguard/{self.device}.sock").exists)
        private_key = site.run("wg genkey")
        self.public_key = site.run("wg pubkey", private_key).strip()
        site.run(f"wg set {self.device} listen-port {PORT} private-key /dev/stdin", private_key)
        site.ip(f"address add {address}/24 dev {self.device}", f"link set {self.device} up")

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGTERM)


def wireguard_mesh(
    sites: Mapping[str, Namespace], subnet: str, relay: Relay, folder: Path, keep: Callable
) -> tuple[dict[str, WireGuard], dict[str, Wire]]:
    """The k-th site is at `subnet`.k. Returns the interfaces, and the wires beneath them."""
    addresses = {name: f"{subnet}.{k}" for k, name in enumerate(sites, 1)}
    guards = {name: keep(WireGuard(sites[name], addresses[name], folder)) for name in sites}
    wires = {}
    for number, (a, b) in enumerate(combinations(sites, 2)):
        outer = f"172.31.{number}.1", f"172.31.{number}.2"
        wires[f"{a}-{b}"] = relay.connect((sites[a], sites[b]), outer)
        for near, far, endpoint in ((a, b, outer[1]), (b, a, outer[0])):
            peer = f"peer {guards[far].public_key} endpoint {endpoint}:{PORT}"
            sites[near].run(f"wg set {guards[near].device} {peer} allowed-ips {addresses[far]}/32")
        # Handshakes that cross cancel each other, and are retried only after 5 s.
        sites[a].run(f"ping -c 1 -w 20 {addresses[b]}")
    return guards, wires
