"""Running things side by side, in such a way that they can always be stopped."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

ITEMS_IN_A_SLICE = 2000
"""A few milliseconds' worth."""

Item = TypeVar("Item")
Result = TypeVar("Result")


async def together(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run until the first of them ends, and end as it did.

    A `TaskGroup` forgets that it was cancelled if one of its tasks fails at the same moment.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


async def until_set(event: asyncio.Event, seconds: float) -> bool:
    """False if the time ran out first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


async def in_slices(items: Iterable[Item]) -> AsyncIterator[list[Item]]:
    """For long work on the event loop, which gets on with other things between slices."""
    for number, some in enumerate(batches(items, ITEMS_IN_A_SLICE)):
        if number:
            await asyncio.sleep(0)
        yield some


async def in_thread_to_the_end(job: Callable[[], Result]) -> Result:
    """A thread cannot be cancelled, so a caller that is must still wait for it."""
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, job))


async def to_the_end(job: Awaitable[Result]) -> Result:
    """If the caller is cancelled, that takes effect only once the job is done."""
    running = asyncio.ensure_future(job)
    try:
        return await asyncio.shield(running)
    finally:
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        if not running.cancelled():
            running.exception()  # Or asyncio would log it, if the caller has no more use for it.


async def in_abandonable_thread(job: Callable[[], Result]) -> Result:
    """Unlike `asyncio.to_thread`, this does not keep the process from exiting."""
    outcome: Future[Result] = Future()

    def run() -> None:
        outcome.set_running_or_notify_cancel()
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
