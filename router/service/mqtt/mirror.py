"""Each flow's route message as this daemon has it, and as the broker was last heard to."""

import asyncio
from collections.abc import Iterable

from msgspec import Struct

from router.runtime.tasks import in_slices

NOTHING = b""
"""What the broker holds for a flow whose route was cleared, or never published."""
ECHOES_AWAITED = STRANGERS_KEPT = 8


class Difference(Struct, gc=False):
    own: bytes
    others: tuple[bytes, ...]
    """What else the broker has had for the flow. The last is what it holds now."""
    is_witnessed: bool
    """One of them came as it was published."""


class Mirror:
    """It compares bytes, and decodes nothing. Only the event loop may use it."""

    def __init__(self) -> None:
        self.table: dict[str, bytes] = {}
        """With `NOTHING` for the flows that were removed."""
        self.held: dict[str, bytes] = {}
        self.differs = asyncio.Event()
        self.heard = 0
        """How many routes have come as they were published, and not as retained ones."""
        self._suspects: set[str] = set()
        self._witnessed: set[str] = set()
        self._unechoed: dict[str, list[bytes]] = {}
        self._strangers: dict[str, list[bytes]] = {}
        """Others' messages since the last `take_differences`."""

    @property
    def awaits_echoes(self) -> bool:
        return bool(self._unechoed)

    def keep_only(self, flows: Iterable[str]) -> None:
        for flow in self.table.keys() - flows:
            for by_flow in (self.table, self.held, self._unechoed, self._strangers):
                by_flow.pop(flow, None)
            self._witnessed.discard(flow)

    def begin(self) -> None:
        """For a new connection, on which nothing has been heard."""
        self.held, self._unechoed, self._suspects = {}, {}, set(self.table)

    def suspect(self, flows: Iterable[str]) -> None:
        self._suspects.update(flows)
        if self._suspects:
            self.differs.set()

    def sending(self, flow: str) -> bytes:
        """The message to publish now. It will come back, and is then no news."""
        sent = self._unechoed.setdefault(flow, [])
        sent.append(payload := self.table[flow])
        del sent[:-ECHOES_AWAITED]
        return payload

    def hear(self, flow: str, payload: bytes, retained: bool) -> None:
        self.heard += not retained
        sent = self._unechoed.get(flow, [])
        if payload in sent:
            self.held[flow] = sent[at := sent.index(payload)]
            del sent[: at + 1]
            if not sent:
                del self._unechoed[flow]
        elif payload == self.table[flow]:
            self.held[flow] = self.table[flow]
        elif not (retained and payload == self.held.get(flow)):
            self.held[flow] = payload
            self._strangers[flow] = [*self._strangers.get(flow, ()), payload][-STRANGERS_KEPT:]
            self._witnessed.update([flow] * (not retained))
            self.suspect([flow])

    def hear_nothing(self, flows: Iterable[str]) -> None:
        """The broker was asked for these, and had none."""
        for flow in flows:
            if flow in self.table and flow not in self._unechoed:
                self.hear(flow, NOTHING, retained=True)

    async def take_differences(self, *, even_overwritten: bool = False) -> dict[str, Difference]:
        """Of the flows that are suspect."""
        self.differs.clear()
        differences = {}
        async for flows in in_slices(list(self._suspects)):
            self._suspects.difference_update(flows)
            for flow in filter(self.table.__contains__, flows):
                own, held = self.table[flow], self.held.get(flow, NOTHING)
                earlier = [each for each in self._strangers.pop(flow, ()) if each != held]
                if held != own or (earlier and even_overwritten):
                    differences[flow] = Difference(own, (*earlier, held), flow in self._witnessed)
            self._witnessed.difference_update(flows)
        return differences
