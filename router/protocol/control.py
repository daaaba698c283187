"""Operators' commands, and what a daemon says about itself."""

from typing import Literal

from msgspec import Struct

from router.errors import InputError
from router.protocol.names import LinkKey

MAX_COMMAND_BYTES = 64 * 2**10
LONGEST_EXPIRY_SECONDS = 10 * 365 * 86_400


class Command(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An operator's instruction. A drain names a node or a link, and a pin names a flow."""

    action: Literal["drain", "undrain", "pin", "unpin"]
    node: str | None = None
    src: str | None = None
    dst: str | None = None
    link: str | None = None
    flow: str | None = None
    path: list[str] | None = None
    links: list[str | None] | None = None
    expires_in: float | None = None
    id: str | None = None
    """Echoed in the acknowledgement."""

    def check(self) -> None:
        """Raises `InputError` if the command would make no sense in any network."""
        if self.expires_in is not None and not 0 < self.expires_in <= LONGEST_EXPIRY_SECONDS:
            raise InputError("expires_in must be a number of seconds, above 0 and up to ten years")
        names_link = bool(self.src or self.dst or self.link)
        if self.action.endswith("drain") and (self.flow or bool(self.node) == names_link):
            raise InputError(f"{self.action} takes a node, or a link by src and dst or by its id")
        if self.path and self.links and len(self.links) != len(self.path) - 1:
            raise InputError("links needs one id, or null, for each hop")

    def __str__(self) -> str:
        link = LinkKey(self.src or "", self.dst or "", self.link)
        target = self.node or self.flow or (str(link) if self.src else f"[{self.link}]")
        way = f" to {' → '.join(self.path)}" if self.path else ""
        expiry = f" for {self.expires_in:g} s" if self.expires_in else ""
        return f"{self.action} {target}{way}{expiry}"


class Order(Struct, frozen=True):
    """The latest command about one node, link or flow, spelt out in full."""

    command: Command
    issued: float
    until: float | None = None


class Ack(Struct):
    id: str | None
    instance: str
    shard: str
    ok: bool
    message: str


class Presence(Struct):
    state: Literal["online", "offline"]
    instance: str
    shard: str
    blind: bool = False
    """True while routes are held because the probes are not getting through."""
    flows: int = 0
