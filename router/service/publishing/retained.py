"""Each flow's route message as this daemon has it, and as the broker was last heard to."""

import asyncio
from collections.abc import Iterable

from msgspec import Struct

from router.runtime.tasks import in_slices

NOTHING = b""
"""What the broker holds for a flow whose route was cleared, or never published."""
ECHOES_AWAITED = FOREIGN_MESSAGES_KEPT = 8


class Difference(Struct, gc=False):
    own: bytes
    foreign: tuple[bytes, ...]
    """What else the broker has had for the flow. The last is what it holds now."""
    is_live: bool
    """One of them came as it was published, and not as a retained message."""


class RetainedRoutes:
    """It compares bytes, and decodes nothing. Only the event loop may use it."""

    def __init__(self) -> None:
        self.own: dict[str, bytes] = {}
        """With `NOTHING` for the flows that were removed."""
        self.on_broker: dict[str, bytes] = {}
        self.may_differ = asyncio.Event()
        self.live_messages = 0
        """How many routes have come as they were published."""
        self._to_check: set[str] = set()
        self._unechoed: dict[str, list[bytes]] = {}
        self._foreign: dict[str, list[bytes]] = {}
        """Others' messages since the last `take_differences`."""
        self._has_live_foreign: set[str] = set()

    @property
    def awaits_echoes(self) -> bool:
        return bool(self._unechoed)

    def keep_only(self, flows: Iterable[str]) -> None:
        for flow in self.own.keys() - flows:
            for by_flow in (self.own, self.on_broker, self._unechoed, self._foreign):
                by_flow.pop(flow, None)
            self._has_live_foreign.discard(flow)

    def forget_broker(self) -> None:
        """For a new connection, on which nothing has been heard."""
        self.on_broker = {}
        self._unechoed = {}
        self._to_check = set(self.own)

    def recheck(self, flows: Iterable[str]) -> None:
        self._to_check.update(flows)
        if self._to_check:
            self.may_differ.set()

    def sending(self, flow: str) -> bytes:
        """The message to publish now. It will come back, and is then no news."""
        sent = self._unechoed.setdefault(flow, [])
        sent.append(self.own[flow])
        del sent[:-ECHOES_AWAITED]
        return self.own[flow]

    def receive(self, flow: str, payload: bytes, retained: bool) -> None:
        if not retained:
            self.live_messages += 1
        sent = self._unechoed.get(flow, [])
        if payload in sent:
            position = sent.index(payload)
            self.on_broker[flow] = sent[position]  # The same bytes, so as not to keep two copies.
            del sent[: position + 1]
            if not sent:
                del self._unechoed[flow]
        elif payload == self.own[flow]:
            self.on_broker[flow] = self.own[flow]
        elif not (retained and payload == self.on_broker.get(flow)):
            self.on_broker[flow] = payload
            self._foreign[flow] = [*self._foreign.get(flow, ()), payload][-FOREIGN_MESSAGES_KEPT:]
            if not retained:
                self._has_live_foreign.add(flow)
            self.recheck([flow])

    def note_missing(self, flows: Iterable[str]) -> None:
        """The broker was asked for these, and had none."""
        for flow in flows:
            if flow in self.own and flow not in self._unechoed:
                self.receive(flow, NOTHING, retained=True)

    async def take_differences(self, *, even_overwritten: bool = False) -> dict[str, Difference]:
        self.may_differ.clear()
        differences = {}
        async for flows in in_slices(list(self._to_check)):
            self._to_check.difference_update(flows)
            for flow in flows:
                if flow not in self.own:
                    continue
                own, current = self.own[flow], self.on_broker.get(flow, NOTHING)
                earlier = [each for each in self._foreign.pop(flow, ()) if each != current]
                if current != own or (earlier and even_overwritten):
                    is_live = flow in self._has_live_foreign
                    differences[flow] = Difference(own, (*earlier, current), is_live)
            self._has_live_foreign.difference_update(flows)
        return differences
