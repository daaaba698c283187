"""Silence is not death."""

from itertools import combinations

import pytest

from lab.synthetic.networks import Driven, keys_of
from router import Router, build_network
from router.network.model import LEARNER_NAMES
from router.protocol.measurements import RejectedError

SITES = "abcdef"


class Sites:
    """Every site pings its neighbours."""

    def __init__(self, pairs, directed=False):
        pairs = [*pairs, *(pair[::-1] for pair in pairs if directed)]
        links = [{"src": a, "dst": b} for a, b in pairs]
        self.router = Router(build_network({"links": links, "directed": directed, "flows": "all"}))
        self.now = 0

    def rounds(self, count, reporting=SITES):
        changes = []
        for _ in range(count):
            for src, dst, _ in keys_of(self.router.network):
                if src in reporting:
                    self.router.observe(src, dst, 10)
            self.now += 1
            changes += self.router.step(self.now)
        return changes


RING = ["ab", "bc", "cd", "de", "ef", "fa", "ad"]


def test_a_site_whose_probe_stops_follows_its_neighbours_pings():
    sites = Sites(RING)
    sites.rounds(20)
    assert sites.rounds(100, reporting="bcdef") == []
    sites.router.observe("b", "a", None)
    assert "a-b" in [route.flow for route in sites.router.react()]


@pytest.mark.parametrize("pairs", [RING, list(combinations(SITES, 2))], ids=["ring", "mesh"])
@pytest.mark.parametrize("directed", [False, True])
def test_routes_hold_while_most_sites_cannot_reach_the_broker(pairs, directed):
    sites = Sites(pairs, directed)
    sites.rounds(20)
    assert sites.rounds(60, reporting="a") == []
    assert sites.router.snapshot().is_blind
    assert sites.rounds(1, "abc") + sites.rounds(1, "abcde") + sites.rounds(5) == []
    assert not sites.router.snapshot().is_blind


def test_a_direction_that_goes_quiet_follows_its_opposite_whatever_it_said_before():
    driven = Driven("za:x za:y", directed=False)
    for _ in range(10):
        driven.router.observe("a", "z", None, link="x")
        driven.round(10, 30)
    assert driven.via == "y"
    driven.round(10, 30, times=6)
    assert driven.via == "x"


@pytest.mark.parametrize("learner", LEARNER_NAMES)
def test_a_silent_link_is_kept_as_unconfirmed_until_there_is_evidence_or_another_way(learner):
    driven = Driven("ab bz az", learner)
    driven.round(5, 5, None, times=10)
    driven.round(5, ..., None, times=10)
    [route] = driven.published[1:]
    assert (route.state, route.path, route.unconfirmed, route.reason) == (
        "ok",
        list("abz"),
        True,
        "link_silent",
    )
    assert "unconfirmed" in driven.router.explain("f").staying[0]
    [route] = driven.round(5, 5, None)
    assert (route.unconfirmed, route.reason) == (False, "restored")
    driven.round(5, ..., None, times=10)
    [route] = driven.round(5, ..., 900)
    assert (route.path, route.unconfirmed, route.reason) == (["a", "z"], False, "link_silent")
    assert driven.round(5, ..., None)[0].unconfirmed
    assert driven.round(5, None, None)[0].state == "no_route"


def test_a_pin_on_a_silent_link_is_set_aside_only_for_a_confirmed_way():
    driven = Driven("az:x az:y ab")
    driven.round(10, 30, 1, times=10)
    driven.router.pin("f", ["a", "z"], ["y"])
    driven.round(..., ..., 1, times=10)
    assert (driven.via, driven.route.unconfirmed) == ("y", True)
    driven.round(10, ..., 1)
    assert (driven.via, driven.last_move.reason) == ("x", "link_silent")


@pytest.mark.parametrize("jump", [3600, -3600])
@pytest.mark.parametrize("phase", [0, 1, 30])
def test_a_jump_of_the_routers_clock_changes_nothing_though_probes_stamp_their_reports(jump, phase):
    router, changes, refused = Driven("ab bz").router, [], 0
    for t in range(900):
        now = t + jump * (t >= 300 + phase)
        for src, dst in ["ab", "bz"][: 1 + (t % 60 == 0)]:
            try:
                router.observe(src, dst, 10, time=t, received=now)
            except RejectedError:
                refused += 1
        changes += router.step(now)
    assert ([route.reason for route in changes], refused <= 3) == (["first"], True)
