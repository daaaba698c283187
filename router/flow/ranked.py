"""Paths compared by rank first, and only then by cost.

An arc's rank is a whole number, and a path's is the sum of its arcs'. No cost, however high, makes
up for a rank. Nearly every flow has a path of rank 0, which `search` finds much faster, so this is
the plain method for the rest.
"""

import numpy as np

from router.arrays import Bools, Floats, Indices, Ints
from router.flow.jit import kernel
from router.flow.search import ARC, END, HOPS, OLDER, PARENT, TIE, Demands, Digraph, widened

BARRED = 2**48
"""The rank of what may not be used at all."""


@kernel
def appraise(
    paths: Ints, kinds: Ints, costs: Floats, ranks: Ints, tails: Indices, closed: Bools
) -> tuple[Floats, Ints]:
    """Each path's cost, by the row of `costs` that `kinds` picks, and its rank.

    They are inf and `BARRED` if it is empty, has a barred arc, or passes through a closed node.
    """
    total_costs, total_ranks = np.empty(len(paths)), np.empty(len(paths), np.int64)
    for row in range(len(paths)):
        cost, rank, kind = 0.0, BARRED * (paths[row, 0] == END), np.uint64(kinds[row])
        for hop in range(paths.shape[1]):
            if paths[row, hop] == END:
                break
            arc = np.uint64(paths[row, hop])
            cost += costs[kind, arc]
            rank = min(rank + ranks[arc] + BARRED * (closed[tails[arc]] & (hop > 0)), BARRED)
        total_costs[row], total_ranks[row] = cost if rank < BARRED else np.inf, rank
    return total_costs, total_ranks


@kernel
def least_ranked_paths(
    graph: Digraph, demands: Demands, costs: Floats, ranks: Ints, flows: Ints
) -> Ints:
    """A row for each of `flows`, which are sorted by origin. An infinite cost bars an arc."""
    paths, first = np.full((len(flows), 1), END), 0
    while first < len(flows):
        origin, end, hops = demands.origin[flows[first]], first, 0
        while end < len(flows) and demands.origin[flows[end]] == origin:
            hops, end = max(hops, demands.max_hops[flows[end]]), end + 1
        newest, labels = _sweep(graph, demands, costs, ranks, origin, hops)
        for k in range(first, end):
            label = newest[demands.sink[flows[k]]]
            while label >= 0 and labels[label, HOPS] > demands.max_hops[flows[k]]:
                label = labels[label, OLDER]
            while label >= 0:
                paths = widened(paths, labels[label, HOPS])
                paths[k, labels[label, HOPS] - 1] = labels[label, ARC]
                label = labels[label, PARENT]
        first = end
    return paths


@kernel
def _sweep(
    graph: Digraph, demands: Demands, costs: Floats, ranks: Ints, origin: int, hops: int
) -> tuple[Ints, Ints]:
    """Bellman-Ford, one pass for each hop, leaving labels as `search` does."""
    nodes, source = len(graph.closed), demands.source[origin]
    impassable = graph.closed.copy()
    for node in demands.avoided[origin]:
        if node != END:
            impassable[node] = True
    rank, cost, via = np.full(nodes, BARRED), np.full(nodes, np.inf), np.full(nodes, END)
    rank[source], cost[source] = 0, 0.0
    newest, labels, count = np.full(nodes, -1), np.empty((4 * nodes, 4), np.int64), 0
    active = np.zeros(nodes, np.bool_)
    active[source] = True
    for hop in range(1, hops + 1):
        rank_so_far, cost_so_far, parent = rank.copy(), cost.copy(), newest.copy()
        for tail in range(nodes):
            if not active[tail]:
                continue
            for position in range(graph.first_out[tail], graph.first_out[tail + 1]):
                arc = graph.arcs_out[position]
                head = graph.heads[arc]
                new_rank, new_cost = rank_so_far[tail] + ranks[arc], cost_so_far[tail] + costs[arc]
                is_cheaper = new_rank == rank[head] and new_cost < cost[head] * (1 - TIE)
                if (
                    new_cost < np.inf
                    and new_rank < BARRED
                    and (new_rank < rank[head] or is_cheaper)
                ):
                    rank[head], cost[head], via[head] = new_rank, new_cost, arc
        if count + nodes > len(labels):
            labels = np.concatenate((labels, np.empty_like(labels)))
        before = count
        for node in range(nodes):
            active[node] = via[node] != END and not impassable[node]
            if via[node] != END:
                labels[count, ARC], labels[count, HOPS] = via[node], hop
                labels[count, PARENT] = parent[graph.tails[via[node]]]
                labels[count, OLDER], newest[node], via[node] = newest[node], count, END
                count += 1
        if count == before:
            break
    return newest, labels
