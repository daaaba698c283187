"""Watches a `Stream`'s datagrams at every site, for any that loop or go to the wrong place."""

import select
import socket
import threading
from collections import Counter
from ipaddress import ip_address
from typing import Self

from lab.overlay import Overlay
from lab.wires import LARGE_BYTES, is_from_an_agent
from router.agent.linux.names import PORT

IPV4 = 0x0800
TUNNEL_HEADER_BYTES = 20 + 8 + 8 + 14
DATAGRAMS_REMEMBERED = 50_000


class Witness:
    """It sees what a site's IP stack is handed: tunnels' packets, and those that are delivered."""

    def __init__(self, overlay: Overlay) -> None:
        self.counts = Counter(hops_seen=0, deliveries_seen=0, looped=0, misdelivered=0)
        self._nodes, self._sites = overlay.network.nodes, {}
        for name, site in overlay.sites.items():
            with site.inside():
                tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(IPV4))
            self._sites[tap] = name
        self._visited: dict[bytes, set[str]] = {}
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
        for tap in self._sites:
            tap.close()

    def _watch(self) -> None:
        while not self._is_over.is_set():
            for tap in select.select(list(self._sites), [], [], 0.1)[0]:
                packet = tap.recv(2048)
                if len(packet) > LARGE_BYTES and packet[9] == socket.IPPROTO_UDP:
                    self._see(self._sites[tap], packet)

    def _see(self, site: str, packet: bytes) -> None:
        if int.from_bytes(packet[22:24]) != PORT:
            self.counts["deliveries_seen"] += 1
            self.counts["misdelivered"] += not self._owns(site, packet[16:20])
            return
        inner = packet[TUNNEL_HEADER_BYTES:]
        if is_from_an_agent(packet) or inner[9] != socket.IPPROTO_UDP:
            return
        addresses_ports_and_number = inner[12:24] + inner[28:32]
        visited = self._visited.setdefault(addresses_ports_and_number, set())
        self.counts["hops_seen"] += 1
        self.counts["looped"] += site in visited or self._owns(site, inner[12:16])
        visited.add(site)
        if len(self._visited) > DATAGRAMS_REMEMBERED:
            self._visited = {}

    def _owns(self, site: str, address: bytes) -> bool:
        return any(ip_address(address) in prefix for prefix in self._nodes[site].prefixes)
