"""Which path suits a connection that is alone, judged by what it has sent on each.

The daemon gives weight to whichever path has room, which is the one that a lone connection is not
on. A connection that simply followed the weights would swing for ever.
"""

from collections import deque
from collections.abc import Container
from math import inf

from router.agent.core.paths import Path

READINGS_KEPT, CLEARLY_MORE = 4, 1.25
TRIAL_SECONDS, DWELL_SECONDS, MEMORY_SECONDS = 2.5, 60.0, 300.0
"""The first is to show what it can do on a path. The second is between paths that are alike."""


class LoneConnection:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._since = -inf
        self._readings_mbps: deque[float] = deque(maxlen=READINGS_KEPT)
        self._records: dict[Path, tuple[float, float]] = {}
        """What it last sent on each path, and when."""

    def choose(
        self, path: Path, rate_mbps: float, heaviest: Path, paths: Container[Path], now: float
    ) -> Path:
        """It is on `path`, and the weights would have it on `heaviest`."""
        if path != self._path:
            self._since = now if self._path else -inf
            self._path = path
            self._readings_mbps.clear()
        self._readings_mbps.append(rate_mbps)
        best_mbps = max(self._readings_mbps)
        self._records[path] = best_mbps, now
        if now - self._since < TRIAL_SECONDS:
            return path
        known = {
            each: mbps
            for each, (mbps, at) in self._records.items()
            if each in paths and now - at < MEMORY_SECONDS
        }
        widest = max(known, key=known.__getitem__)
        if known[widest] > CLEARLY_MORE * best_mbps:
            return widest
        if heaviest not in known:
            return heaviest
        is_narrower = CLEARLY_MORE * known[heaviest] < best_mbps
        return path if is_narrower or now - self._since < DWELL_SECONDS else heaviest
