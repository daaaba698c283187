"""Whether anything has changed since the last look. A storm of events costs no more than a few."""

import socket
import struct
from collections.abc import Callable

from router.agent.linux.names import TABLE
from router.agent.linux.sockets import NETLINK_NETFILTER

_ROUTING_GROUPS = sum(1 << group - 1 for group in (1, 5, 7, 8, 9, 11, 19, 24, 25))
"""Links; and the addresses, routes, rules and sysctls of both IP versions."""
_NFTABLES_GROUP = 1 << 6
_NEW_GENERATION = 10 << 8 | 15
MOST_EVENTS = 1000


class Changes:
    """Events wait in the socket, which nobody listens to. The kernel drops what does not fit."""

    def __init__(self, protocol: int, groups: int, matters: Callable[[bytes], bool]) -> None:
        kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
        self._socket, self._matters = socket.socket(socket.AF_NETLINK, kind, protocol), matters
        self._socket.bind((0, groups))

    def have_come(self) -> bool:
        have_come = False
        for _ in range(MOST_EVENTS):
            try:
                event = self._socket.recv(2**13)
            except BlockingIOError:
                return have_come
            except OSError:  # Some were dropped.
                have_come = True
            else:
                have_come = have_come or self._matters(event)
        return True

    def close(self) -> None:
        self._socket.close()


def of_routing() -> Changes:
    return Changes(socket.NETLINK_ROUTE, _ROUTING_GROUPS, bool)


def of_foreign_tables() -> Changes:
    return Changes(NETLINK_NETFILTER, _NFTABLES_GROUP, _is_foreign)


def _is_foreign(event: bytes) -> bool:
    """Each event begins with the name of its table, after 24 bytes of headers."""
    [kind] = struct.unpack_from("=H", event, 4)
    return kind != _NEW_GENERATION and not event.startswith(f"{TABLE}\0".encode(), 24)
