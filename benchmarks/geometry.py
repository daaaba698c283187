"""The shortest path and the projection, each beside the fastest of its peers."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean, median

import clarabel
import numpy as np
import osqp
import piqp
import rustworkx
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from benchmarks.timing import duration, header, median_seconds, row, timed
from lab.synthetic.dags import conservation, grid, layered, thinly_layered
from router.arrays import Floats, Ints
from router.flow import FlowPolytope

Dag = tuple[Ints, Ints, int, int]
KINDS = "full layers", "thin layers", "grid"
SMALL = list(zip(KINDS, (layered(11, 10), thinly_layered(20, 13, 4), grid(23)), strict=True))
MEDIUM = list(zip(KINDS, (layered(26, 20), thinly_layered(60, 42, 4), grid(71)), strict=True))
LARGE = list(zip(KINDS, (layered(41, 50), thinly_layered(200, 125, 4), grid(224)), strict=True))
ROUNDS = 30
TOLERANCE = 1e-7  # What the peers need in order to agree with each other to about 1e-6.


def time_shortest_path(name: str, dag: Dag) -> None:
    """The peers get their graph built, with its costs, outside the timing."""
    tails, heads, source, sink = dag
    costs = np.random.default_rng(0).uniform(1, 2, len(tails))
    polytope = FlowPolytope(*dag)
    matrix = sparse.csr_array((costs, (tails, heads)), shape=(sink + 1, sink + 1))
    graph = rustworkx.PyDiGraph()
    graph.extend_from_weighted_edge_list(
        list(zip(tails.tolist(), heads.tolist(), costs.tolist(), strict=True))
    )
    peers = {
        "SciPy": lambda _: dijkstra(matrix, indices=source, return_predecessors=True),
        "rustworkx": lambda _: rustworkx.dijkstra_shortest_paths(graph, source, sink, float),
    }
    assert np.isclose(costs[polytope.shortest_path(costs)].sum(), peers["SciPy"](0)[0][sink])
    ours = median_seconds(polytope.shortest_path, [costs] * 101)
    seconds, peer = min((median_seconds(call, range(21)), peer) for peer, call in peers.items())
    work = f"{name}, {len(tails):,} edges"
    row(work, duration(ours), f"{duration(seconds)} ({peer})", f"{seconds / ours:.0f}×")


def qp_solvers(dag: Dag) -> Iterator[tuple[str, Callable[[Floats], Floats]]]:
    """Each solver is set up once. OSQP starts from its last answer; the others cannot."""
    matrix, supply = conservation(*dag)
    zeros = np.zeros(matrix.shape[1])
    identity = sparse.identity(len(zeros), format="csc")
    stacked = sparse.vstack([matrix, -identity], format="csc")
    upper = np.r_[supply, zeros]

    first_order = osqp.OSQP()
    lower = np.r_[supply, zeros - np.inf]
    accuracy = {"eps_abs": TOLERANCE, "eps_rel": TOLERANCE, "max_iter": 20_000}
    first_order.setup(identity, zeros, stacked, lower, upper, verbose=False, **accuracy)

    def with_osqp(y: Floats) -> Floats:
        first_order.update(q=-y)
        return first_order.solve(raise_error=False).x

    settings = clarabel.DefaultSettings()
    settings.verbose = settings.presolve_enable = False
    cones = [clarabel.ZeroConeT(len(supply)), clarabel.NonnegativeConeT(len(zeros))]
    conic = clarabel.DefaultSolver(identity, zeros, stacked, upper, cones, settings)

    def with_clarabel(y: Floats) -> Floats:
        conic.update(q=-y)
        return np.array(conic.solve().x)

    proximal = piqp.SparseSolver()
    proximal.setup(identity, zeros, matrix, supply, x_l=zeros)

    def with_piqp(y: Floats) -> Floats:
        proximal.update(c=-y)
        proximal.solve()
        return proximal.result.x

    yield from {"OSQP": with_osqp, "Clarabel": with_clarabel, "PIQP": with_piqp}.items()


def time_projection(dag: Dag, from_the_middle: bool) -> tuple[str, float]:
    """The projections of the daemon's OGD on noisy delays.

    The daemon starts at the fastest path. From the middle, far more edges carry flow.
    """
    rng, polytope = np.random.default_rng(0), FlowPolytope(*dag)
    means = rng.uniform(10, 50, polytope.size)
    x = polytope.project(0 * means) if from_the_middle else polytope.linear_step(means)
    targets, times, squared_norms = [], [], 0.0
    for _ in range(ROUNDS):
        delays = means * rng.lognormal(0, 0.3, polytope.size)
        squared_norms += polytope.gradient_norm(delays) ** 2
        targets.append(x - polytope.diameter / (2 * squared_norms) ** 0.5 * delays)
        seconds, x = timed(polytope.project, targets[-1], x)
        times.append(seconds)
        gradient = x - targets[-1]
        assert gradient @ (x - polytope.linear_step(gradient)) < 1e-8
    ours = median(times[1:])
    seconds, peer = min((median_seconds(solve, targets), peer) for peer, solve in qp_solvers(dag))
    return f"{duration(ours)} against {duration(seconds)} ({peer})", seconds / ours


def main() -> None:
    header("Shortest path", "Ours", "Fastest peer", "Speed-up")
    for name, dag in SMALL + MEDIUM + LARGE:
        time_shortest_path(name, dag)
    header("Projection", "From the fastest path", "Speed-up", "From the middle", "Speed-up")
    ratios = []
    for name, dag in SMALL + MEDIUM:
        (usual, first), (dense, second) = (time_projection(dag, each) for each in (False, True))
        row(f"{name}, {len(dag[0]):,} edges", usual, f"{first:.0f}×", dense, f"{second:.0f}×")
        ratios.append((first, second))
    first, second = map(geometric_mean, zip(*ratios, strict=True))
    row("geometric mean", "", f"{first:.0f}×", "", f"{second:.0f}×")


if __name__ == "__main__":
    main()
