"""Asking the kernel about routes, as `ip route` does.

`ip` cannot stop part of the way through a huge table, nor say which question of a batch failed.
"""

import socket
import struct
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_address
from itertools import islice
from typing import Literal

from router.agent.doctor.facts import Answers, Question, Route
from router.agent.doctor.gather.reading import in_turns
from router.agent.linux.names import PROTOCOL
from router.agent.linux.netlink import attributes
from router.network.model import Address

MOST_SCANNED = 300_000

# From linux/netlink.h and linux/rtnetlink.h.
_MESSAGE, _ROUTE = struct.Struct("=IHHII"), struct.Struct("=8BI")
"""The second is family, the two lengths, TOS, table, protocol, scope, type and flags."""
_ERROR, _DONE, _GET_ROUTE, _REQUEST, _DUMP = 2, 3, 26, 0x1, 0x300
_DESTINATION, _SOURCE, _IIF, _OIF, _GATEWAY, _METRIC, _MULTIPATH, _TABLE = 1, 2, 3, 4, 5, 6, 9, 15
_CLONED, _NAME_TABLE, _FIB_MATCH, _LOCAL_TABLE = 0x200, 0x1000, 0x2000, 255
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_KINDS: dict[int, Literal["unicast", "local", "reject"]] = {
    1: "unicast",
    2: "local",
    6: "reject",
    7: "reject",
    8: "reject",
}


def foreign_routes(version: int, most: int) -> tuple[list[Route], bool]:
    """Those of other programs, in all tables but `local`; and whether there are more."""
    names, routes = dict(socket.if_nameindex()), list[Route]()
    with _open() as kernel:
        kernel.send(_request(_DUMP, _ROUTE.pack(_FAMILIES[version], *bytes(8))))
        replies = _replies(kernel)
        for kind, body in islice(replies, MOST_SCANNED):
            if kind in (_DONE, _ERROR):
                return routes, False
            family, _, _, _, table, protocol, _, _, flags = _ROUTE.unpack_from(body)
            is_wanted = family == _FAMILIES[version] and table != _LOCAL_TABLE
            if is_wanted and protocol != PROTOCOL and not flags & _CLONED:
                routes.append(_route(body, names))
                if len(routes) > most:
                    break
    return routes, True


def ask(questions: Iterable[Question]) -> Answers:
    """Like `ip route get fibmatch`. No packet is sent."""
    names = dict(socket.if_nameindex())
    indexes = {name: index for index, name in names.items()}
    answers: dict[Question, Route | int] = {}
    with _open() as kernel:
        for question in in_turns(questions):
            if question.iif is None or question.iif in indexes:
                kernel.send(_request(0, _question(question, indexes)))
                kind, body = next(_replies(kernel))
                answers[question] = -_number(body[:4]) if kind == _ERROR else _route(body, names)
    return answers


def is_local(address: Address) -> bool:
    [answer] = ask([Question(address)]).values()
    return isinstance(answer, Route) and answer.kind == "local"


def _question(question: Question, indexes: dict[str, int]) -> bytes:
    destination, source, iif = question
    lengths = destination.max_prefixlen, source.max_prefixlen if source else 0
    flags = _FIB_MATCH | _NAME_TABLE  # IPv4 otherwise says that every route is in `main`.
    body = _ROUTE.pack(_FAMILIES[destination.version], *lengths, *bytes(5), flags)
    contents = {_DESTINATION: destination.packed}
    if source:
        contents[_SOURCE] = source.packed
    if iif:
        contents[_IIF] = struct.pack("=i", indexes[iif])
    for number, content in contents.items():
        body += struct.pack("=HH", 4 + len(content), number) + content
    return body


def _route(body: bytes, names: dict[int, str]) -> Route:
    family, length, _, _, table, protocol, _, kind, _ = _ROUTE.unpack_from(body)
    found = attributes(body[_ROUTE.size :])
    network = IPv4Network if family == socket.AF_INET else IPv6Network
    index = found.get(_OIF) or found.get(_MULTIPATH, b"")[4:8]  # Of its first next hop.
    return Route(
        network((found.get(_DESTINATION, 0), length), strict=False),
        names.get(_number(index), ""),
        ip_address(found[_GATEWAY]) if _GATEWAY in found else None,
        _number(found.get(_TABLE)) % 2**32 or table,
        _number(found.get(_METRIC)) % 2**32,
        protocol,
        _KINDS.get(kind, "other"),
    )


def _number(content: bytes | None) -> int:
    return int(struct.unpack("=i", content)[0]) if content else 0


def _open() -> socket.socket:
    opened = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    opened.settimeout(5)
    return opened


def _request(flags: int, body: bytes) -> bytes:
    return _MESSAGE.pack(_MESSAGE.size + len(body), _GET_ROUTE, _REQUEST | flags, 0, 0) + body


def _replies(kernel: socket.socket) -> Iterator[tuple[int, bytes]]:
    while True:
        datagram, start = kernel.recv(2**15), 0
        while start < len(datagram):
            length, kind = struct.unpack_from("=IH", datagram, start)
            yield kind, datagram[start + _MESSAGE.size : start + length]
            start += length + -length % 4
