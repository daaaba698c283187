"""The two queues between the broker and the engine. In both, the newest wins."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from router.service.mqtt.broker import PUBLISHES_IN_FLIGHT, Connection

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


class Outbox:
    """Messages waiting for the broker: at most one for each key, which is usually the topic."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, Outgoing] = {}
        self._order: asyncio.Queue[Hashable] = asyncio.Queue()

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, message: Outgoing, key: Hashable = None) -> None:
        key = message.topic if key is None else key
        if key not in self._waiting:
            self._order.put_nowait(key)
        self._waiting[key] = message

    async def send_for_ever(self, connection: Connection) -> None:
        """What is in flight when the connection drops is lost, and must be queued again."""
        async with asyncio.TaskGroup() as senders:
            for _ in range(PUBLISHES_IN_FLIGHT):
                senders.create_task(self._send(connection))

    async def emptied(self) -> None:
        await self._order.join()

    async def _send(self, connection: Connection) -> None:
        while True:
            message = self._waiting.pop(await self._order.get())
            try:
                await connection.publish(message.topic, message.payload, retain=message.retain)
            finally:
                self._order.task_done()
            if message.on_sent:
                message.on_sent()
