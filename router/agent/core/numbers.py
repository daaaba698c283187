"""Numbers that stand for names, alike on every node and in every release.

Only these reach the kernel and the frames' fixed parts, so no name needs escaping there.
"""

from functools import lru_cache
from hashlib import blake2b

from router.protocol.names import LinkKey


def number_of(*names: object) -> int:
    """63 bits."""
    return int.from_bytes(blake2b(repr(names).encode(), digest_size=8).digest()) >> 1


def link_number(key: LinkKey) -> int:
    """The same for both directions."""
    return number_of(*sorted([key.src, key.dst]), key.id)


def end_number(key: LinkKey) -> int:
    """For the end that `key` leaves from. The other end's differs in the last bit."""
    return 2 * link_number(key) + int(key.src > key.dst)


def vni_of(key: LinkKey) -> int:
    return link_number(key) % 0xFFFFFF + 1


@lru_cache(maxsize=4096)
def exit_tag(node: str) -> int:
    """Never 0, which is a path with no tag."""
    return number_of(node) % 0xFFFF + 1


def copy_tag(node: str) -> int:
    """For a packet that is sent twice. It is neither 0 nor the node's other tag."""
    return exit_tag(node) % 0xFFFF + 1
