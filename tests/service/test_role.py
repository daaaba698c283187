import pytest

from router.protocol.control import Heartbeat, Presence
from router.service.standby.election import LEASE_SECONDS, VACANT_AFTER_SECONDS, Election
from router.service.standby.role import TRANSITIONS, RoleEvent, RoleMachine, RoleState

ACTIVE = "connected elected routes_adopted"
STANDBY = "connected holder_heard"


def after(events):
    """An elected daemon gets a lease that ends at 10."""
    machine = RoleMachine()
    for name in events.split():
        machine.handle(RoleEvent[name.upper()])
        if name == "elected":
            machine.renew_lease(until=10)
    return machine


@pytest.mark.parametrize(
    ("events", "role", "facts"),
    [
        ("", "starting", ""),
        ("connected", "starting", "is_connected"),
        ("connected elected", "starting", "is_connected is_elected"),
        (ACTIVE, "active", "is_connected is_elected is_publishing"),
        (f"{ACTIVE} disconnected", "starting", ""),
        (f"{ACTIVE} disconnected holder_heard", "starting", "is_following"),
        (f"{ACTIVE} disconnected {STANDBY}", "standby", "is_connected is_following hears_holder"),
        (f"{STANDBY} disconnected", "starting", "is_following"),
        (f"{STANDBY} disconnected connected", "standby", "is_connected is_following"),
        (f"{STANDBY} elected", "standby", "is_connected is_following is_elected"),
        (f"{STANDBY} elected disconnected", "starting", "is_following"),
        (f"{STANDBY} elected routes_adopted", "active", "is_connected is_elected is_publishing"),
        (f"{STANDBY} disconnected {ACTIVE} disconnected", "starting", ""),
    ],
)
def test_what_a_daemon_is_after_these_events(events, role, facts):
    machine = after(events)
    names = ["is_connected", "is_following", "hears_holder", "is_elected", "is_publishing"]
    assert machine.role(0) == role
    assert [name for name in names if getattr(machine, name)] == facts.split()
    assert machine.has_lease(0) == machine.is_elected


def test_a_daemon_is_active_only_while_its_lease_lasts():
    machine = after(ACTIVE)
    assert [machine.role(now) for now in (9.9, 10)] == ["active", "starting"]
    machine.renew_lease(until=20)
    assert machine.role(10) == "active"
    machine.end_lease()
    assert machine.role(10) == "starting"


@pytest.mark.parametrize("state", RoleState)
def test_a_connection_can_be_lost_in_any_state_and_only_an_elected_daemon_becomes_active(state):
    machine = RoleMachine()
    machine.state = state
    assert machine.is_elected or RoleState.ACTIVE not in TRANSITIONS[state].values()
    assert machine.is_elected != (RoleEvent.HOLDER_HEARD in TRANSITIONS[state])
    was_following = machine.is_following
    machine.handle(RoleEvent.DISCONNECTED)
    assert (machine.is_connected, machine.is_following) == (False, was_following)


def test_an_event_out_of_order_is_an_error():
    with pytest.raises(RuntimeError, match="ROUTES_ADOPTED cannot happen"):
        after(f"{STANDBY} routes_adopted")


def test_the_lease_is_vacant_after_the_holders_own_will_or_a_silence_but_not_during_a_claim():
    def heartbeat(daemon, lease):
        return Heartbeat(daemon, lease, "", 0, 0, "")

    election = Election("me")
    election.receive_heartbeat(heartbeat("a", "holding"), 10)
    assert election.vacant_at() == 10 + VACANT_AFTER_SECONDS > 10 + LEASE_SECONDS
    election.receive_presence(Presence("offline", "main", "0/1", daemon="earlier"), 11)
    election.receive_presence(Presence("a newer word", "main", "0/1", daemon="a"), 11)
    assert election.has_holder(11)
    election.receive_presence(Presence("offline", "main", "0/1", daemon="a"), 11)
    assert election.vacant_at() < 11
    election.receive_heartbeat(heartbeat("b", "claiming"), 12)
    assert (election.vacant_at() > 12, election.standbys(12), election.standbys(20)) == (True, 1, 0)
