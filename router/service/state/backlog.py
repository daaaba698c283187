"""The flows whose new routes are yet to be journalled and published.

A large change goes out a batch at a time, so that its first routes need not wait for its last, and
rounds go on meanwhile. Only names wait here. A route is read when its turn comes, so it is never
stale.
"""

from collections import deque
from collections.abc import Iterable
from itertools import filterfalse

BATCH, FIRST_BATCH = 2000, 250
"""A change of up to one batch goes out whole. A larger one begins with a few, to be quick."""


class Backlog:
    def __init__(self) -> None:
        self._queues: dict[bool, deque[str]] = {True: deque(), False: deque()}
        self._waiting: dict[bool, set[str]] = {True: set(), False: set()}

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    @property
    def is_urgent(self) -> bool:
        """Whether the next batch is."""
        return bool(self._queues[True])

    def has_urgent(self, flow: str) -> bool:
        return flow in self._waiting[True]

    def add(self, flows: Iterable[str], *, is_urgent: bool) -> None:
        waiting = self._waiting[is_urgent]
        self._queues[is_urgent].extend(new := list(filterfalse(waiting.__contains__, flows)))
        waiting.update(new)

    def take(self) -> list[str]:
        queue, waiting = self._queues[self.is_urgent], self._waiting[self.is_urgent]
        waiting.difference_update(batch := [queue.popleft() for _ in range(min(BATCH, len(queue)))])
        return batch
