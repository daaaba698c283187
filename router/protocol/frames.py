"""What agents send to their neighbours, in frames of their own types inside a link's tunnel.

A probe is turned round by the far kernel, so it tests the real path and needs no far agent. The
kernel writes its count of probes into the echo, which tells loss on the way out from loss on the
way back. Summaries and notices keep every agent's view of the links the same.
"""

from collections.abc import Iterator, Sequence
from struct import Struct
from typing import NamedTuple

PROBE_TYPE, NOTICE_TYPE = 0x88B5, 0x88B6
"""The two EtherTypes that the IEEE keeps for local use."""
PROBE, ECHO, SUMMARY, NOTICES = range(1, 5)
COUNT_OFFSET_BITS = 64
NOTICES_IN_A_FRAME = 50
"""So that a frame fits any link, with no fragments."""
DOWN = 0xFFFF
LARGEST_SERIAL = 2**62

_PROBE, _SUMMARY, _NOTICE = Struct("!B3xII"), Struct("!B3xQ"), Struct("!QQHHH")
PROBE_BYTES = _PROBE.size


class Echo(NamedTuple):
    number: int
    turned: int
    """How many probes the far kernel had turned round before this one."""


class Summary(NamedTuple):
    digest: int


class Notice(NamedTuple):
    """What one end of a link says of it."""

    end: int
    """The link's number, twice, plus 1 for the end whose name sorts last."""
    serial: int
    label: int
    """What stands for the link in the path of a packet at that end."""
    delay_ms: int
    """Or `DOWN`."""
    mtu: int
    """Of the packets that it carries whole."""


def probe_frame(number: int) -> bytes:
    return _PROBE.pack(PROBE, number, 0)


def summary_frame(digest: int) -> bytes:
    return _SUMMARY.pack(SUMMARY, digest)


def notice_frames(notices: Sequence[Notice]) -> Iterator[bytes]:
    for first in range(0, len(notices), NOTICES_IN_A_FRAME):
        some = notices[first : first + NOTICES_IN_A_FRAME]
        yield b"".join([bytes([NOTICES]), *(_NOTICE.pack(*notice) for notice in some)])


def parse(frame: bytes) -> Echo | Summary | list[Notice] | None:
    """None for anything that an agent would not have sent."""
    kind, size = frame[0] if frame else None, len(frame)
    if kind == ECHO and size == _PROBE.size:
        return Echo(*_PROBE.unpack(frame)[1:])
    if kind == SUMMARY and size == _SUMMARY.size:
        return Summary(_SUMMARY.unpack(frame)[1])
    if (
        kind == NOTICES
        and size % _NOTICE.size == 1
        and 1 < size <= 1 + NOTICES_IN_A_FRAME * _NOTICE.size
    ):
        notices = list(map(Notice._make, _NOTICE.iter_unpack(frame[1:])))
        if all(notice.serial <= LARGEST_SERIAL and is_label(notice.label) for notice in notices):
            return notices
    return None


# A path rides in the twelve address bytes of a frame, one label for each hop after the first.
PATH_BYTES = 12
SHORT_LABELS, LONG_LABELS = range(1, 0xF0), range(0xF000, 0x10000)
"""A label takes one byte, or two if the first is 0xF0 or more. A byte of 0 ends the path."""
MOST_LINKS_ON_SHORT_LABELS, MOST_LINKS_AT_A_NODE = 200, 4000


def is_label(number: int) -> bool:
    return number in SHORT_LABELS or number in LONG_LABELS


def path_bytes(labels: Sequence[int]) -> bytes | None:
    """None if they do not fit."""
    packed = b"".join(label.to_bytes(1 + (label in LONG_LABELS)) for label in labels)
    return packed.ljust(PATH_BYTES, b"\0") if len(packed) <= PATH_BYTES else None
