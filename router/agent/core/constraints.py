"""The drains and pins that an agent must respect when it chooses a path for itself."""

from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from router.protocol.agents import Constraint


class Constraints:
    """They end by the steady clock, so it does not matter what time this host thinks it is."""

    def __init__(self) -> None:
        self._deadlines: dict[Constraint, float] = {}

    def replace_all(self, published: Iterable[Constraint], now: float) -> None:
        before, self._deadlines = self._deadlines, {}
        for each in published:
            deadline = inf if each.expires_in is None else now + each.expires_in
            # A retained message may be old, and would make the time left seem longer than it is.
            constraint = replace(each, expires_in=None)
            self._deadlines[constraint] = min(deadline, before.get(constraint, inf))

    def in_force(self, now: float) -> list[Constraint]:
        return [each for each, deadline in self._deadlines.items() if now < deadline]

    def with_time_left(self, now: float) -> list[Constraint]:
        """Those that have ended too, or the broker's old copy would start them again."""
        return [
            each if deadline == inf else replace(each, expires_in=max(deadline - now, 0))
            for each, deadline in self._deadlines.items()
        ]
