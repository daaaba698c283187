"""The log's format, and logging for things that can happen thousands of times a second."""

import logging
from collections import Counter
from time import monotonic

QUIET_SECONDS = 10.0


def start_logging(level: int) -> None:
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")


class ThrottledLog:
    """One line of each kind every ten seconds, saying how many were left out."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._quiet_until: dict[str, float] = {}
        self._left_out: Counter[str] = Counter()

    def warn(self, kind: str, message: str, *args: object) -> None:
        now = monotonic()
        if now < self._quiet_until.get(kind, now):
            self._left_out[kind] += 1
            return
        self._quiet_until[kind] = now + QUIET_SECONDS
        left_out = self._left_out.pop(kind, 0)
        self._logger.warning(
            message + (f" (and {left_out:,} more like it)" if left_out else ""), *args
        )
