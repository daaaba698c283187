"""The queue of measurements for the engine. When it is full, the oldest are dropped."""

from collections import deque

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
