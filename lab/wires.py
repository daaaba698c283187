"""Links that can be delayed, made lossy and cut: pairs of TUN devices, with a relay between.

The relay is a process of its own, since the kernel may lack netem. A TUN device has no offloads, so
checksums are done in software, as on WireGuard.
"""

import fcntl
import heapq
import json
import os
import random
import select
import struct
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Self

from lab.namespaces import Namespace

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
LARGE_BYTES = 600
"""A test marks its own packets by making them larger than this, and than any probe."""
ROOT = Path(__file__).parent.parent


class Relay:
    """The caller's handle on the relay process."""

    def __init__(self, home: Namespace) -> None:
        self._home, self._numbers = home, count()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(
            home.line(sys.executable, "-m", __name__), text=True, cwd=ROOT, **pipes
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate("")

    def connect(
        self,
        ends: tuple[Namespace, Namespace],
        addresses: tuple[str, str],
        *,
        is_open: bool = False,
    ) -> "Wire":
        """Unless it is open, a wire carries only packets between its two addresses."""
        wire = Wire(self, f"wire{next(self._numbers)}", ends, addresses)
        self.tell(wire=wire.device, addresses=None if is_open else addresses)
        for side, namespace in enumerate(ends):
            self._home.ip(
                f"link set {wire.device}{'ab'[side]} netns {namespace.name} name {wire.device}"
            )
            wire.configure(side)
        return wire

    def tell(self, **order: object) -> dict[str, list[int]]:
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@dataclass
class Wire:
    relay: Relay
    device: str
    """Its name at both ends."""
    ends: tuple[Namespace, Namespace]
    addresses: tuple[str, str]

    def as_veth(self) -> Self:
        """Lay it as a veth pair, past the relay."""
        here, there = self.ends
        here.ip(f"link add {self.device} type veth peer name {self.device} netns {there.name}")
        for side in (0, 1):
            self.configure(side)
        return self

    def configure(self, side: int) -> None:
        near, far = self.addresses[side], self.addresses[1 - side]
        self.ends[side].ip(
            f"address replace {near} dev {self.device}" + " nodad" * (":" in near),
            f"link set {self.device} up",
            f"route replace {far} dev {self.device} src {near}",
        )

    def set(self, **traits: float | tuple[float, float]) -> None:
        """`delay_ms`, `jitter_ms` or `loss`: one figure, or one for each direction."""
        self.relay.tell(wire=self.device, **traits)

    def cut(self) -> None:
        """Silently: both devices stay up."""
        self.set(loss=1)

    def mend(self) -> None:
        self.set(loss=0)

    def counts(self) -> dict[str, list[int]]:
        """For each direction, the `packets` and `bytes` offered, and how many were `large`."""
        return self.relay.tell(wire=self.device)


@dataclass
class Direction:
    out: int
    only: bytes | None
    """The source and destination that a packet must have."""
    delay_ms: float = 0.0
    jitter_ms: float = 0.0
    loss: float = 0.0
    counts: dict[str, int] = field(default_factory=lambda: {"packets": 0, "bytes": 0, "large": 0})


def _relay() -> None:
    rng, order = random.Random(0), count()
    wires: dict[str, list[Direction]] = {}
    by_descriptor: dict[int, Direction] = {}
    in_flight: list[tuple[float, int, int, bytes]] = []

    def obey(request: dict) -> None:
        name = request.pop("wire")
        if name not in wires:
            ends, addresses = [_tun(name + side) for side in "ab"], request.pop("addresses")
            packed = [ip_address(each).packed for each in addresses or ()]
            wires[name] = [
                Direction(ends[1 - k], packed[k] + packed[1 - k] if packed else None)
                for k in (0, 1)
            ]
            by_descriptor.update(zip(ends, wires[name], strict=True))
        for trait, figure in request.items():
            for direction, each in zip(
                wires[name], figure if isinstance(figure, list) else [figure] * 2, strict=True
            ):
                setattr(direction, trait, each)
        print(
            json.dumps(
                {key: [each.counts[key] for each in wires[name]] for key in wires[name][0].counts}
            ),
            flush=True,
        )

    def carry(direction: Direction, packet: bytes) -> None:
        ends = packet[12:20] if packet[0] >> 4 == 4 else packet[8:40]
        if direction.only in (None, ends):
            direction.counts["packets"] += 1
            direction.counts["bytes"] += len(packet)
            direction.counts["large"] += len(packet) > LARGE_BYTES
            if rng.random() >= direction.loss:
                delay_ms = max(0.0, rng.gauss(direction.delay_ms, direction.jitter_ms))
                heapq.heappush(
                    in_flight, (monotonic() + delay_ms / 1000, next(order), direction.out, packet)
                )

    while True:
        wait = max(0.0, in_flight[0][0] - monotonic()) if in_flight else None
        for descriptor in select.select([0, *by_descriptor], [], [], wait)[0]:
            if descriptor == 0:
                if not (line := sys.stdin.readline()):
                    return
                obey(json.loads(line))
                continue
            try:
                for _ in range(64):
                    carry(by_descriptor[descriptor], os.read(descriptor, 65536))
            except BlockingIOError:
                pass
            except OSError:  # The device was deleted.
                del by_descriptor[descriptor]
        while in_flight and in_flight[0][0] <= monotonic():
            *_, out, packet = heapq.heappop(in_flight)
            with suppress(OSError):  # The far device is down.
                os.write(out, packet)


def _tun(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", name.encode(), TUN_WITHOUT_HEADER))
    return descriptor


if __name__ == "__main__":
    _relay()
