"""Flows that learn with no DAG of their own, against learners that have one; and their draws."""

import numpy as np
import pytest
from scipy import stats

from lab.synthetic.networks import Driven, network
from router.flow import FlowPolytope, layers
from router.flow.mixtures import DRAWN, SHARE, WEIGHT, Mixtures
from router.flow.sampling import redraw
from router.learners import LEARNERS, Memory
from router.learners.costs import Delay
from router.network import Flow
from router.network.arcs import Arcs
from router.network.unroll import unroll

LINKS = "ab ac ad bc bd cd be ce de bz cz dz ez az:x az:y"


def edge_flows(driven, dag):
    _, walks, parts = driven.router.snapshot().played.weights.mixtures
    point = np.zeros(len(dag.arcs))
    for walk, weight in zip(walks, parts[:, WEIGHT], strict=True):
        point[dag.edges_of(tuple(walk[walk >= 0]))] += weight
    return point


@pytest.mark.parametrize("name", ["ofw", "ogd"])
@pytest.mark.parametrize("step", [None, 0.01])
@pytest.mark.parametrize("seed", range(3))
def test_the_point_and_the_bound_are_those_of_the_learner_on_the_unrolled_dag(name, step, seed):
    driven = Driven(network(LINKS, directed=False, max_hops=4, step=step), name)
    arcs, rng = Arcs(driven.network), np.random.default_rng(seed)
    node, usable = arcs.node_index, np.ones(len(arcs), bool)
    dag = unroll(arcs, usable, node["a"], [node["z"]], 4, 4)
    polytope, learner = FlowPolytope(*dag[:4]), None
    # The best path has three hops, so the DAG has four. No sample is wild enough to be capped.
    usual = np.array([10, 20, 20, 10, 10, 1, 10, 1, 1, 20, 10, 10, 9.5, 30, 30])
    for t in range(60):
        delays = usual * rng.uniform(1 - 0.1 * bool(t), 1 + 0.1 * bool(t), 15)
        delays += rng.uniform(0, 1e-3, 15)
        driven.round(*delays)
        costs = np.repeat(delays, 2)[dag.arcs]
        if not learner:
            learner = LEARNERS[name](
                polytope, Memory.starting_at(polytope.linear_step(costs)), step
            )
        learner.learn(Delay(costs))
        np.testing.assert_allclose(edge_flows(driven, dag), learner.point, atol=1e-5)
    assert max(len(route.paths) for route in driven.published) > 1
    assert driven.bound == pytest.approx(learner.regret_bound() or np.nan, rel=1e-3, nan_ok=True)


def test_a_norm_that_flows_share_is_a_little_above_each_one_s_own(monkeypatch):
    def bound():
        names = [chr(ord("a") + k) for k in range(26)]
        links = " ".join(a + b for a in names for b in names if a != b)
        driven = Driven(network(links, [Flow("f", "a", "z", max_hops=3)]), "ofw")
        driven.round(*np.random.default_rng(0).uniform(10, 90, 650), times=2)
        return driven.bound

    own = bound()
    monkeypatch.setattr(layers, "FEW_ARCS", 0)
    assert own < bound() < 1.05 * own


def test_draws_have_the_weights_as_marginals_and_move_as_little_as_those_do():
    flows, tails = np.arange(4000), np.zeros(4, np.uint32)
    mixes = np.linspace([0.7, 0.3, 0, 0], [0.1, 0, 0.6, 0.3], 12)
    points, moves, drawn = Mixtures.listing({}, [WEIGHT]), 0, None
    for t, mix in enumerate(mixes):
        weighted = [((arc,), weight) for arc, weight in enumerate(mix)]
        new = Mixtures.listing(dict.fromkeys(flows.tolist(), weighted), [WEIGHT])
        points = Mixtures.joined([points.cleared([WEIGHT]), new])
        points, _ = redraw(points, flows, tails, flows * 100 + t, np.ones(len(flows)), flows < 0)
        previous, drawn = drawn, points.drawn(flows)[:, 0]
        moves += 0 if previous is None else np.mean(previous != drawn)
    for count, share in zip(np.bincount(drawn), mixes[-1], strict=True):
        assert stats.binomtest(count, len(flows), share).pvalue > 1e-3
    assert moves == pytest.approx(np.abs(mixes[-1] - mixes[0]).sum() / 2, abs=0.03)


def test_a_walk_is_played_without_its_loop_and_a_sliver_not_at_all():
    tails = np.array([0, 1, 2, 1, 0], np.uint32)  # a→b, b→c, c→b, b→z and a→z.
    weighted = [((0, 1, 2, 3), 0.25), ((0, 3), 0.75 - 1e-7), ((4,), 1e-7)]
    flows, points = np.array([0]), Mixtures.listing({0: weighted}, [WEIGHT])
    played, _ = redraw(points, flows, tails, flows, np.ones(1), flows < 0)
    assert played.weights(flows, SHARE) == played.weights(flows, DRAWN) == [{(0, 3): 1.0}]
    assert played.weights(flows, WEIGHT) == [pytest.approx(dict(weighted))]
