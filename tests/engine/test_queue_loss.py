"""Loss from a full queue is forgotten, and no other loss is."""

from dataclasses import replace

import numpy as np
import pytest

from lab.synthetic.loaded import (
    DELAYS_ALONE,
    EVERYTHING,
    buffer,
)
from lab.synthetic.networks import Driven
from tests.engine.test_load import pair


@pytest.mark.parametrize("told", [EVERYTHING, replace(DELAYS_ALONE, loss=True)])
def test_loss_from_a_full_queue_is_not_held_against_the_link(told):
    world = pair(buffer, told)
    world.rounds([0.1], 20)
    world.background_mbps[0] = 130
    world.rounds([0.1], 40)
    world.background_mbps[0] = 0
    world.rounds([0.1], 10)
    [hop] = world.router.explain("f").chosen.hops
    assert (hop.link, hop.loss_estimate < 0.002) == ("x", True)


def test_nor_is_it_if_the_link_was_full_from_the_start():
    driven = Driven()
    for _ in range(60):
        driven.round({"delay_ms": 110, "loss": 0.2, "sent": 40}, 20)
    for _ in range(5):
        driven.round({"delay_ms": 10, "loss": 0.0, "sent": 40}, 20)
    assert (driven.via, driven.link(0).loss_estimate < 0.002) == ("x", True)


def test_steady_loss_is_not_forgotten_for_falling_in_spikes():
    driven, rng = Driven(), np.random.default_rng(0)
    for number in range(3000):
        delay_ms, loss = 10 + 50 * (number % 4 == 3), rng.binomial(4, 0.02) / 4
        driven.round({"delay_ms": delay_ms, "loss": loss, "sent": 4}, 20)
    assert driven.link(0).loss_estimate == pytest.approx(0.02, rel=0.15)


def test_loss_that_load_did_not_cause_still_is():
    driven, rng = Driven(), np.random.default_rng(0)
    for _ in range(200):
        driven.router.observe_traffic("f", 5.0)
        lossy = {"delay_ms": 10, "loss": rng.binomial(40, 0.05) / 40, "sent": 40}
        driven.round(lossy, 20)
    assert (driven.via, driven.route.spread) == ("y", False)
    assert driven.link(0).loss_estimate == pytest.approx(0.05, rel=0.3)
