"""Who should publish, going by the signs that an instance's daemons give in the broker's order.

There is no vote, and no two clocks are compared: each daemon times only the silences that it hears.
"""

from math import inf

from router.protocol.control import Presence, Sign

SIGN_SECONDS = 1.0
"""How often each daemon gives a sign."""
VACANT_AFTER_SECONDS = 5.0
LEASE_SECONDS = 4.0
"""How long after a sign its holder may publish. It stops before another can begin."""
MOST_STANDBYS = 100


class Election:
    """Times are by a monotonic clock."""

    def __init__(self, daemon: str) -> None:
        self.daemon = daemon
        self._holder, self._holder_heard_at, self._claim_heard_at = "", -inf, -inf
        self._standbys: dict[str, float] = {}

    def hear(self, sign: Sign, now: float) -> bool:
        """Takes another daemon's sign. True if it needs to be told at once who holds the seat."""
        is_new = self._standbys.pop(sign.daemon, None) is None
        if sign.stance == "holding":
            self._holder, self._holder_heard_at = sign.daemon, now
            self._claim_heard_at = -inf  # Any claim before this has been answered.
            return False
        if sign.stance == "claiming":
            self._claim_heard_at = now
        recent = [*self._standbys.items(), (sign.daemon, now)]
        self._standbys = dict(recent[-MOST_STANDBYS:])
        return is_new or sign.stance == "claiming"

    def hear_presence(self, presence: Presence, now: float) -> None:
        """A holder's will frees the seat at once. The late will of an earlier one does not."""
        if presence.daemon == self.daemon:
            return
        if presence.state == "online":
            self._holder, self._holder_heard_at = presence.daemon, now
        elif presence.daemon == self._holder:
            self._holder_heard_at = -inf

    def presume_holder(self, now: float) -> None:
        """After a spell of hearing nothing, the last holder gets time to be heard again."""
        self._holder_heard_at = now

    def has_holder(self, now: float) -> bool:
        return now < self._holder_heard_at + VACANT_AFTER_SECONDS

    def vacant_at(self) -> float:
        """From when a claim would win. An earlier claim by another has time to be made good."""
        return max(
            self._holder_heard_at + VACANT_AFTER_SECONDS, self._claim_heard_at + SIGN_SECONDS
        )

    def standbys(self, now: float) -> int:
        return sum(now < at + 3 * SIGN_SECONDS for at in list(self._standbys.values()))
