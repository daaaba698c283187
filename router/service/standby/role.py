"""The daemon's role, as a state machine with no socket or clock.

Of the daemons that share a prefix and a shard, one holds the lease and publishes. Each daemon
connects, reads what the broker retains, and then takes part in the election. If it hears another
hold the lease, it becomes a standby. If it is elected, it takes the lease, adopts the routes and
orders that are in force, and only then is active. Every failure leads back to being disconnected:
of either connection, or of the lease.

A daemon that has been a standby goes on *following* until it is active itself: its own moves are
only tentative, and its takeover republishes nothing that the broker already has. So the states
come in two lines, and hearing a holder crosses from the first to the second:

    DISCONNECTED          ->  CANDIDATE                     ->  STARTING     ->  ACTIVE
    STANDBY_DISCONNECTED  ->  STANDBY_CANDIDATE -> STANDBY  ->  TAKING_OVER  ->  ACTIVE

The lease runs out unless the broker keeps acknowledging heartbeats. That is a matter of time and
not an event, since a frozen process sees no events: `RoleMachine.role` takes the time.
"""

from enum import Enum, auto
from math import inf
from typing import Literal

Role = Literal["starting", "standby", "active"]
"""The states as an operator sees them."""


class RoleState(Enum):
    DISCONNECTED = auto()
    CANDIDATE = auto()
    STARTING = auto()
    ACTIVE = auto()
    STANDBY_DISCONNECTED = auto()
    STANDBY_CANDIDATE = auto()
    """It has connected again, and has yet to hear whether the holder is still there."""
    STANDBY = auto()
    TAKING_OVER = auto()


class RoleEvent(Enum):
    CONNECTED = auto()
    """And it has read all that the broker retains for it."""
    HOLDER_HEARD = auto()
    ELECTED = auto()
    ROUTES_ADOPTED = auto()
    DISCONNECTED = auto()


TRANSITIONS: dict[RoleState, dict[RoleEvent, RoleState]] = {
    RoleState.DISCONNECTED: {
        RoleEvent.CONNECTED: RoleState.CANDIDATE,
        RoleEvent.HOLDER_HEARD: RoleState.STANDBY_DISCONNECTED,  # On a connection that is closing.
        RoleEvent.DISCONNECTED: RoleState.DISCONNECTED,
    },
    RoleState.CANDIDATE: {
        RoleEvent.HOLDER_HEARD: RoleState.STANDBY,
        RoleEvent.ELECTED: RoleState.STARTING,
        RoleEvent.DISCONNECTED: RoleState.DISCONNECTED,
    },
    RoleState.STARTING: {
        RoleEvent.ROUTES_ADOPTED: RoleState.ACTIVE,
        RoleEvent.DISCONNECTED: RoleState.DISCONNECTED,
    },
    RoleState.ACTIVE: {
        RoleEvent.DISCONNECTED: RoleState.DISCONNECTED,
    },
    RoleState.STANDBY_DISCONNECTED: {
        RoleEvent.CONNECTED: RoleState.STANDBY_CANDIDATE,
        RoleEvent.HOLDER_HEARD: RoleState.STANDBY_DISCONNECTED,
        RoleEvent.DISCONNECTED: RoleState.STANDBY_DISCONNECTED,
    },
    RoleState.STANDBY_CANDIDATE: {
        RoleEvent.HOLDER_HEARD: RoleState.STANDBY,
        RoleEvent.ELECTED: RoleState.TAKING_OVER,
        RoleEvent.DISCONNECTED: RoleState.STANDBY_DISCONNECTED,
    },
    RoleState.STANDBY: {
        RoleEvent.HOLDER_HEARD: RoleState.STANDBY,
        RoleEvent.ELECTED: RoleState.TAKING_OVER,
        RoleEvent.DISCONNECTED: RoleState.STANDBY_DISCONNECTED,
    },
    RoleState.TAKING_OVER: {
        RoleEvent.ROUTES_ADOPTED: RoleState.ACTIVE,
        RoleEvent.DISCONNECTED: RoleState.STANDBY_DISCONNECTED,
    },
}
"""A daemon that is elected has no HOLDER_HEARD: on hearing a rival, it disconnects."""

_DISCONNECTED = {RoleState.DISCONNECTED, RoleState.STANDBY_DISCONNECTED}
_ELECTED = {RoleState.STARTING, RoleState.TAKING_OVER, RoleState.ACTIVE}
_STANDING_BY = {RoleState.STANDBY_CANDIDATE, RoleState.STANDBY, RoleState.TAKING_OVER}


class RoleMachine:
    """The event loop changes it, and any thread may read it. Times are by a monotonic clock."""

    def __init__(self) -> None:
        self.state = RoleState.DISCONNECTED
        self._lease_ends_at = -inf

    def handle(self, event: RoleEvent) -> None:
        if event not in TRANSITIONS[self.state]:
            raise RuntimeError(f"{event.name} cannot happen to a daemon that is {self.state.name}")
        self.state = TRANSITIONS[self.state][event]
        if not self.is_elected:
            self.end_lease()

    def renew_lease(self, until: float) -> None:
        self._lease_ends_at = until

    def end_lease(self) -> None:
        self._lease_ends_at = -inf

    def has_lease(self, now: float) -> bool:
        return now < self._lease_ends_at

    def role(self, now: float) -> Role:
        if self.is_publishing and self.has_lease(now):
            return "active"
        return "standby" if self.state in _STANDING_BY else "starting"

    @property
    def is_connected(self) -> bool:
        return self.state not in _DISCONNECTED

    @property
    def is_following(self) -> bool:
        """Whether another daemon's routes are in force, and not this one's."""
        return self.state in _STANDING_BY or self.state is RoleState.STANDBY_DISCONNECTED

    @property
    def hears_holder(self) -> bool:
        return self.state is RoleState.STANDBY

    @property
    def is_elected(self) -> bool:
        return self.state in _ELECTED

    @property
    def is_publishing(self) -> bool:
        """Whether it queues messages. They leave only while it has the lease."""
        return self.state is RoleState.ACTIVE
