"""The two queues between the broker and the engine. In both, the newest wins."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from typing import Any, NamedTuple, Protocol

from router.service.tasks import together

PUBLISHES_IN_FLIGHT, KEYS_IN_A_TURN = 20, 200
MAX_QUEUED_MESSAGES = 100_000
MAX_QUEUED_BYTES = 48 * 2**20


class Inbox:
    """Messages waiting for the engine, as (topic, payload, time of arrival)."""

    def __init__(self) -> None:
        self._messages: deque[tuple[str, bytes, float]] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, topic: str, payload: bytes, received: float) -> int:
        """Returns how many of the oldest were dropped to make room."""
        self._messages.append((topic, payload, received))
        self._bytes += len(payload) + len(topic)
        dropped = 0
        while self._bytes > MAX_QUEUED_BYTES or len(self._messages) > MAX_QUEUED_MESSAGES:
            self.take()
            dropped += 1
        return dropped

    def take(self) -> tuple[str, bytes, float]:
        message = self._messages.popleft()
        self._bytes -= len(message[1]) + len(message[0])
        return message


class Outgoing(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = True
    on_sent: Callable[[], None] | None = None


class Publisher(Protocol):
    async def publish(self, topic: str, payload: bytes, *, retain: bool) -> None: ...


Maker = Callable[[Any], Outgoing | None]
"""Makes the message for a key when its turn comes, if there is still one to send."""


class Outbox:
    """Messages waiting for the broker: at most one for each key, which is usually the topic."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Hashable, Maker] = OrderedDict()
        self._ahead: OrderedDict[Hashable, Maker] = OrderedDict()
        self._in_flight = 0
        self._idle_senders: deque[asyncio.Future[None]] = deque()
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._ahead)

    def put(self, message: Outgoing, key: Hashable = None, *, ahead: bool = False) -> None:
        self.put_all([(message.topic, key)], lambda _: message, ahead=ahead)

    def put_all(self, keys: Iterable[Hashable], make: Maker, *, ahead: bool = False) -> None:
        """It costs next to nothing for each key. What goes `ahead` passes all that does not.

        A key that is sent both ways must have a `make` that gives its latest message.
        """
        (self._ahead if ahead else self._waiting).update(dict.fromkeys(keys, make))
        if wanted := len(self):
            self._is_empty.clear()
        while wanted and self._idle_senders:  # Waking them all would delay a lone route.
            if not (sender := self._idle_senders.pop()).cancelled():
                sender.set_result(None)
                wanted -= 1

    async def send_for_ever(self, publisher: Publisher) -> None:
        """What is in flight when the connection drops is lost, and must be queued again."""
        await together(*(self._send(publisher) for _ in range(PUBLISHES_IN_FLIGHT)))

    async def emptied(self) -> None:
        await self._is_empty.wait()

    async def _send(self, publisher: Publisher) -> None:
        for turn in count(1):
            if turn % KEYS_IN_A_TURN == 0:  # Long runs of them may have nothing left to send.
                await asyncio.sleep(0)
            if not self:
                if not self._in_flight:
                    self._is_empty.set()
                self._idle_senders.append(woken := asyncio.get_running_loop().create_future())
                await woken
                continue
            key, make = (self._ahead or self._waiting).popitem(last=False)
            self._waiting.pop(key, None)
            if message := make(key):
                self._in_flight += 1
                await publisher.publish(message.topic, message.payload, retain=message.retain)
                self._in_flight -= 1
                if message.on_sent:
                    message.on_sent()
