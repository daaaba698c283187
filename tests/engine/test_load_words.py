"""What a person is told under load: a figure that reads as a delay is one."""

import re

import pytest
from msgspec import json, to_builtins

from lab.synthetic.loaded import LoadedNetwork, buffer, mm1
from lab.synthetic.networks import Driven, network
from router.cli.history import _move_text
from router.cli.whatif import _print_outlook, _print_ranking
from router.engine.whatif import if_failed, weak_points
from router.network import Flow
from router.protocol.routes import RouteChange
from router.protocol.whatif import Target
from router.service.history.incidents import Grouper

SLOWEST_MS = 130
"""The longer link with a full queue."""


def pair(shape=buffer, **options):
    world = LoadedNetwork(network("az:x az:y", **options), (10, 30), [100, 100], shape)
    world.rounds([1] * len(world.network.flows), 10)
    return world


def moves(world):
    return world.router.snapshot().moves.recent()


def line(move):
    return _move_text(to_builtins(move))


@pytest.mark.parametrize("shape", [buffer, mm1(1.0)])
@pytest.mark.parametrize("mode", ["auto", "single"])
def test_no_charge_for_load_is_given_as_a_delay(shape, mode):
    flows = [Flow("f", "a", "z", mode=mode), Flow("call", "a", "z")]
    world, said, dearest_ms = pair(shape, flows=flows), [], 0
    for rate in [90] * 10 + [150] * 20 + [250] * 20 + [1] * 20:
        world.round([rate, 0.1])
        for story in map(world.router.explain, ("f", "call")):
            dearest_ms = max(dearest_ms, story.chosen.forecast_ms, story.runner_up.forecast_ms)
            said += [*story.staying, line(story.last_change)]
            [hop] = story.chosen.hops
            assert story.chosen.expected_ms == hop.expected_ms <= SLOWEST_MS + 5
    text = "\n".join(said)
    delays = [float(each.replace(",", "")) for each in re.findall(r"([\d,.e+]+) ms", text)]
    assert max(delays) <= SLOWEST_MS + 5 < dearest_ms
    assert "has more room for load" in text


def test_a_path_that_is_best_for_its_low_loss_is_not_called_the_fastest():
    driven = Driven()
    driven.round({"delay_ms": 10, "loss": 0.2, "sent": 100}, 25, times=20)
    [note] = driven.router.explain("f").staying
    assert note.endswith("beside the runner-up it is 15.0 ms slower yet has less loss")


def test_spreading_and_gathering_do_not_read_as_moves():
    world = pair()
    world.rounds([150], 10), world.rounds([1], 15)
    spread, *_, gathered = moves(world)
    assert re.fullmatch(
        r"f: spread with \d+% on a -\[x\]→ z, \d+% on a -\[y\]→ z; was all on a -\[x\]→ z",
        line(spread),
    )
    assert line(gathered) == "f: gathered onto a -[x]→ z"
    outcomes = [Grouper(1).place(each).summary().outcome for each in (spread, gathered)]
    assert outcomes == ["1 flow spread out", "1 flow went back to one path"]


def test_the_weights_of_a_spread_are_in_what_is_journalled():
    world = pair()
    while not world.routes["f"].spread:
        assert world.now < 50
        world.round([150])
    [route], [move] = world.router.latest(["f"])
    assert list(move.paths) == route.paths
    assert json.decode(json.encode(move), type=RouteChange) == move


def test_a_spread_that_was_stored_without_weights_still_reads():
    way = '{"path": ["a", "z"], "links": ["x"]}'
    old = '{"time": 1, "flow": "f", "revision": 1, "reason": "spread", "before": W, "after": W}'
    move = json.decode(old.replace("W", way), type=RouteChange)
    assert line(move) == "f: spread, with a -[x]→ z as its main path"


def test_a_flow_that_could_not_be_divided_is_not_said_to_have_lost_its_load():
    world = pair()
    world.can_divide = False
    world.rounds([120], 30)
    move = next(each for each in moves(world) if each.reason == "gathered")
    for text in (move.cause, Grouper(1).place(move).summary().text):
        assert "did not follow the weights" in text
        assert "load no longer" not in text


@pytest.mark.parametrize(
    ("rates", "failing", "headline"),
    [
        ([150], "y", "a → z [x] would be overloaded"),
        ([150], "x", "1 link of unknown capacity would carry more than ever before"),
    ],
)
def test_whatif_leads_with_the_load(capsys, rates, failing, headline):
    world = pair()
    world.rounds(rates, 10)
    _print_outlook("If", if_failed(world.router.snapshot(), [Target(link=failing)], 10))
    said = capsys.readouterr().out
    assert said.splitlines()[1].strip().startswith(headline)
    assert "no slower" not in said
    assert "then ms, at least" in said


@pytest.mark.parametrize(("rate", "is_reassuring"), [(94, False), (0.1, True)])
def test_whatif_promises_no_delay_for_heavy_traffic_that_only_just_fits(
    capsys, rate, is_reassuring
):
    world = pair(mm1(1.0))
    world.rounds([150], 20)
    world.router.pin("f", ["a", "z"], ["y"], now=world.now)
    world.shares[:] = 0, 1
    world.rounds([rate], 20)
    outlook = if_failed(world.router.snapshot(), [Target(link="y")], 10)
    assert (outlook.overloads, outlook.untried_links, outlook.moved_mbps) == ([], 0, rate)
    _print_outlook("If", outlook)
    assert ("no slower" in capsys.readouterr().out) == is_reassuring


def test_the_ranking_warns_of_overloaded_and_untried_links(capsys):
    world = pair()
    world.rounds([150], 10)
    _print_ranking(weak_points(world.router.snapshot(), 10))
    assert capsys.readouterr().out.splitlines()[1:3] == [
        "Some would overload other links.",
        "Some would give links of unknown capacity more than they have ever carried.",
    ]
