"""Takes note of what happens, and writes it down in a thread of its own.

Taking note costs the caller the same however many flows moved. The writer lets the routes go out
first, and then leaves the interpreter to others for most of the time. No fault of the disk reaches
the caller: what cannot be written waits in memory, up to a limit.
"""

import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from time import monotonic, time
from typing import NamedTuple, TypeVar

from router.engine.routes.changes import RouteChanges
from router.engine.snapshot import Snapshot
from router.protocol.control import Order
from router.protocol.routes import RouteChange
from router.service.history.archive import MOST_BYTES, Archive
from router.service.history.events import Event, Incident, LinkChange, Note, NoteKind
from router.service.history.incidents import Grouper, OpenIncident
from router.service.history.links import LinkHealth, Troubles
from router.service.history.logbook import Logbook
from router.service.history.tables import EVENTS_IN_A_BATCH, FILE_NAME, Batch, pack
from router.service.logs import ThrottledLog

HEAD_START_SECONDS = 0.02
REST_PER_SECOND_OF_WORK = 9
RETRY_SECONDS, CLOSING_SECONDS = 5.0, 5.0
MOST_QUEUED_EVENTS, MOST_UNWRITTEN_BYTES = 2_000_000, 16 * 2**20
ARCS_TO_AN_EVENT = 10
LONGEST_NOTE = 1000
ORDER_LEAD_SECONDS = 0.01
"""An order that closely follows another is stamped a little later than its note."""
CAUSES_FIRST = (Note, LinkChange, RouteChange)

log = logging.getLogger("router.history")
Result = TypeVar("Result")


class Queued(NamedTuple):
    events: Iterable[Event]
    size: int
    """The memory that it holds, in events."""
    health: LinkHealth | None = None
    """As these events leave it."""


class History:
    """One thread at a time may take notes. Any may read `file`, `health` and the counters."""

    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self.file = folder / FILE_NAME
        self.health: LinkHealth | None = None
        self.is_saving = True
        self.dropped = 0
        """How many times events were given up, for want of room in memory."""
        self._archive, self._log = Archive(self.file, most_bytes), ThrottledLog(log)
        self._stored_troubles: Troubles = self._attempt(self._archive.troubles) or {}
        self._last_times = {"route": 0.0, "note": 0.0} | (
            self._attempt(self._archive.last_times) or {}
        )
        # Ids follow the clock too, so that none is used twice if the file cannot be read just now.
        last_incident = self._attempt(self._archive.last_incident) or 0
        self._grouper = Grouper(max(last_incident + 1, int(time() * 1000)))
        self._logbook = Logbook()
        self._queue: deque[Queued] = deque()
        self._noted = self._handled = self._queued_events = self._waiters = 0
        self._progress, self._is_closing = threading.Condition(), False
        self._batches: list[Batch] = []
        self._incidents: dict[int, Incident] = {}
        self._troubles: Troubles | None = None
        self._unwritten_bytes = 0
        self._writer = threading.Thread(target=self._write, name="history", daemon=True)
        self._writer.start()

    def note_routes(self, changes: RouteChanges) -> None:
        if size := len(changes.moves):
            self._put(Queued(changes.moves, size))

    def note_moves(self, moves: list[RouteChange]) -> None:
        self._put(Queued(sorted(moves, key=lambda move: move.time), len(moves)))

    def recover(self, moves: Iterable[RouteChange], orders: Iterable[Order], now: float) -> None:
        """Add those of the journal's moves and orders that a crash kept from being written."""
        for order in orders:
            if self._last_times["note"] + ORDER_LEAD_SECONDS < order.issued <= now:
                self.note("command", order.issued, str(order.command))
        if newest := [move for move in moves if move.time >= self._last_times["route"]]:
            self._put(Queued(self._unwritten_among(newest), len(newest)))

    def note_links(self, snapshot: Snapshot) -> None:
        before = self.health or LinkHealth.of(snapshot.arcs, self._stored_troubles)
        self.health = health = before.after(snapshot)
        if health is not before:
            changes = health.changes_from(before, snapshot.prices.estimates.conditions)
            self._put(Queued(changes, len(changes) + len(health.codes) // ARCS_TO_AN_EVENT, health))

    def note(self, kind: NoteKind, time: float, text: str, ok: bool = True) -> None:
        """Routes and links that change at this very `time` are put down to it."""
        self._put(Queued([Note(time, kind, text[:LONGEST_NOTE], ok)], 1))

    @property
    def is_writing(self) -> bool:
        return self._handled < self._noted

    def catch_up(self, seconds: float) -> bool:
        """Hurry the writer until all that is noted so far is dealt with. False if time runs out."""
        with self._progress:
            noted = self._noted
            self._waiters += 1
            self._progress.notify_all()
            is_done = self._progress.wait_for(lambda: self._handled >= noted, seconds)
            self._waiters -= 1
            return is_done

    def close(self) -> None:
        """Writes what is left, unless the disk keeps it waiting."""
        with self._progress:
            self._is_closing = True
            self._progress.notify_all()
        self._writer.join(CLOSING_SECONDS)

    def _put(self, item: Queued) -> None:
        with self._progress:
            if self._queued_events > MOST_QUEUED_EVENTS:
                self._drop()
                return
            self._queue.append(item)
            self._noted += 1
            self._queued_events += item.size
            self._progress.notify_all()

    def _drop(self) -> None:
        self.dropped += 1
        self._log.warn("dropped", "the history cannot keep up, and is leaving events out")

    # The writer's thread

    def _write(self) -> None:
        while self._queue or not self._is_closing:
            with self._progress:
                self._progress.wait_for(lambda: self._queue or self._is_closing, RETRY_SECONDS)
            self._rest(HEAD_START_SECONDS)
            items = [self._queue.popleft() for _ in range(len(self._queue))]
            self._prepare(items)
            self._attempt(self._save)
            with self._progress:
                self._handled += len(items)
                self._queued_events -= sum(item.size for item in items)
                self._progress.notify_all()
        self._logbook.sum_up()
        self._archive.close()

    def _unwritten_among(self, moves: list[RouteChange]) -> Iterator[RouteChange]:
        """The crash may have come partway through the moves of one instant."""
        last_time = self._last_times["route"]
        written = self._attempt(lambda: self._archive.flows_moved_at(last_time)) or set()
        moves.sort(key=lambda move: move.time)
        yield from (move for move in moves if move.time > last_time or move.flow not in written)

    def _prepare(self, items: list[Queued]) -> None:
        touched: set[OpenIncident] = set()
        self._logbook.write([], monotonic())
        for events in self._paced(_causes_first(items)):
            self._logbook.write(events, monotonic())
            if self._unwritten_bytes > MOST_UNWRITTEN_BYTES and not self.is_saving:
                self._drop()
            else:
                touched.update(self._pack(events))
        self._incidents.update((each.id, each.summary()) for each in touched)
        if healths := [item.health for item in items if item.health]:
            self._troubles = healths[-1].troubles()

    def _paced(self, events: Iterator[Event]) -> Iterator[list[Event]]:
        """A few at a time, with a rest after each that is the longer the busier the process is."""
        started = monotonic()
        while some := list(islice(events, EVENTS_IN_A_BATCH)):
            yield some
            if len(some) == EVENTS_IN_A_BATCH:
                self._rest(REST_PER_SECOND_OF_WORK * (monotonic() - started))
                started = monotonic()

    def _rest(self, seconds: float) -> None:
        def is_hurried() -> bool:
            is_behind = self._queued_events > MOST_QUEUED_EVENTS / 4
            return is_behind or self._waiters > 0 or self._is_closing

        with self._progress:
            self._progress.wait_for(is_hurried, seconds)

    def _pack(self, events: list[Event]) -> Iterator[OpenIncident]:
        for _, simultaneous in groupby(events, lambda event: (event.time, type(event))):
            by_incident: dict[OpenIncident, list[Event]] = {}
            for event in simultaneous:
                by_incident.setdefault(self._grouper.place(event), []).append(event)
            for incident, its_events in by_incident.items():
                self._batches.append(batch := pack(its_events, incident.id))
                self._unwritten_bytes += len(batch.events) + len(batch.subjects)
                yield incident

    def _save(self) -> None:
        try:
            if self._batches or self._troubles is not None:
                self._archive.write(self._batches, self._incidents.values(), self._troubles)
                self._batches, self._incidents, self._troubles = [], {}, None
                self._unwritten_bytes = 0
        finally:  # On a full disk, this may make room.
            self._archive.trim(time())

    def _attempt(self, job: Callable[[], Result]) -> Result | None:
        try:
            result = job()
        except (OSError, sqlite3.Error) as error:
            if self._archive.set_aside_if_damaged(error):
                return self._attempt(job)
            self._archive.close()
            self._log.warn("disk", "cannot save %s: %s; routing goes on", self.file, error)
            self.is_saving = False
            return None
        self.is_saving = True
        return result


def _causes_first(items: list[Queued]) -> Iterator[Event]:
    """In order of time, whatever the order in which one instant's events were noted."""
    sources = [(next(events, None), events) for events in (iter(item.events) for item in items)]
    started = [(first, rest) for first, rest in sources if first]
    started.sort(key=lambda each: (each[0].time, CAUSES_FIRST.index(type(each[0]))))
    return chain.from_iterable(chain([first], rest) for first, rest in started)
