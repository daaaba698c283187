"""DAGs to test and time on, as (tails, heads, source, sink), and facts about them."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from router.arrays import Floats, Ints

Edges = tuple[Ints, Ints, int, int]


def grid(side: int) -> Edges:
    node = np.arange(side * side).reshape(side, side)
    tails = np.r_[node[:, :-1].ravel(), node[:-1].ravel()]
    heads = np.r_[node[:, 1:].ravel(), node[1:].ravel()]
    return tails, heads, 0, side * side - 1


def layered(layers: int, width: int) -> Edges:
    """Each layer fully joined to the next."""
    sink = layers * width + 1
    levels = [[0], *np.arange(1, sink).reshape(layers, width), [sink]]
    edges = [(u, v) for k in range(layers + 1) for u in levels[k] for v in levels[k + 1]]
    return *np.array(edges).T, 0, sink


def thinly_layered(layers: int, width: int, degree: int) -> Edges:
    """Each node joined to `degree` of the next layer's, at random."""
    rng, sink = np.random.default_rng(0), layers * width + 1
    levels = np.arange(1, sink).reshape(layers, width)
    edges = [(0, v) for v in levels[0]]
    for level, following in pairwise(levels):
        edges += [(u, v) for u in level for v in np.sort(rng.choice(following, degree, False))]
    return *np.array(edges + [(u, sink) for u in levels[-1]]).T, 0, sink


def tangled(rng: np.random.Generator, nodes: int = 12, edges: int = 40) -> Edges:
    """Shuffled labels, parallel edges, and edges that lie on no path."""
    ends = np.sort([rng.choice(nodes, 2, replace=False) for _ in range(edges)])
    ends = rng.permutation(np.r_[ends, [[1, nodes // 2], [nodes // 2, nodes - 2]]])
    label = rng.permutation(3 * nodes)
    return *label[ends].T, label[1], label[nodes - 2]


def conservation(
    tails: Ints, heads: Ints, source: int, sink: int
) -> tuple[sparse.csc_matrix, Floats]:
    """A and b of the constraint Ax = b, with no redundant row for the source."""
    nodes = np.setdiff1d(np.r_[tails, heads], [source])[:, None]
    matrix = (heads == nodes).astype(np.int8) - (tails == nodes)
    return sparse.csc_matrix(matrix, dtype=float), (nodes[:, 0] == sink).astype(float)


def all_paths(tails: Ints, heads: Ints, source: int, sink: int) -> list[list[int]]:
    if source == sink:
        return [[]]
    return [
        [edge, *rest]
        for edge in np.flatnonzero(tails == source)
        for rest in all_paths(tails, heads, heads[edge], sink)
    ]
