"""What-if questions on a 99-node mesh, beside a search of all pairs for each failure."""

from collections.abc import Callable
from itertools import islice
from time import process_time

import numpy as np
from scipy.sparse.csgraph import dijkstra

from benchmarks.mesh import mesh, wandering_delays
from benchmarks.timing import duration, header, row
from router import Router
from router.engine.whatif import if_failed, weak_points
from router.protocol.whatif import Target

NODES, ROWS = 99, 20


def cpu_seconds(call: Callable[[], object]) -> float:
    """The least of three."""
    seconds = []
    for _ in range(3):
        started = process_time()
        call()
        seconds.append(process_time() - started)
    return min(seconds)


def main() -> None:
    router, matrix = Router(mesh(NODES)), np.zeros((NODES, NODES))
    for now, delays in enumerate(islice(wandering_delays(NODES), 20)):
        for link, delay in zip(router.network.links, delays.tolist(), strict=True):
            router.observe(link.src, link.dst, delay)
        router.step(now)
    matrix[~np.eye(NODES, dtype=bool)] = delays
    snapshot = router.snapshot()
    ranking = weak_points(snapshot, ROWS)
    busiest = Target(ranking.failures[0].node)
    header("Question", "CPU time", "Over SciPy's all-pairs Dijkstra for each failure")
    for question, failures, call in (
        ("The worst node fails", 1, lambda: if_failed(snapshot, [busiest], ROWS)),
        (
            f"The worst {ROWS} of {ranking.total:,}",
            ranking.total,
            lambda: weak_points(snapshot, ROWS),
        ),
        ("All of them, ranked", ranking.total, lambda: weak_points(snapshot, ranking.total)),
    ):
        ours, peer = cpu_seconds(call), failures * cpu_seconds(lambda: dijkstra(matrix))
        row(question, duration(ours), f"{ours / peer:.2g}×")


if __name__ == "__main__":
    main()
