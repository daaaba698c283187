"""The flow polytope of a DAG: the convex hull of its paths from source to sink."""

from collections.abc import Sequence
from math import sqrt

import numpy as np
from numpy.typing import ArrayLike

from router.arrays import Floats, Ints
from router.flow import dag, decomposition, projection
from router.flow.sets import Polytope


class FlowPolytope(Polytope):
    """Unit flows from `source` to `sink`. A point has one coordinate per edge.

    >>> diamond = FlowPolytope([0, 0, 1, 2], [1, 2, 3, 3], source=0, sink=3)
    >>> diamond.shortest_path([1.0, 2.0, 1.0, -3.0]).tolist()
    [1, 3]
    >>> diamond.project([1.0, 0.0, 0.0, 0.0]).round(2).tolist()
    [0.75, 0.25, 0.75, 0.25]
    """

    def __init__(self, tails: ArrayLike, heads: ArrayLike, source: int, sink: int) -> None:
        tails, heads = np.asarray(tails), np.asarray(heads)
        if tails.ndim != 1 or tails.shape != heads.shape:
            raise ValueError("tails and heads must be flat and of one length")
        if not {tails.dtype.kind, heads.dtype.kind} <= {"i", "u"}:
            raise ValueError("tails and heads must hold integers")
        self.size = len(tails)
        # The kernels get the DAG backwards. They read edges by head, callers mostly list them by
        # tail, and so the costs are read in the order that they lie in memory.
        self._dag = dag.build_dag(heads.astype(np.int64), tails.astype(np.int64), sink, source)
        self._sweep = self._dag.tails, self._dag.first_in, self._dag.ids
        self._position = np.zeros(self.size, np.int64)
        self._position[self._dag.ids] = np.arange(len(self._dag.ids))
        self._longest = self._dag.most_edges()
        self.diameter = sqrt(2 * self._longest)

    def shortest_path(self, costs: ArrayLike) -> Ints:
        """The edges of the cheapest path, in order. An infinite cost bars an edge."""
        path = dag.shortest_path(*self._sweep, self._vector(costs))
        if not len(path):
            raise ValueError("no path has a finite cost")
        return path[::-1]

    def linear_step(self, costs: Floats) -> Floats:
        vertex = np.zeros(self.size)
        vertex[self.shortest_path(costs)] = 1.0
        return vertex

    def gradient_norm(self, gradient: Floats) -> float:
        return dag.norm_without_potentials(*self._sweep, self._vector(gradient))

    def descent_norm(self, gradient: Floats, x: Floats) -> float:
        """If no cost is negative, a step gains only on the edges that it takes weight off."""
        norm = self.gradient_norm(gradient)
        return norm if gradient.min() < 0 else min(norm, float(np.linalg.norm(gradient[x > 0])))

    def project(self, y: ArrayLike, start: ArrayLike | None = None) -> Floats:
        y = self._vector(y)
        start = np.zeros(self.size) if start is None else self._vector(start)
        return projection.project(self._dag, self._longest, y, start, 50 + 2 * self._longest)

    def softmin(self, costs: Floats) -> tuple[Floats, float]:
        return dag.push_weights(*self._sweep, -self._vector(costs))

    def decompose(self, x: ArrayLike, prefer: Sequence[Ints] = ()) -> list[tuple[Ints, float]]:
        """At most m − n + 2 paths, with weights that sum to 1 and add up to the point x.

        Pass the paths of a nearby point as `prefer` to keep them where x allows.
        """
        flow = self._vector(x)[self._dag.ids]
        if not np.isfinite(flow).all():
            raise ValueError("x must be finite")
        paths, weights = decomposition.peel_paths(
            self._dag.tails,
            self._dag.first_in,
            flow,
            self._position[np.concatenate([np.empty(0, np.int64), *(p[::-1] for p in prefer)])],
            np.cumsum([len(path) for path in prefer], dtype=np.int64),
        )
        total = sum(weights)
        if abs(total - 1) > 1e-4:
            raise ValueError(f"x is not a unit flow: its paths carry {total:g}")
        parts = zip(paths, weights, strict=True)
        return [
            (self._dag.ids[path[::-1]].astype(np.int64), weight / total) for path, weight in parts
        ]

    def _vector(self, values: ArrayLike) -> Floats:
        vector = np.ascontiguousarray(values, np.float64)
        if vector.shape != (self.size,):
            raise ValueError(f"expected one value for each of {self.size} edges: {vector.shape}")
        return vector
