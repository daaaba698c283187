"""Ways to carry calls and bulk TCP over the same modems: the agents, and their peers."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from lab.namespaces import Namespace
from lab.overlay import FLOWS_WITH_CALLS, Overlay, describe
from lab.traffic import Bulk, Call
from lab.wires import Wire

Ends = tuple[str, str]


@dataclass(frozen=True)
class Link:
    """From the site `a` to the site `b`."""

    mbps: float
    delay_ms: float
    back_mbps: float | None = None
    """The same as `mbps`, unless it is given."""
    buffer_bytes: int = 400_000


class Transfers(ExitStack):
    """Several bulk transfers, read as one."""

    def __init__(self, parts: list[Bulk]) -> None:
        super().__init__()
        self._parts = [self.enter_context(part) for part in parts]

    def mbps(self, since: float, until: float = inf) -> float:
        return sum(part.mbps(since, until) for part in self._parts)


class Contender:
    """Plain kernel routing, with no agents. Traffic between two sites takes their widest link."""

    def __init__(self, lab: Overlay) -> None:
        self.lab = lab
        self.capacities: dict[Ends, dict[str, float]] = {}
        """By the sites that send and receive, and then by the wire's word."""
        self._gateways: dict[Ends, str] = {}

    @classmethod
    @contextmanager
    def among(cls, description: dict) -> Iterator[Self]:
        """With sites, but as yet no wires."""
        description = description | {"flows": FLOWS_WITH_CALLS}
        with TemporaryDirectory() as folder, Overlay(Path(folder), description) as lab:
            yield cls(lab)

    @classmethod
    @contextmanager
    def over(cls, *links: Link) -> Iterator[Self]:
        """Started, between the sites `a` and `b`."""
        with cls.among(describe(" ".join(f"a-b:l{k}" for k in range(len(links))))) as self:
            wires = self.lab.connect(is_open=True).wires
            for (word, wire), link in zip(wires.items(), links, strict=True):
                rates = link.mbps, link.back_mbps or link.mbps
                wire.set(delay_ms=link.delay_ms, rate_mbps=rates, buffer_bytes=link.buffer_bytes)
                self.tell(("a", "b"), word, rates[0])
                self.tell(("b", "a"), word, rates[1])
            self.start()
            yield self

    def start(self) -> None:
        for site in self.lab.sites.values():
            site.sysctl({"net.ipv4.conf.all.rp_filter": 2})

    def tell(self, ends: Ends, word: str, mbps: float) -> None:
        """What a wire can now carry from one site to another."""
        capacities = self.capacities.setdefault(ends, {})
        capacities[word] = mbps
        widest = max(capacities, key=capacities.get)
        if self._gateways.get(ends) != widest:
            self._gateways[ends] = widest
            near, far = (self.lab.address(site) for site in ends)
            device = self.lab.wires[widest].device
            self.lab.sites[ends[0]].ip(f"route replace {far} dev {device} src {near}")

    def call(self, ends: Ends) -> Call:
        return self.lab.call(*ends)

    def bulk(self, ends: Ends, **how: object) -> Transfers:
        return Transfers([self.lab.bulk(*ends, **how)])

    def route_changes(self) -> int:
        """So far, of the flows that carry bulk TCP."""
        return 0

    def links_called_down(self) -> int:
        return 0

    def _bulk_on(self, wire: Wire, ends: Ends, **how: object) -> Bulk:
        near = wire.ends.index(self.lab.sites[ends[0]])
        source, address = wire.addresses[near], wire.addresses[1 - near]
        return Bulk(wire.ends[near], wire.ends[1 - near], address, source=source, **how)


class Ours(Contender):
    def start(self) -> None:
        self._client = self.lab.start().client("router/routes/#")

    def tell(self, ends: Ends, word: str, mbps: float) -> None:
        """The agents are told nothing."""

    def route_changes(self) -> int:
        return sum("calls" not in topic for topic, _ in self._client.messages)

    def links_called_down(self) -> int:
        return sum(agent.log.count(" is down") for agent in self.lab.agents.values())


class OursForHosts(Ours):
    """Traffic comes from hosts behind the sites, so no socket feels the agent's queues."""

    def start(self) -> None:
        self._hosts = {site: self.lab.add_host(site) for site in self.lab.sites}
        super().start()

    def call(self, ends: Ends) -> Call:
        return Call(*self._between(ends))

    def bulk(self, ends: Ends, **how: object) -> Transfers:
        return Transfers([Bulk(*self._between(ends), **how)])

    def _between(self, ends: Ends) -> tuple[Namespace, Namespace, str]:
        return self._hosts[ends[0]], self._hosts[ends[1]], self.lab.address(ends[1], host=258)


class ToldShaper(Contender):
    """The limit: HTB just under the true capacity, with calls first and a short FIFO."""

    SHARE, VOICE_SHARE, FIFO_SECONDS = 0.98, 0.3, 0.06
    CLASSIFY = """table ip told { chain out {
        type filter hook postrouting priority 0; ip dscp ef meta priority set "1:10";
    }; }"""

    def __init__(self, lab: Overlay) -> None:
        super().__init__(lab)
        self._shaped: set[tuple[str, str]] = set()
        for site in lab.sites.values():
            site.run("nft -f -", self.CLASSIFY)

    def tell(self, ends: Ends, word: str, mbps: float) -> None:
        site, device = self.lab.sites[ends[0]], self.lab.wires[word].device
        if (ends[0], word) not in self._shaped:
            self._shaped.add((ends[0], word))
            site.ip(f"link set {device} gso_max_segs 1")
            site.run(f"tc qdisc add dev {device} root handle 1: htb default 20")
        site.run("tc -batch -", self._classes(device, max(0.01, mbps * self.SHARE) * 1e6))
        super().tell(ends, word, mbps)

    def bulk(self, ends: Ends, *, connections: int = 1, **how: object) -> Transfers:
        """Each connection goes to the link that then has the fewest for its capacity."""
        capacities = self.capacities[ends]
        if len(capacities) == 1:
            return super().bulk(ends, connections=connections, **how)
        counts = dict.fromkeys(capacities, 0)
        for _ in range(connections):
            word = min(counts, key=lambda w: (counts[w] / capacities[w], -capacities[w]))
            counts[word] += 1
        return Transfers(
            [
                self._bulk_on(self.lab.wires[word], ends, connections=count, **how)
                for word, count in counts.items()
                if count
            ]
        )

    def _classes(self, device: str, bits_per_second: float) -> str:
        burst_bytes = 1600 + round(bits_per_second / 8 * 0.001)
        fifo_bytes = max(15_000, round(bits_per_second / 8 * self.FIFO_SECONDS))
        limits = f"ceil {bits_per_second:.0f} burst {burst_bytes} cburst {burst_bytes} quantum 1500"
        lines = [
            f"class replace dev {device} parent {parent} classid {name}"
            f" htb rate {bits_per_second * share:.0f} {limits} prio {priority}"
            for parent, name, share, priority in (
                ("1:", "1:1", 1, 0),
                ("1:1", "1:10", self.VOICE_SHARE, 0),
                ("1:1", "1:20", 1 - self.VOICE_SHARE, 1),
            )
        ]
        lines += [
            f"qdisc replace dev {device} parent 1:{leaf} handle {leaf}: bfifo limit {fifo_bytes}"
            for leaf in (10, 20)
        ]
        return "\n".join(lines)


class Mptcp(Contender):
    """The kernel's own, with a subflow on each link and ample buffers. It starts on the widest."""

    def start(self) -> None:
        super().start()
        for site in self.lab.sites.values():
            site.sysctl({f"net.ipv4.tcp_{way}mem": "4096 4194304 33554432" for way in "rw"})
            site.ip("mptcp limits set subflows 8 add_addr_accepted 8")

    def bulk(self, ends: Ends, **how: object) -> Transfers:
        capacities, receiver = self.capacities[ends], self.lab.sites[ends[1]]
        widest, *others = (
            self.lab.wires[word] for word in sorted(capacities, key=capacities.get, reverse=True)
        )
        for wire in others:
            # With a port, the kernel listens at that address itself.
            address = wire.addresses[wire.ends.index(receiver)]
            receiver.ip(f"mptcp endpoint add {address} port 5000 signal")
        return Transfers([self._bulk_on(widest, ends, protocol=socket.IPPROTO_MPTCP, **how)])
