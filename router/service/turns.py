"""Taking turns with the router, which one thread at a time may use."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import TypeVar

from router.runtime.tasks import in_thread_to_the_end

Result = TypeVar("Result")


class Turns:
    """The event loop has the router, except while a job has taken it to a worker thread."""

    def __init__(
        self, before_turn: Callable[[], Awaitable[None]], after_turn: Callable[[], None]
    ) -> None:
        self._before_turn, self._after_turn = before_turn, after_turn
        self._lock = asyncio.Lock()
        self._away_since: float | None = None

    @property
    def is_away(self) -> bool:
        return self._away_since is not None

    @property
    def away_seconds(self) -> float:
        since = self._away_since
        return 0.0 if since is None else monotonic() - since

    async def run(self, job: Callable[[], Result]) -> Result:
        async with self.turn():
            return await self.in_thread(job)

    @asynccontextmanager
    async def turn(self, *, is_hurried: bool = False) -> AsyncIterator[None]:
        """For a job that first needs something of the event loop's. Hurry skips `before_turn`."""
        async with self._lock:
            if not is_hurried:
                await self._before_turn()
            try:
                yield
            finally:
                self._after_turn()

    async def in_thread(self, job: Callable[[], Result]) -> Result:
        """Only within a turn."""
        self._away_since = monotonic()
        try:
            return await in_thread_to_the_end(job)
        finally:
            self._away_since = None
