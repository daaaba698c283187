"""Hearing from the kernel that something has changed, and whether it may concern the agent."""

import socket
import struct
from collections.abc import Container, Iterator
from enum import Flag, auto

from router.agent.linux import nat
from router.agent.linux.names import OUTER_DEVICE, TABLE
from router.agent.linux.rtnetlink import OtherRoutes, is_own_route
from router.agent.linux.sockets import NETLINK_NETFILTER, enlarge_buffer

_ROUTE_GROUPS = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 1 << 18 | 1 << 23
"""Netlink's groups for links, the addresses, routes and rules of both IP versions, and settings."""
_NFTABLES_GROUP = 1 << 6
_HEADER = struct.Struct("=IHHII")
"""Length, type, flags, sequence, and the sender's port, which for nft is its process id."""
_DELETE_ADDRESS, _NEW_ROUTE, _DELETE_ROUTE, _NEW_RULE, _DELETE_RULE = 21, 24, 25, 32, 33


class Doubt(Flag):
    """What must be observed again."""

    NONE = 0
    HOST = auto()
    ROUTES = auto()
    OTHER_ROUTES = auto()
    TABLES = auto()
    ALL = HOST | ROUTES | OTHER_ROUTES | TABLES


class KernelEvents:
    def __init__(self, own_pids: Container[int], other_routes: OtherRoutes) -> None:
        self._own_pids, self._other_routes = own_pids, other_routes
        self._routing = _subscribe(socket.NETLINK_ROUTE, _ROUTE_GROUPS)
        self._nftables = _subscribe(NETLINK_NETFILTER, _NFTABLES_GROUP)
        self.sockets = self._routing, self._nftables

    def drain(self) -> Doubt:
        doubt = Doubt.NONE
        for event in _datagrams(self._routing):
            doubt |= Doubt.HOST
            if event is None or _may_move_own_routes(event):
                doubt |= Doubt.ROUTES
            if event is None or self._may_move_other_routes(event):
                doubt |= Doubt.OTHER_ROUTES
        for event in _datagrams(self._nftables):
            if event is None or self._touches_own_table(event):
                doubt |= Doubt.TABLES
            elif nat.may_change(event):
                doubt |= Doubt.HOST
        return doubt

    def _may_move_other_routes(self, event: bytes) -> bool:
        is_route = _HEADER.unpack_from(event)[1] in (_NEW_ROUTE, _DELETE_ROUTE)
        return not is_route or self._other_routes.includes(event[_HEADER.size :])

    def _touches_own_table(self, event: bytes) -> bool:
        """The kernel names the table in each event, and a datagram holds those of one commit."""
        *_, sender = _HEADER.unpack_from(event)
        return f"{TABLE}\0".encode() in event and sender not in self._own_pids


def _may_move_own_routes(event: bytes) -> bool:
    """The kernel says nothing of the IPv4 routes that go with an address, or with their device."""
    length, kind, *_ = _HEADER.unpack_from(event)
    if kind in (_NEW_ROUTE, _DELETE_ROUTE):
        return is_own_route(event[_HEADER.size : length])
    return kind in (_DELETE_ADDRESS, _NEW_RULE, _DELETE_RULE) or OUTER_DEVICE.encode() in event


def _subscribe(protocol: int, groups: int) -> socket.socket:
    opened = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
    enlarge_buffer(opened)
    opened.bind((0, groups))
    return opened


def _datagrams(source: socket.socket) -> Iterator[bytes | None]:
    """None stands for some that were lost."""
    while True:
        try:
            yield source.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            yield None
