"""What has changed since the last look. A storm of events costs no more than a few."""

import socket
import struct
from collections.abc import Iterator

from router.agent.linux import netlink
from router.agent.linux.names import TABLE
from router.agent.linux.sockets import NETLINK_NETFILTER

ROUTING = socket.NETLINK_ROUTE, sum(1 << group - 1 for group in (1, 5, 7, 8, 9, 11, 19, 24, 25))
"""Links; and the addresses, routes, rules and sysctls of both IP versions."""
NFTABLES = NETLINK_NETFILTER, 1 << 6
MOST_DATAGRAMS = 1000
_NEW_GENERATION, _HEADERS_BYTES, _TABLE_NAME = 10 << 8 | 15, 20, 1


class Events:
    """They wait in the socket, which nobody listens to. The kernel drops what does not fit."""

    def __init__(self, protocol: int, groups: int) -> None:
        kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
        self._socket = socket.socket(socket.AF_NETLINK, kind, protocol)
        self._socket.bind((0, groups))

    def take(self) -> list[bytes] | None:
        """None if some were dropped."""
        datagrams, is_whole = [], True
        for _ in range(MOST_DATAGRAMS):
            try:
                datagrams.append(self._socket.recv(2**13))
            except BlockingIOError:
                return datagrams if is_whole else None
            except OSError:
                is_whole = False
        return None

    def close(self) -> None:
        self._socket.close()


def foreign_tables(datagrams: list[bytes]) -> set[str]:
    """The names of those that these events of nftables are about."""
    return {name for datagram in datagrams for name in _tables(datagram)} - {TABLE}


def _tables(datagram: bytes) -> Iterator[str]:
    start = 0
    while start < len(datagram):
        length, kind = struct.unpack_from("=IH", datagram, start)
        if kind != _NEW_GENERATION:
            found = netlink.attributes(datagram[start + _HEADERS_BYTES : start + length])
            yield netlink.text(found.get(_TABLE_NAME, b""))
        start += length + -length % 4
