"""The events that also go to the log: links that change, and flows that lose or regain a route."""

import logging
from collections import Counter
from collections.abc import Iterable

from router.protocol.names import path_text
from router.protocol.routes import Reason, RouteChange
from router.service.history.events import Event, LinkChange

LINES_OF_A_KIND, PERIOD_SECONDS = 10, 10.0
FAULTS = ("down", "silent", "lossy")

log = logging.getLogger("router")


class EventLog:
    """Each kind of line has its own ration, so a flood of one cannot hide another."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, str]] = Counter()
        self._period_ends = 0.0

    def write(self, events: Iterable[Event], now: float) -> None:
        if now >= self._period_ends:
            self.sum_up()
            self._period_ends = now + PERIOD_SECONDS
        for event in events:
            if kind := _kind_of(event):
                self._counts[kind] += 1
                if self._counts[kind] <= LINES_OF_A_KIND:
                    log.log(kind[0], "%s", _line(event))

    def sum_up(self) -> None:
        for (level, news), count in self._counts.items():
            if count > LINES_OF_A_KIND:
                log.log(level, "%d more %s; see `router history`", count - LINES_OF_A_KIND, news)
        self._counts.clear()


def _kind_of(event: Event) -> tuple[int, str] | None:
    if isinstance(event, LinkChange):
        return logging.WARNING if event.state in FAULTS else logging.INFO, f"links {event.news}"
    if not isinstance(event, RouteChange):
        return None
    if event.after is None:
        return logging.WARNING, "flows have no route"
    if event.before is None and event.reason is not Reason.FIRST:
        return logging.INFO, "flows have a route again"
    return None


def _line(event: Event) -> str:
    if isinstance(event, LinkChange):
        return f"link {event.text}"
    assert isinstance(event, RouteChange)
    if event.after is None:
        return f"flow {event.flow} has no route: {event.cause}"
    return f"flow {event.flow} has a route again: {path_text(event.after.path, event.after.links)}"
