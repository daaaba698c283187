"""One odd report has no lasting power, whether it has a wild figure or is a single lost ping."""

import numpy as np
import pytest

from lab.synthetic.loaded import buffer, dropped_share
from lab.synthetic.networks import Driven, network, pings
from router import Router, build_network
from tests.engine.test_load import pair

WILD = {
    "half of a billion": {"loss": 0.5, "sent": 10**9},
    "most of a billion": {"loss": 0.99, "sent": 10**9},
    "a few of a billion": {"loss": 0.03, "sent": 10**9},
    "all of a billion": {"delay_ms": None, "sent": 10**9},
    "jitter": {"jitter_ms": 1e12},
    "rate": {"rate_mbps": 1e9},
    "no delay": {"delay_ms": 0},
    "everything": {"delay_ms": 1e12, "loss": 0.5, "sent": 10**9, "jitter_ms": 1e12},
}


def calls():
    links = [{"src": "a", "dst": "z", "id": name} for name in "xy"]
    flows = [{"name": "f", "src": "a", "dst": "z", "class": "voice"}]
    return build_network({"links": links, "directed": True, "flows": flows})


@pytest.mark.parametrize("wild", WILD.values(), ids=WILD)
@pytest.mark.parametrize(("uptime", "sent"), [(0, 4), (40, 4), (40, 40)])
@pytest.mark.parametrize("is_voice", [False, True])
def test_a_wild_report_shuns_a_link_only_briefly(wild, uptime, sent, is_voice):
    driven = Driven(calls() if is_voice else network("az:x az:y"))
    x, y = pings(10, sent=sent, jitter_ms=0.1), pings(30, sent=sent, jitter_ms=0.1)
    if uptime:
        driven.round(x, y, times=uptime)
    driven.round(x | wild, y)
    driven.round(x, y, times=30 if is_voice else 15)
    assert driven.via == "x"


def test_one_fine_loss_with_no_count_does_not_inflate_later_reports():
    estimates = []
    for first in (0.0, 0.001):
        driven = Driven()
        driven.round({"delay_ms": 10, "loss": first}, 30)
        driven.round(10, 30, times=250)
        driven.round({"delay_ms": 10, "loss": 0.25}, 30)
        estimates.append(driven.link().loss_estimate)
    assert estimates[1] < 2 * estimates[0]


@pytest.mark.parametrize("loss", [0.0005, 0.005, 0.02])
def test_thousands_of_packets_a_report_give_a_precise_estimate(loss):
    driven = Driven()
    for lost in np.random.default_rng(0).binomial(5000, loss, 60).tolist():
        driven.round(pings(10, lost, 5000), 30)
    assert driven.link().loss_estimate == pytest.approx(loss, rel=0.15, abs=0.0004)


@pytest.mark.parametrize("of", ["link", "flow"])
def test_a_wild_rate_does_not_stop_a_capacity_from_being_found(of, monkeypatch):
    world = pair(buffer)
    world.rounds([70], 30)
    with monkeypatch.context() as patch:
        step = Router.step

        def step_after_a_wild_rate(router, now):
            if of == "link":
                router.observe("a", "z", 10, link="x", rate_mbps=1e9)
            else:
                router.observe_traffic("f", 1e9)
            return step(router, now)

        patch.setattr(Router, "step", step_after_a_wild_rate)
        world.round([70])
    world.rounds([70], 30)
    assert world.shares[0, 0] > 0.95
    world.capacities_mbps[0] = 30
    assert dropped_share(world.rounds([70], 30)[2:]) < 0.01


def test_a_link_that_comes_back_losing_most_packets_wins_no_flow_back():
    driven = Driven()
    driven.round(pings(10, sent=40), 30, times=20)
    driven.round(None, 30, times=3)
    for _ in range(5):
        driven.round(pings(10, 24, 40), 30)
        assert driven.via == "y"


def ping(driven, is_lost):
    """Returns the link's state before the round closes, and after."""
    driven.router.observe("a", "z", None if is_lost else 10, link="x")
    driven.router.react()
    state = driven.link().state
    driven.round(..., 200)
    return {state, driven.link().state}


def test_once_an_outage_has_lasted_one_report_lost_pings_are_loss():
    driven = Driven()
    driven.round(10, 200, times=60)
    assert ping(driven, True) == {"down"}
    driven.round(10, 200)
    assert (driven.via, driven.link().loss_estimate) == ("x", 0)
    for number in range(1, 501):
        assert ping(driven, number % 50 == 0) == {"up"}
        assert driven.via == "x"
    driven.round(10, 200, times=10)
    assert driven.link().loss_estimate == pytest.approx(0.02, abs=0.01)

    driven.round(None, 200, times=3)
    assert driven.via == "y"
    driven.round(None, 200, times=3)
    assert driven.link().state == "down"


def test_pings_with_no_count_add_up_within_a_round():
    driven = Driven()
    for _ in range(100):
        for number in range(20):
            driven.router.observe("a", "z", None if number in (3, 9) else 10, link="x")
        driven.round(..., 500)
    assert driven.link().loss_estimate == pytest.approx(0.1, abs=0.01)


def test_a_link_whose_outages_are_longer_is_still_left_at_the_first_lost_ping():
    driven = Driven()
    for _ in range(3):
        driven.round(10, 200, times=50)
        assert ping(driven, True) == {"down"}
        driven.round(None, 200, times=4)


@pytest.mark.slow
def test_a_link_that_has_stopped_losing_pings_is_again_left_at_the_first():
    driven = Driven()
    driven.round(10, 200), driven.round(None, 200)
    driven.round(10, 200, times=2001)
    assert ping(driven, True) == {"down"}


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "most_outages"), [(0.01, 0), (0.1, 1), (0.3, 3)])
def test_random_lost_pings_soon_stop_taking_a_link_down(loss, most_outages):
    driven, rng = Driven(), np.random.default_rng(0)
    ping(driven, False), ping(driven, True)
    states = [ping(driven, is_lost) for is_lost in rng.random(1500) < loss]
    assert sum("down" in each for each in states[150:]) <= most_outages
    assert driven.link().loss_estimate == pytest.approx(loss, rel=0.5)
