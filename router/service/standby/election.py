"""Who should publish, going by the heartbeats of an instance's daemons, in the broker's order.

There is no vote, and no two clocks are compared: each daemon times only the silences that it hears.
"""

from math import inf

from router.protocol.control import Heartbeat, Presence

HEARTBEAT_SECONDS = 1.0
VACANT_AFTER_SECONDS = 5.0
LEASE_SECONDS = 4.0
"""How long after a heartbeat the holder may publish. It stops before another can begin."""
MOST_STANDBYS = 100


class Election:
    """Times are by a monotonic clock."""

    def __init__(self, daemon_id: str) -> None:
        self.holder = ""
        self._daemon_id = daemon_id
        self._holder_heard_at = self._claim_heard_at = -inf
        self._standbys: dict[str, float] = {}

    def receive_heartbeat(self, heartbeat: Heartbeat, now: float) -> bool:
        """Takes another daemon's. True if that one needs to be told at once who holds the lease."""
        is_new = self._standbys.pop(heartbeat.daemon, None) is None
        if heartbeat.lease == "holding":
            self.holder = heartbeat.daemon
            self._holder_heard_at = now
            self._claim_heard_at = -inf  # Any claim before this has been answered.
            return False
        if heartbeat.lease == "claiming":
            self._claim_heard_at = now
        recent = [*self._standbys.items(), (heartbeat.daemon, now)]
        self._standbys = dict(recent[-MOST_STANDBYS:])
        return is_new or heartbeat.lease == "claiming"

    def receive_presence(self, presence: Presence, now: float) -> None:
        """A holder's will frees the lease at once. The late will of an earlier one does not."""
        if presence.daemon == self._daemon_id:
            return
        if presence.state == "online":
            self.holder = presence.daemon
            self._holder_heard_at = now
        elif presence.state == "offline" and presence.daemon == self.holder:
            self._holder_heard_at = -inf

    def presume_holder(self, now: float) -> None:
        """After a spell of hearing nothing, the last holder gets time to be heard again."""
        self._holder_heard_at = now

    def has_holder(self, now: float) -> bool:
        return now < self._holder_heard_at + VACANT_AFTER_SECONDS

    def vacant_at(self) -> float:
        """From when a claim would win. An earlier claim by another has time to be made good."""
        return max(
            self._holder_heard_at + VACANT_AFTER_SECONDS, self._claim_heard_at + HEARTBEAT_SECONDS
        )

    def standbys(self, now: float) -> int:
        return sum(now < at + 3 * HEARTBEAT_SECONDS for at in list(self._standbys.values()))
