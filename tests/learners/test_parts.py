"""`forecast`, `calm` and `guard`, each on its own."""

import numpy as np
import pytest

from router.learners.auto import forecast, guard
from router.learners.auto.calm import Evidence, Hysteresis, worth_moving
from router.learners.auto.forecast import Forecaster


def forecasts(samples):
    """For samples as [round, link], the forecast after each round."""
    samples = np.array(samples, float).reshape(len(samples), -1)
    links = samples.shape[1]
    forecaster, made = Forecaster(np.arange(links), links), []
    for row in samples:
        forecaster.learn(np.ones(links, bool), row)
        made.append(forecaster.predict().delays)
    return np.array(made)


def error(predicted, samples):
    return np.sqrt(np.mean((predicted[200:-1] - samples[201:]) ** 2))


@pytest.mark.parametrize("memory", [0.0, 0.6, 0.95])
def test_the_forecast_is_near_the_best_possible_for_autoregressive_delays(memory):
    rng, samples = np.random.default_rng(0), np.zeros((2000, 8))
    for t in range(1, len(samples)):
        samples[t] = memory * samples[t - 1] + rng.normal(0, 2, 8)
    assert error(forecasts(100 + samples), 100 + samples) < 1.05 * error(memory * samples, samples)


@pytest.mark.parametrize(("length", "is_followed"), [(1, False), (8, True)])
def test_the_forecast_learns_whether_spikes_last(length, is_followed):
    rng = np.random.default_rng(0)
    made = forecasts(
        rng.normal(20, 0.2, 2001)
        + 80 * (np.arange(1, 2002) % 50 - 1 < length) * (np.arange(1, 2002) % 50 > 0)
    )
    assert (made[2000, 0] > 60) == is_followed


def test_a_probe_that_repeats_itself_is_believed_until_its_next_measurement_is_due():
    samples = np.repeat(np.random.default_rng(0).uniform(20, 80, 200), 6)
    distance = np.abs(forecasts(samples)[600:, 0] - samples[600:]).reshape(-1, 6).mean(axis=0)
    assert distance[:5].max() < 1 < 5 < distance[5]


def test_the_regression_is_solved_as_lapack_solves_it():
    rng, regressions = np.random.default_rng(0), forecast.Regression.rows(forecast.SITUATIONS)
    examples = rng.normal(size=(forecast.SITUATIONS, 30, forecast.FEATURES + 1))
    regressions["moments"] = moments = examples[:, :, :-1].transpose(0, 2, 1) @ examples
    ridge, pull = moments[:, :, :-1] + 0.5 * np.eye(7), moments[:, :, -1] + 0.5 * forecast.PRIOR
    expected = np.linalg.solve(ridge, pull[:, :, None])[:, :, 0]
    np.testing.assert_allclose(forecast.fit_weights(regressions, forecast.PRIOR, 0.5), expected)


def rounds_to_move(gain, price=0.1, noise=0.0, charge=0.0, doubt=0.0, fresh=True, level_gain=None):
    """A flow holds link 0, which costs `gain` more than link 1's 100. None if it never moves."""
    patience, held = Hysteresis.rows(1), (np.array([100.0 + gain]), np.array([[0]]))
    levels = np.array([[100.0 + (gain if level_gain is None else level_gain), 100]])
    figures = np.array([[charge, 0.0]]), np.array([[doubt, 0.0]]), np.array([noise, 0.0])
    evidence, cheapest = (
        Evidence(levels, *figures, np.full(2, fresh), np.zeros(2, bool)),
        (np.array([100.0]), np.array([[1]])),
    )
    kinds, prices = np.zeros(1, int), np.array([price])
    moves = (
        worth_moving(patience, kinds, prices, held, cheapest, evidence)[0] for _ in range(5000)
    )
    return next((t for t, moved in enumerate(moves, 1) if moved), None)


def test_calm_moves_once_the_gain_so_far_and_to_come_pays_the_price():
    assert [rounds_to_move(gain) for gain in (np.inf, 5, 1, 0.1, 0)] == [1, 1, 7, 97, None]
    assert rounds_to_move(1, price=1) == 97
    assert rounds_to_move(3, level_gain=0) > rounds_to_move(3)


def test_calm_earns_nothing_from_old_news_and_less_from_noise():
    assert rounds_to_move(1, fresh=False) is None
    assert 1000 < rounds_to_move(1, noise=5) < 5000


def test_calm_takes_doubt_off_a_gain_in_charges_and_not_off_one_in_delay():
    assert rounds_to_move(10, charge=10, doubt=10) is None
    assert rounds_to_move(10, charge=10, doubt=1) == rounds_to_move(10, charge=0, doubt=10) == 1


def watched(gaps):
    """Whether the guard wants the flow after each round, in which it paid this gap over 100."""
    guards, regret, wanted = guard.Guard.rows(1), np.zeros(1), []
    for gap in gaps:
        regret += gap if np.isfinite(gap) else 0
        guard.watch(guards, regret, np.array([100.0 + gap]), np.array([100.0]))
        wanted.append(bool(guards["wanted"][0]))
        assert wanted[-1] or regret[0] <= guards["allowance"][0]
    return wanted, guards[0]


def test_the_guard_steps_in_when_regret_passes_its_allowance():
    wanted, _ = watched([50.0] * 40)
    assert wanted.index(True) + 1 == next(t for t in range(1, 99) if t > 2.5 * np.sqrt(t + 100))


def test_the_guard_lets_go_only_when_regret_is_covered_and_the_gap_has_gone():
    wanted, _ = watched([50.0] * 40 + [0.0] * 200)
    assert wanted[39:45] == [True] * 6
    assert not wanted[-1]


def test_the_guard_ignores_small_gaps_and_unscored_rounds():
    wanted, state = watched([0.5] * 1000 + [np.inf] * 50)
    assert (any(wanted), state["rounds"]) == (False, 1000)
