"""Reading the forwarding table's counters over netlink.

Starting `nft` each interval would cost more than all else that the agent does, and some releases
fetch the whole table first. These requests commit nothing, and so raise no event.
"""

import asyncio
import os
import socket
import struct
from collections.abc import Iterator

from router.agent.core.flow_rates import FlowCounters
from router.agent.core.placement import Bucket, Load
from router.agent.linux.names import TABLE
from router.agent.linux.sockets import NETLINK_NETFILTER

# From linux/netlink.h, linux/netfilter/nfnetlink.h and linux/netfilter/nf_tables.h.
_MESSAGE, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
"""Length, type, flags, sequence and port; and length and type."""
_NETDEV_FAMILY = bytes([5, 0, 0, 0])
_REQUEST, _DUMP = 0x1, 0x300
_ERROR, _DONE = 2, 3
_GET_TABLE, _GET_ELEMENTS, _GET_OBJECT = 10 << 8 | 1, 10 << 8 | 13, 10 << 8 | 19
_TABLE_NAME, _TABLE_HANDLE = 1, 4
_OBJECT_TABLE, _OBJECT_NAME, _OBJECT_TYPE, _OBJECT_DATA = 1, 2, 3, 4
_COUNTER_TYPE, _COUNTER_BYTES, _COUNTER_PACKETS = 1, 1, 2
_LIST_TABLE, _LIST_SET, _LIST_ELEMENTS = 1, 2, 3
_ELEMENT_KEY, _ELEMENT_EXPRESSION, _KEY_VALUE, _EXPRESSION_DATA = 1, 7, 1, 2
_TYPE_MASK = 0x3FFF
_DATAGRAM_BYTES = 2**15
"""The most that the kernel puts in one, which is some 300 counters."""


async def flow_counters() -> FlowCounters:
    """Raises `OSError`, as when the table is gone. It gives way to other tasks as it reads."""
    table, sent_bytes = f"{TABLE}\0".encode(), dict[str, int]()
    with _open() as kernel:
        kernel.send(_request(_GET_TABLE, _REQUEST, {_TABLE_NAME: table}))
        [listed] = _messages(kernel.recv(_DATAGRAM_BYTES))
        assert listed, "only a dump has an end"
        handle = int.from_bytes(listed[_TABLE_HANDLE])
        wanted = {_OBJECT_TABLE: table, _OBJECT_TYPE: _COUNTER_TYPE.to_bytes(4)}
        kernel.send(_request(_GET_OBJECT, _REQUEST | _DUMP, wanted))
        while True:
            for counter in _messages(kernel.recv(_DATAGRAM_BYTES)):
                if counter is None:
                    return FlowCounters(handle, sent_bytes)
                name = counter[_OBJECT_NAME].rstrip(b"\0").decode(errors="replace")
                figures = _attributes(counter[_OBJECT_DATA])
                sent_bytes[name] = int.from_bytes(figures[_COUNTER_BYTES])
            await asyncio.sleep(0)


def bucket_loads(name: str) -> dict[Bucket, Load]:
    """Raises `OSError`, as when the set is gone."""
    wanted = {_LIST_TABLE: f"{TABLE}\0".encode(), _LIST_SET: f"{name}\0".encode()}
    by_key: dict[bytes, dict[int, bytes]] = {}  # A dump repeats itself if the set grows meanwhile.
    with _open() as kernel:
        kernel.send(_request(_GET_ELEMENTS, _REQUEST | _DUMP, wanted))
        while True:
            for message in _messages(kernel.recv(_DATAGRAM_BYTES)):
                if message is None:
                    return _by_bucket(by_key)
                for _, packed in _each_attribute(message.get(_LIST_ELEMENTS, b"")):
                    element = _attributes(packed)
                    counter = _attributes(element.get(_ELEMENT_EXPRESSION, b""))
                    key = _attributes(element[_ELEMENT_KEY])[_KEY_VALUE]
                    by_key[key] = _attributes(counter.get(_EXPRESSION_DATA, b""))


def _by_bucket(by_key: dict[bytes, dict[int, bytes]]) -> dict[Bucket, Load]:
    loads: dict[Bucket, Load] = {}
    for (*_, number, protocol, _marker), figures in by_key.items():
        bucket = Bucket(number, protocol == socket.IPPROTO_TCP)
        sent_bytes, packets = loads.get(bucket, (0, 0))
        loads[bucket] = Load(
            sent_bytes + int.from_bytes(figures.get(_COUNTER_BYTES, b"")),
            packets + int.from_bytes(figures.get(_COUNTER_PACKETS, b"")),
        )
    return loads


def _open() -> socket.socket:
    """The kernel writes each answer within the call before, so there is nothing to wait for."""
    kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
    return socket.socket(socket.AF_NETLINK, kind, NETLINK_NETFILTER)


def _request(kind: int, flags: int, attributes: dict[int, bytes]) -> bytes:
    body = _NETDEV_FAMILY
    for number, content in attributes.items():
        body += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(content), number) + content
        body += bytes(-len(body) % 4)
    return _MESSAGE.pack(_MESSAGE.size + len(body), kind, flags, 0, 0) + body


def _messages(datagram: bytes) -> Iterator[dict[int, bytes] | None]:
    """The attributes of each, or None for the end of a dump."""
    start = 0
    while start < len(datagram):
        length, kind, *_ = _MESSAGE.unpack_from(datagram, start)
        body = datagram[start + _MESSAGE.size : start + length]
        if kind == _ERROR:
            code = -struct.unpack_from("=i", body)[0]
            raise OSError(code, os.strerror(code))
        yield None if kind == _DONE else _attributes(body[len(_NETDEV_FAMILY) :])
        start += length + -length % 4


def _attributes(packed: bytes) -> dict[int, bytes]:
    return dict(_each_attribute(packed))


def _each_attribute(packed: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(packed):
        length, number = _ATTRIBUTE.unpack_from(packed, start)
        yield number & _TYPE_MASK, packed[start + _ATTRIBUTE.size : start + length]
        start += length + -length % 4
