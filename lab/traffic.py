"""Real packets between namespaces: numbered UDP, and TCP."""

import select
import socket
import struct
import threading
from contextlib import suppress
from itertools import count, pairwise
from time import monotonic, sleep
from typing import Self

from lab.namespaces import Namespace
from lab.wires import LARGE_BYTES

_NUMBER = struct.Struct("!I")


def open_socket(namespace: Namespace, address: str, kind: int = socket.SOCK_DGRAM) -> socket.socket:
    with namespace.inside():
        return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)


class Stream:
    """Sends numbered datagrams at a steady rate, which the far end echoes, until it is closed."""

    def __init__(
        self,
        src: Namespace,
        dst: Namespace,
        address: str,
        *,
        period_seconds: float = 0.005,
        size_bytes: int = LARGE_BYTES + 100,
        dscp: int = 0,
    ) -> None:
        self.sent_at: list[float] = []
        self.arrived: set[int] = set()
        self.round_trips: dict[int, float] = {}
        self._near, self._far = open_socket(src, address), open_socket(dst, address)
        self._far.bind((address, 0))
        self._target, self._period, self._size = self._far.getsockname(), period_seconds, size_bytes
        level = (socket.IPPROTO_IPV6, socket.IPV6_TCLASS) if ":" in address else (0, socket.IP_TOS)
        self._near.setsockopt(*level, dscp << 2)
        self._ends_at = self._sends_until = float("inf")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_sending()
        self._thread.join()
        self._near.close()
        self._far.close()

    def stop_sending(self) -> None:
        self._sends_until, self._ends_at = (
            min(self._sends_until, monotonic()),
            min(self._ends_at, monotonic() + 2),
        )

    @property
    def lost(self) -> int:
        """There or back."""
        return len(self.sent_at) - len(self.round_trips)

    def flows(self, seconds: float = 10) -> bool:
        """Whether ten datagrams sent from now on come back within this time."""
        first, deadline = len(self.sent_at), monotonic() + seconds
        while sum(k in self.round_trips for k in range(first, len(self.sent_at))) < 10:
            if monotonic() > deadline:
                return False
            sleep(0.02)
        return True

    def dark_seconds(self, since: float = 0.0) -> float:
        """The longest span of sending from which nothing came back."""
        answered = [at for k, at in enumerate(self.sent_at[:]) if k in self.round_trips]
        spans = pairwise([self.sent_at[0], *answered, self.sent_at[-1]])
        return max(end - start for start, end in spans if end >= since)

    def _run(self) -> None:
        due, numbers = monotonic(), count()
        while (now := monotonic()) < self._ends_at and (now < self._sends_until or self.lost):
            if now >= due:
                due = max(due + self._period, now)
                if now < self._sends_until:
                    self.sent_at.append(now)
                    with suppress(OSError):  # There may be no route yet.
                        datagram = _NUMBER.pack(next(numbers)).ljust(self._size)
                        self._near.sendto(datagram, self._target)
            for ready in select.select([self._near, self._far], [], [], due - now)[0]:
                with suppress(OSError):
                    self._receive(ready)

    def _receive(self, ready: socket.socket) -> None:
        datagram, sender = ready.recvfrom(65536)
        [number] = _NUMBER.unpack_from(datagram)
        if ready is self._far:
            self.arrived.add(number)
            ready.sendto(datagram, sender)
        else:
            self.round_trips[number] = monotonic() - self.sent_at[number]


def reaches(src: Namespace, dst: Namespace, address: str, seconds: float = 10, **how: int) -> bool:
    with Stream(src, dst, address, **how) as stream:
        return stream.flows(seconds)


def transfer(src: Namespace, dst: Namespace, address: str, payload: bytes) -> bytes:
    """What arrives, when this is sent over TCP."""
    near, far = (open_socket(end, address, socket.SOCK_STREAM) for end in (src, dst))
    with near, far:
        far.bind((address, 0))
        far.listen()
        near.settimeout(20)
        near.connect(far.getsockname())
        with far.accept()[0] as accepted, accepted.makefile("rb") as arriving:
            accepted.settimeout(20)
            threading.Thread(target=near.sendall, args=[payload], daemon=True).start()
            return arriving.read(len(payload))
