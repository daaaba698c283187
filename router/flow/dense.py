"""All distances at once, by Floyd and Warshall. On a mesh this beats any search from each node."""

import numpy as np

from router.arrays import Floats, Ints
from router.flow.jit import kernel, stored
from router.flow.search import END, TIE, Demands, Graph


@kernel
def all_distances(graph: Graph, costs: Floats) -> Floats:
    """The least cost from each node to each, with no limit on hops."""
    nodes = len(graph.closed)
    width = nodes + -nodes % 16  # Whole turns of the vector loop.
    distance, onward = np.full((nodes, width), np.inf), np.empty(width)
    for arc in range(len(costs)):
        tail, head = graph.tails[arc], graph.heads[arc]
        distance[tail, head] = min(distance[tail, head], costs[arc])
    for middle in range(nodes):
        if graph.closed[middle]:
            continue
        for end in range(width):
            onward[end] = distance[middle, end]
        for start in range(nodes):
            so_far = distance[start, middle]
            for end in range(width):
                through, known = so_far + onward[end], distance[start, end]
                distance[start, end] = stored(through if through < known else known)
    return distance


@kernel
def mesh_paths(
    graph: Graph, demands: Demands, costs: Floats, flows: Ints, reach: Floats
) -> tuple[Floats, Ints]:
    """As `search.cheapest_paths`, for flows with no limits, and with the same paths.

    Given all distances, the paths are those of fewest hops along the arcs that keep to them.
    """
    nodes, lanes, distance = len(graph.closed), len(demands.source), all_distances(graph, costs)
    # On a mesh, some way round beats most arcs, and no cheapest path uses those.
    arcs, count = np.empty(len(costs) + 1, np.uint32), 0
    for arc in graph.arcs_out:
        least, arcs[count] = distance[graph.tails[arc], graph.heads[arc]], arc
        count += (costs[arc] * (1 - TIE) <= least) & (costs[arc] < np.inf)

    # With a lane for each origin. A mark is hops × `count` + the last arc's place in `arcs`.
    width = lanes + -lanes % 8
    least_to, marks = np.full((nodes, width), np.inf), np.full((nodes, width), np.inf)
    leaving, is_active = np.full((nodes, width), np.inf), np.zeros(nodes, np.bool_)
    for lane, source in enumerate(demands.source):
        for node in range(nodes):
            least_to[node, lane] = reach[lane, node] = (
                distance[source, node] if node != source else 0.0
            )
        leaving[source, lane], marks[source, lane], is_active[source] = 0.0, -1.0, True
    deepest, active = 0, lanes
    while active:
        for k in range(count):
            tail, head, cost = graph.tails[arcs[k]], graph.heads[arcs[k]], costs[arcs[k]]
            mark = float(deepest * count + k)
            for lane in range(width if is_active[tail] else 0):
                through, known = leaving[tail, lane] + cost, marks[head, lane]
                is_better = (
                    (through * (1 - TIE) <= least_to[head, lane])
                    & (through < np.inf)
                    & (mark < known)
                )
                marks[head, lane] = stored(mark if is_better else known)
        newest, active, deepest = float(deepest * count), 0, deepest + 1
        for node in range(nodes):
            reached = 0
            for lane in range(width):
                is_new = (newest <= marks[node, lane]) & (marks[node, lane] < np.inf)
                leaving[node, lane] = stored(least_to[node, lane] if is_new else np.inf)
                reached += is_new
            is_active[node] = reached > 0 and not graph.closed[node]
            active += is_active[node]

    totals, paths = np.full(len(flows), np.inf), np.full((len(flows), deepest), END)
    for k, flow in enumerate(flows):
        lane, node = demands.origin[flow], demands.sink[flow]
        if marks[node, lane] < np.inf:
            total = 0.0
            for hop in range(int(marks[node, lane] / count), -1, -1):
                arc = arcs[int(marks[node, lane]) - hop * count]
                paths[k, hop], node, total = arc, graph.tails[arc], total + costs[arc]
            totals[k] = total
    return totals, paths
