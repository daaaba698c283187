"""The lock on the router, which one thread at a time may use."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import TypeVar

from router.runtime.tasks import in_thread_to_the_end

Result = TypeVar("Result")


class RouterLock:
    """Jobs take it one by one. The event loop may use the router unless it `is_in_thread`."""

    def __init__(
        self, before_job: Callable[[], Awaitable[None]], after_job: Callable[[], None]
    ) -> None:
        self._before_job, self._after_job = before_job, after_job
        self._lock = asyncio.Lock()
        self._in_thread_since: float | None = None

    @property
    def is_in_thread(self) -> bool:
        return self._in_thread_since is not None

    @property
    def seconds_in_thread(self) -> float:
        since = self._in_thread_since
        return 0.0 if since is None else monotonic() - since

    async def run(self, job: Callable[[], Result]) -> Result:
        async with self.held():
            return await self.in_thread(job)

    @asynccontextmanager
    async def held(self, *, is_urgent: bool = False) -> AsyncIterator[None]:
        """For a job that also has work on the event loop. An urgent one skips `before_job`."""
        async with self._lock:
            if not is_urgent:
                await self._before_job()
            try:
                yield
            finally:
                self._after_job()

    async def in_thread(self, job: Callable[[], Result]) -> Result:
        """Only while the lock is held."""
        self._in_thread_since = monotonic()
        try:
            return await in_thread_to_the_end(job)
        finally:
            self._in_thread_since = None
