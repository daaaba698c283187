from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse

from lab.synthetic.dags import all_paths, conservation, grid, layered, tangled
from router.flow import FlowPolytope, Simplex
from router.flow.dag import build_dag
from router.flow.projection import project

DAGS = [grid(5), layered(3, 4), *(tangled(np.random.default_rng(seed)) for seed in range(6))]
each_dag = pytest.mark.parametrize("dag", DAGS)


def solver_projection(dag, y):
    matrix, supply = conservation(*dag)
    identity = sparse.identity(len(y), format="csc")
    constraints = sparse.vstack([matrix, identity], format="csc")
    bounds = np.r_[supply, 0 * y], np.r_[supply, 0 * y + np.inf]
    solver = pytest.importorskip("osqp", reason="it has no wheel for Python 3.15").OSQP()
    accuracy = {"eps_abs": 1e-10, "eps_rel": 1e-12, "max_iter": 10**6}
    solver.setup(identity, -y, constraints, *bounds, verbose=False, **accuracy)
    return solver.solve(raise_error=True).x


def assert_feasible(dag, x):
    matrix, supply = conservation(*dag)
    assert x.min() >= 0
    np.testing.assert_allclose(matrix @ x, supply, atol=1e-9)


@each_dag
def test_shortest_path_beats_every_path_with_negative_costs(dag):
    rng, polytope, paths = np.random.default_rng(0), FlowPolytope(*dag), all_paths(*dag)
    for _ in range(20):
        costs = rng.integers(-5, 5, polytope.size)
        found = polytope.shortest_path(costs).tolist()
        assert found in paths
        assert costs[found].sum() == min(costs[path].sum() for path in paths)


@each_dag
@pytest.mark.parametrize("scale", [0, 1e-6, 1e-2, 1, 100])
@pytest.mark.parametrize("ties", [False, True])
def test_projection_agrees_with_a_qp_solver(dag, scale, ties):
    rng, polytope, x = np.random.default_rng(1), FlowPolytope(*dag), None
    for _ in range(4):
        y = scale * (rng.integers(-1, 2, polytope.size) if ties else rng.normal(size=polytope.size))
        y = y.astype(float)
        x = polytope.project(y, start=x)
        np.testing.assert_allclose(x, solver_projection(dag, y), atol=1e-6)
        np.testing.assert_allclose(x, polytope.project(y), atol=1e-9)


@each_dag
@pytest.mark.parametrize("scale", [1e3, 1e6, 1e9, 1e30])
def test_huge_near_ties_meet_the_optimality_conditions_in_exact_arithmetic(dag, scale):
    rng, polytope = np.random.default_rng(2), FlowPolytope(*dag)
    y = scale * rng.integers(0, 2, polytope.size) + rng.normal(size=polytope.size)
    x = polytope.project(y)
    assert_feasible(dag, x)

    def slope(path):
        return sum(Fraction(x[edge]) - Fraction(y[edge]) for edge in path)

    least = min(map(slope, all_paths(*dag)))
    assert all(slope(path) - least < 1e-9 for path, _ in polytope.decompose(x))


@pytest.mark.parametrize("dag", [grid(23), layered(11, 10)])
@pytest.mark.parametrize("step", [0.01, 0.3])
def test_a_long_warm_started_run_stays_exact(dag, step):
    rng, polytope = np.random.default_rng(3), FlowPolytope(*dag)
    x = polytope.project(np.zeros(polytope.size))
    for _ in range(100):
        y = x - step * rng.random(polytope.size)
        x = polytope.project(y, start=x)
        assert (x - y) @ (x - polytope.linear_step(x - y)) < 1e-9
    np.testing.assert_allclose(x, solver_projection(dag, y), atol=1e-6)


@each_dag
@pytest.mark.parametrize("exchanges", [0, 1])
def test_the_textbook_method_finishes_what_exchanges_leave(dag, exchanges):
    rng = np.random.default_rng(9)
    for y in [*rng.normal(size=(5, len(dag[0]))), *rng.integers(0, 2, (5, len(dag[0]))) / 1]:
        x = project(build_dag(*dag), len(y), y, rng.random(len(y)), exchanges)
        np.testing.assert_allclose(x, solver_projection(dag, y), atol=1e-6)


@each_dag
def test_any_warm_start_gives_the_same_answer(dag):
    rng, polytope = np.random.default_rng(4), FlowPolytope(*dag)
    y, start = rng.normal(size=(2, polytope.size))
    np.testing.assert_allclose(polytope.project(y, start), polytope.project(y), atol=1e-9)


@each_dag
def test_decomposition_is_short_exact_and_stable(dag):
    rng, polytope, paths = np.random.default_rng(5), FlowPolytope(*dag), all_paths(*dag)
    used = sorted({edge for path in paths for edge in path})
    nodes = {*dag[0][used], *dag[1][used]}
    earlier = []
    for _ in range(10):
        x, _ = polytope.softmin(rng.normal(size=polytope.size))
        parts = polytope.decompose(x, prefer=earlier)
        rebuilt = np.zeros_like(x)
        for path, weight in parts:
            assert path.tolist() in paths
            rebuilt[path] += weight
        np.testing.assert_allclose(rebuilt, x, atol=1e-9)
        assert len(parts) <= len(used) - len(nodes) + 2
        earlier = [path for path, _ in parts]
        again = polytope.decompose(x, prefer=earlier)
        assert [weight for _, weight in again] == pytest.approx([weight for _, weight in parts])


@each_dag
def test_gradient_norm_bounds_every_difference_between_paths(dag):
    polytope = FlowPolytope(*dag)
    costs = 100 + np.random.default_rng(6).normal(size=polytope.size)
    apart = polytope.linear_step(-costs) - polytope.linear_step(costs)
    assert costs @ apart <= polytope.gradient_norm(costs) * np.linalg.norm(apart) + 1e-9
    assert np.linalg.norm(apart) <= polytope.diameter


def test_the_simplex_is_the_polytope_of_parallel_edges():
    simplex, polytope = Simplex(6), FlowPolytope([0] * 6, [1] * 6, 0, 1)
    for y in np.random.default_rng(8).normal(size=(20, 6)):
        np.testing.assert_allclose(simplex.project(y), polytope.project(y), atol=1e-12)
        np.testing.assert_allclose(simplex.softmin(y)[0], polytope.softmin(y)[0])
        np.testing.assert_array_equal(simplex.linear_step(y), polytope.linear_step(y))
        assert simplex.gradient_norm(y) == pytest.approx(polytope.gradient_norm(y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FlowPolytope([0, 1, 1], [1, 0, 2], 0, 2), "cycle"),
        (lambda: FlowPolytope([0, 2], [1, 3], 0, 3), "no path"),
        (lambda: FlowPolytope([0], [1], 0, 0), "no path"),
        (lambda: FlowPolytope([0.5], [1], 0, 1), "integers"),
        (lambda: FlowPolytope([0], [1], 0, 1).project([1, 2]), "one value for each"),
        (lambda: FlowPolytope([0], [1], 0, 1).project([np.nan]), "finite"),
        (lambda: FlowPolytope([0], [1], 0, 1).shortest_path([np.nan]), "finite"),
        (lambda: FlowPolytope([0], [1], 0, 1).decompose([0.5]), "unit flow"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
