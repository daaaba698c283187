"""A count of bytes with its recent past, from which rates are read."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from math import inf

from router.protocol.measurements import BYTES_PER_MEGABIT

READINGS_KEPT = 100


class Odometer:
    def __init__(self) -> None:
        self.at, self.bytes = 0.0, 0
        self._readings: deque[tuple[float, int]] = deque(maxlen=READINGS_KEPT)

    def add(self, at: float, total_bytes: int) -> None:
        self.at, self.bytes = at, total_bytes
        self._readings.append((at, total_bytes))

    def forget(self, seconds: float) -> None:
        """All that a rate over this span does not need."""
        while len(self._readings) > 1 and self.at - self._readings[1][0] >= seconds:
            self._readings.popleft()

    def rates_mbps(self, seconds: float) -> Iterator[float]:
        """Between each two readings in this span."""
        for (start, start_bytes), (end, end_bytes) in pairwise(self._readings):
            if start < end >= self.at - seconds:
                yield (end_bytes - start_bytes) / (end - start) / BYTES_PER_MEGABIT

    def rate_mbps(self, seconds: float, until: float = inf) -> float | None:
        """Over the shortest span that is at least this long. None if there is none."""
        readings = reversed(self._readings)
        for end, end_bytes in readings:
            if end > until:
                continue
            for start, start_bytes in readings:
                if end - start >= seconds:
                    return (end_bytes - start_bytes) / (end - start) / BYTES_PER_MEGABIT
        return None
