"""How far other daemons' clocks are ahead of this one's, going by their signs."""

from collections import deque

SIGNS_KEPT, DAEMONS_KEPT = 8, 1000
AGREED_WITHIN_SECONDS = 2.0


class Clocks:
    """By the name under which each publishes orders: its instance's if it is active, or its own."""

    def __init__(self) -> None:
        self._leads: dict[str, tuple[str, deque[float]]] = {}

    def hear(self, name: str, daemon: str, lead_seconds: float) -> None:
        known_as, leads = self._leads.pop(name, ("", deque()))
        if known_as != daemon:
            leads = deque(maxlen=SIGNS_KEPT)
        leads.append(lead_seconds)
        self._leads[name] = daemon, leads
        if len(self._leads) > DAEMONS_KEPT:
            del self._leads[next(iter(self._leads))]

    def lead_seconds(self, *names: str) -> float:
        """Of the first that has been heard. A sign that was held up only makes it seem less."""
        lead = next((max(self._leads[name][1]) for name in names if name in self._leads), 0.0)
        return lead if abs(lead) > AGREED_WITHIN_SECONDS else 0.0
