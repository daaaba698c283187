"""Time spent in each phase of a round, by a clock that the caller lends."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Use as `with stopwatch.phase("routes"):`. Phases may nest."""

    def __init__(self, clock: Callable[[], float] = float) -> None:
        """By default, the clock stands at 0."""
        self._clock = clock
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = self._clock()
        try:
            yield
        finally:
            self._seconds[name] += self._clock() - started

    def take(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
