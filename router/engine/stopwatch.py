"""Time spent in each phase of a round, by a clock that the caller lends."""

from collections import defaultdict
from collections.abc import Callable


class Stopwatch:
    """Use as `with stopwatch.phase("routes"):`. Phases may nest."""

    def __init__(self, clock: Callable[[], float] = float) -> None:
        """By default, the clock stands at 0."""
        self._clock = clock
        self._seconds: dict[str, float] = defaultdict(float)

    def phase(self, name: str) -> "Phase":
        return Phase(self._clock, self._seconds, name)

    def take(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds


class Phase:
    """A class, since a generator's context would cost more than a small flow's linear step."""

    __slots__ = ("_clock", "_name", "_seconds", "_started")

    def __init__(self, clock: Callable[[], float], seconds: dict[str, float], name: str) -> None:
        self._clock, self._seconds, self._name = clock, seconds, name

    def __enter__(self) -> None:
        self._started = self._clock()

    def __exit__(self, *_: object) -> None:
        self._seconds[self._name] += self._clock() - self._started
