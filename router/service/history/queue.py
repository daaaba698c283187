"""The events that are noted and not yet written. Any thread may add, and one takes."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple, get_args

from router.service.history.events import Event
from router.service.history.links import LinkHealth

MOST_EVENTS = 2_000_000
Lane = Literal["notes", "links", "moves"]
"""In order of precedence, so that a failure is on record long before all its moves are."""


class QueuedEvents(NamedTuple):
    number: int
    events: Iterator[Event]
    size: int
    """The memory that it holds, in events."""
    health: LinkHealth | None
    """The links' health after its events."""


class EventQueue:
    def __init__(self) -> None:
        self.is_closed = False
        self._lanes: dict[Lane, deque[QueuedEvents]] = {lane: deque() for lane in get_args(Lane)}
        self._added = self._done = self._size = self._waiters = 0
        self._change = threading.Condition()

    def __bool__(self) -> bool:
        return any(self._lanes.values())

    @property
    def is_done(self) -> bool:
        return self._done == self._added

    def add(
        self, lane: Lane, events: Iterable[Event], size: int, health: LinkHealth | None = None
    ) -> bool:
        """False if there is no room."""
        with self._change:
            if self._size > MOST_EVENTS:
                return False
            self._added += 1
            self._size += size
            self._lanes[lane].append(QueuedEvents(self._added, iter(events), size, health))
            self._change.notify_all()
            return True

    def catch_up(self, seconds: float) -> bool:
        with self._change:
            added = self._added
            self._waiters += 1
            self._change.notify_all()
            is_done = self._change.wait_for(lambda: self._done >= added, seconds)
            self._waiters -= 1
            return is_done

    def close(self) -> None:
        with self._change:
            self.is_closed = True
            self._change.notify_all()

    # The rest is for the writer's thread.

    def wait(self, seconds: float) -> None:
        with self._change:
            self._change.wait_for(lambda: bool(self) or self.is_closed, seconds)

    def rest(self, seconds: float) -> None:
        """Cut short if anyone is waiting, or room is running out."""
        with self._change:
            self._change.wait_for(
                lambda: self._waiters or self.is_closed or self._size > MOST_EVENTS / 4, seconds
            )

    def settle(self, seconds: float, tries: int) -> None:
        """Rest until nothing has been added for this long."""
        for _ in range(tries):
            added = self._added
            self.rest(seconds)
            if self._added == added:
                return

    def take(self, count: int) -> tuple[list[Event], LinkHealth | None]:
        """Up to `count` events of one entry, with its health if they are its last."""
        lane = next(filter(None, self._lanes.values()))
        entry = lane[0]
        events = list(islice(entry.events, count))
        if len(events) == count:
            return events, None
        with self._change:
            self._size -= lane.popleft().size
        return events, entry.health

    def mark_done(self) -> None:
        """All that was taken has been dealt with."""
        with self._change:
            firsts = (lane[0].number for lane in self._lanes.values() if lane)
            self._done = min(firsts, default=self._added + 1) - 1
            self._change.notify_all()
