"""How far other daemons' clocks are ahead of this one's, going by their heartbeats."""

from collections import deque

from router.protocol.control import Heartbeat

HEARTBEATS_KEPT, DAEMONS_KEPT = 8, 1000
AGREED_WITHIN_SECONDS = 2.0


class ClockOffsets:
    """By the name under which each publishes orders: its instance's if it is active, or its own."""

    def __init__(self) -> None:
        self._offsets: dict[str, tuple[str, deque[float]]] = {}

    def receive_heartbeat(self, instance: str, heartbeat: Heartbeat, now: float) -> None:
        name = instance if heartbeat.lease == "holding" else heartbeat.daemon
        daemon, offsets = self._offsets.pop(name, ("", deque()))
        if daemon != heartbeat.daemon:
            offsets = deque(maxlen=HEARTBEATS_KEPT)
        offsets.append(heartbeat.time - now)
        self._offsets[name] = heartbeat.daemon, offsets
        if len(self._offsets) > DAEMONS_KEPT:
            del self._offsets[next(iter(self._offsets))]

    def offset_seconds(self, *names: str) -> float:
        """Of the first that has been heard. A delayed heartbeat only makes it seem less."""
        for name in names:
            if name in self._offsets:
                offset = max(self._offsets[name][1])
                return offset if abs(offset) > AGREED_WITHIN_SECONDS else 0.0
        return 0.0
