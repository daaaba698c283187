"""Telling a fresh measurement from an old one, without trusting any clock.

A probe's stamps are compared only with each other and with how far they usually lag their arrival.
Stamps that go back, or lag more than usual, are refused, unless they keep pace with real time for
three measurements in a row: then a clock has been reset. It may have been ours, so other probes
whose lag has jumped by as much are believed at once.
"""

from collections import deque
from math import inf
from typing import Annotated, Any, NamedTuple

from router.arrays import Records
from router.columns import Columns
from router.protocol.measurements import MAX_DELAY_MS, Rejection
from router.ranges import Range, Time

LEAST_TOLERANCE_SECONDS = 5.0
TOLERANCE_IN_PERIODS = 3
LAG_GAIN = 0.05
"""How fast the usual lag follows one that rises. It follows one that falls at once."""
REFUSALS_TO_RESET = 3
SAME_STAMP_KEPT = 8
NO_REPLY = -1.0


class Clock(Columns):
    """For each probe."""

    stamp: Time = -inf
    lag_seconds: Time = inf
    delay_ms: Annotated[Any, Range(0, MAX_DELAY_MS, NO_REPLY)] = 0.0
    """What came with the stamp, or `NO_REPLY`."""


class Refusals(NamedTuple):
    """One probe's refused measurements in a row."""

    after_stamp: float
    first_received: float
    first_lag: float
    length: int


class Reset(NamedTuple):
    received: float
    jump_seconds: float


class StampChecker:
    """Judges the measurements whose stamps are not plainly in order and on time."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._refusals: dict[int, Refusals] = {}
        self._seen: dict[int, deque[tuple[float, float]]] = {}
        self._last_reset = Reset(-inf, 0.0)

    def judge(
        self, probe: int, clock: Records, period: float, report: tuple[float, float, float]
    ) -> Rejection | float:
        """Why the stamp, arrival and delay in `report` are refused, or else the usual lag."""
        stamp, received, delay = report
        last, usual, lag = float(clock["stamp"]), float(clock["lag_seconds"]), received - stamp
        tolerance = max(LEAST_TOLERANCE_SECONDS, TOLERANCE_IN_PERIODS * period)
        if stamp == last:  # A coarse or stuck clock stamps different measurements alike.
            is_repeat = self._was_seen(probe, stamp, delay, float(clock["delay_ms"]))
            return Rejection.DUPLICATE if is_repeat else usual
        jumped_alike = abs(lag - usual - self._last_reset.jump_seconds) <= LEAST_TOLERANCE_SECONDS
        if stamp > last and jumped_alike and last + usual < self._last_reset.received:
            return lag
        if stamp > last and lag <= usual + tolerance:
            return usual

        run = self._refusals.get(probe)
        keeps_pace = run and abs(lag - run.first_lag) <= (received - run.first_received) / 2
        if not (run and keeps_pace and run.after_stamp == last):
            run = Refusals(last, received, lag, 0)
        run = self._refusals[probe] = run._replace(length=run.length + 1)
        if run.length >= REFUSALS_TO_RESET and received - run.first_received > self._interval:
            self._last_reset = Reset(received, lag - usual)
            return lag
        if usual < -tolerance and abs(lag) <= LEAST_TOLERANCE_SECONDS:  # Its clock was put right.
            return lag
        return Rejection.OUT_OF_ORDER if stamp < last else Rejection.LATE

    def _was_seen(self, probe: int, stamp: float, delay: float, last_delay: float) -> bool:
        """A failure counts as new unless it was the last word, since all failures look alike."""
        seen = self._seen.setdefault(probe, deque(maxlen=SAME_STAMP_KEPT))
        seen.append((stamp, last_delay))
        return delay == last_delay or (delay != NO_REPLY and (stamp, delay) in seen)
