"""The guarantee for every flow, and what guarded flows must still obey."""

import numpy as np
import pytest

from lab.synthetic.networks import Driven, assert_valid, hops_of, keys_of, network
from lab.synthetic.relays import Relays
from router.network import Node


def test_every_flow_of_a_mesh_keeps_within_its_bound():
    relays, rounds = Relays(30), 250
    relays.round()
    watched = dict.fromkeys(("n2-n3", "n29-n28", "n15-n7"), 0.0)
    slowed, guarded = np.zeros(2), set()
    for _ in range(rounds):
        attack = relays.attack()
        delay = {(each.src, each.dst): each.delay_ms for each in attack}
        slowed += [delay["n0", "n2"], delay["n1", "n2"]]
        for name in watched:
            for part in relays.router.routes[name].paths:
                hops = zip(part.path, part.path[1:], strict=False)
                watched[name] += part.weight * sum(delay[hop] for hop in hops)
        relays.round(attack)
        snapshot = relays.router.snapshot()
        guarded |= snapshot.guarded
        assert not snapshot.flows_over_bound
    regrets = snapshot.accounts["regret_ms"]
    assert len(guarded) > 28 * 27 / 2
    assert regrets.max() < 0.4 * (rounds * 50)  # A blind follower loses 50 ms a round.
    for name, paid in watched.items():
        regret = regrets[snapshot.arcs.flow_index[name]]
        assert regret == pytest.approx(paid - slowed.min() - 5 * rounds, abs=101)


def attack(driven, rounds, down=()):
    """Slows the links that leave the source, each by its weight. Links `down` give no reply."""
    for _ in range(rounds):
        loads = {}
        for part in driven.route.paths:
            first = part.path[1], part.links[0]
            loads[first] = loads.get(first, 0) + part.weight
        heaviest = max(loads, key=loads.get, default=())
        delays = [
            None if link.src + link.dst in down else 10 + 100 * (link.key == ("a", *heaviest))
            for link in driven.network.links
        ]
        yield from [*driven.round(*delays), driven.route]


def guarded(links="ab bz ac cz ad dz", **options):
    driven = Driven(links, **options)
    assert any(driven.router.snapshot().guarded for _ in attack(driven, 600))
    list(attack(driven, 20))
    return driven


def relays_of(routes):
    return {hop.dst for route in routes for hop in hops_of(route)} - {"z"}


@pytest.mark.parametrize(
    ("links", "options", "barred"),
    [
        ("ab bz ac cz ad dz", {"avoid": frozenset("d")}, "d"),
        ("ab bz ac cz ad dz:lte", {"avoid_links": frozenset(["lte"])}, "d"),
        ("ab bz ac cz ad de ez", {"max_hops": 2}, "de"),
        ("ab bz ac cz ad dy yz", {"dst": ("z", "d")}, "y"),
    ],
)
def test_a_guarded_flow_keeps_to_its_settings(links, options, barred):
    driven = guarded(links, **options)
    for route in attack(driven, 50):
        assert_valid(route, driven.network.flows[0], keys_of(driven.network))
        assert relays_of([route]).isdisjoint(barred)
    assert driven.regret <= driven.bound


def test_a_guarded_flow_passes_no_node_without_transit():
    plain = network("ab bz ac cz ad dz")
    plain.nodes["d"] = Node("d", transit=False)
    assert relays_of(attack(guarded(plain), 50)) == set("bc")


def test_a_guarded_flow_leaves_what_is_down_or_drained_at_once_and_comes_back():
    driven = guarded()
    driven.router.drain("b")
    assert relays_of([driven.route]) == relays_of(attack(driven, 20)) == set("cd")
    driven.router.undrain("b")
    driven.router.observe("c", "z", None)
    assert "c" not in relays_of(driven.router.react())
    assert relays_of(attack(driven, 20, down=["cz"])) == set("bd")
    list(attack(driven, 200))
    assert {part.path[1] for part in driven.route.paths} == set("bcd")
    assert driven.regret <= driven.bound


def test_a_guarded_flow_uses_last_resorts_only_if_it_must_and_is_guarded_there_too():
    driven = guarded("ab bz ac cz ad:1! dz ae:2! ez")
    assert {part.path[1] for route in attack(driven, 30) for part in route.paths} == set("bc")
    *_, route = attack(driven, 200, down=["bz", "cz"])
    assert ({part.path[1] for part in route.paths}, route.last_resort) == (set("de"), True)
    assert driven.regret <= driven.bound


def test_a_guarded_flow_finds_a_path_longer_than_any_it_has_known():
    driven = guarded("az:x az:y ab bc cd de ez", directed=False)
    for _ in range(300):
        x_is_heavier = driven.weight("x") > driven.weight("y")
        driven.round(200 + 100 * x_is_heavier, 300 - 100 * x_is_heavier, *[1] * 5)
    assert driven.via == "abcdez"


@pytest.mark.parametrize("mode", ["single", "split"])
def test_a_guarded_flow_carries_on_exactly_after_a_restart(mode):
    first, rng = guarded("az:x az:y", mode=mode, step=1.0), np.random.default_rng(0)
    second = first.successor()
    assert (second.published, second.bound) == ([], first.bound)
    for delays in rng.uniform(10, 110, (50, 2)):
        assert first.round(*delays) == second.round(*delays)
    assert second.bound == first.bound


def test_a_wild_report_of_an_unused_link_does_not_slow_the_guard():
    wild, plain = guarded("az:x az:y ab bz"), guarded("az:x az:y ab bz")
    for driven, report in ((wild, 4294967295), (plain, 500)):
        driven.round(60, 60, 500, 500, times=5)
        driven.round(60, 60, report, 500)
        driven.round(110, 10, 500, 500, times=30)
    assert wild.weight("y") == plain.weight("y") == 1


def test_any_number_of_flows_may_be_split():
    relays = Relays(99, mode="split")
    assert len(relays.round()) == 9702
