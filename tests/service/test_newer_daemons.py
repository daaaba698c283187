"""What a newer daemon adds to its messages is skipped. What an operator types is still strict."""

import json
from time import time

import msgspec
import pytest

from lab.processes import eventually
from router.protocol.control import decode_command
from router.protocol.routes import Reason
from router.runtime.validator import Validator

WAY = {"path": ["a", "z"], "links": ["x"]}
ROUTE = {
    **WAY,
    "flow": "f",
    "state": "ok",
    "delay_ms": 9.0,
    "paths": [{**WAY, "weight": 1.0}],
    "backup": {"path": ["a", "z"], "links": ["y"]},
    "revision": 7,
    "as_of": 1.0,
    "reason": "first",
}
DRAIN = {"action": "drain", "node": "b"}
ORDER = {"command": DRAIN, "issued": 1.0, "until": None}
PRESENCE = {"state": "online", "instance": "main", "shard": "0/1", "daemon": "0" * 16}
HEARTBEAT = {
    "daemon": "0" * 16,
    "stance": "holding",
    "seat": "1" * 16,
    "time": 1.0,
    "revision": 1000,
    "network": "",
}


def with_new_fields(value):
    """In every object, however deep."""
    if isinstance(value, list):
        return [with_new_fields(each) for each in value]
    if isinstance(value, dict):
        known = {key: with_new_fields(each) for key, each in value.items()}
        return {"added_later": {"any": ["shape", 1, None]}, **known}
    return value


def encoded(message):
    return json.dumps(message).encode()


@pytest.mark.parametrize(
    ("read", "name", "message"),
    [
        (Validator.route, "f", ROUTE),
        (Validator.orders, "main", [ORDER]),
        (Validator.presence, "main", PRESENCE),
        (Validator.heartbeat, "main", HEARTBEAT),
    ],
)
def test_unknown_fields_are_skipped(read, name, message):
    validator = Validator()
    plain = read(validator, name, encoded(message))
    assert plain
    assert read(validator, name, encoded(with_new_fields(message))) == plain
    assert not any(validator.refused.values())


def test_an_unknown_reason_does_not_cost_the_route():
    route = Validator().route("f", encoded({**ROUTE, "reason": "added_later"}))
    assert (route.links, route.reason) == (["x"], Reason.FOLLOWED)


def test_an_order_with_an_unknown_action_is_refused_alone():
    validator = Validator()
    unknown = {**ORDER, "command": {**DRAIN, "action": "added_later"}}
    orders = validator.orders("main", encoded([unknown, ORDER]))
    assert [str(order.command) for order in orders] == ["drain b"]
    assert validator.refused["order"] == 1


def test_a_heartbeat_is_written_with_the_keys_that_older_daemons_read():
    heartbeat = Validator().heartbeat("main", encoded(HEARTBEAT))
    assert msgspec.to_builtins(heartbeat) == HEARTBEAT


@pytest.mark.parametrize("typed", [with_new_fields(DRAIN), {**DRAIN, "action": "added_later"}])
def test_an_operators_command_is_strict(typed):
    with pytest.raises(ValueError, match="added_later"):
        decode_command(encoded(typed))


@pytest.mark.slow
def test_a_daemon_takes_up_a_newer_ones_drain(daemon, client, measure):
    measure(5, 5, 20, 40, until=[None, None])
    client.send(with_new_fields([{**ORDER, "issued": time()}]), "router/orders/shard-1")
    eventually(lambda: client.route()["links"] == ["x"])
    assert daemon.metric("router_messages_refused_total") == 0
