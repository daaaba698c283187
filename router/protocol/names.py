"""What may be a name, and how messages name links, paths and shards."""

import re
from collections.abc import Sequence
from hashlib import sha256
from itertools import chain, repeat
from typing import NamedTuple

from msgspec import Struct

MAX_NAME_CHARACTERS = 255
MAX_FLOW_NAME_CHARACTERS = 3 * MAX_NAME_CHARACTERS + 2
"""A pattern makes `<name>-<src>-<dst>`."""
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


def is_name(text: str) -> bool:
    return bool(text.strip()) and len(text) <= MAX_NAME_CHARACTERS and not UNPRINTABLE.search(text)


class LinkKey(NamedTuple):
    """One direction of a link: what identifies it, whatever its settings."""

    src: str
    dst: str
    id: str | None = None

    def reversed(self) -> "LinkKey":
        return LinkKey(self.dst, self.src, self.id)

    def __str__(self) -> str:
        return f"{self.src} → {self.dst}" + (f" [{self.id}]" if self.id else "")


class NamedLink(Struct, frozen=True, gc=False):
    """A `LinkKey` as messages write it, with its fields named."""

    src: str
    dst: str
    id: str | None = None

    @property
    def key(self) -> LinkKey:
        return LinkKey(self.src, self.dst, self.id)


class NamedPath(Struct, frozen=True, gc=False):
    path: list[str]
    links: list[str | None]
    """An id, or None, for each hop."""

    def hops(self) -> list[LinkKey]:
        return [LinkKey(*hop) for hop in zip(self.path, self.path[1:], self.links, strict=False)]


class WeightedPath(NamedPath, frozen=True, gc=False):
    weight: float


def path_text(nodes: Sequence[str], ids: Sequence[str | None]) -> str:
    """As in `ams -[fibre]→ lon → nyc`."""
    hops = (
        f" -[{id_}]→ {node}" if id_ else f" → {node}"
        for node, id_ in zip(nodes[1:], chain(ids, repeat(None)), strict=False)
    )
    return "".join([*nodes[:1], *hops])


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    def owns(self, flow_name: str) -> bool:
        """By a hash that is the same on every machine and in every release."""
        return int.from_bytes(sha256(flow_name.encode()).digest()[:8]) % self.total == self.number

    @property
    def instance(self) -> str:
        return f"shard-{self.number}" if self.total > 1 else "main"

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


def instances(shards: int) -> list[str]:
    """Their names, with that of an unsharded daemon."""
    return [Shard().instance, *(Shard(number, shards).instance for number in range(shards))]
