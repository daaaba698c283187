"""One flow of the daemon's, under any convex cost, so that a benchmark measures what it runs."""

import numpy as np

from router.arrays import Floats, Ints
from router.engine.links.prices import Access
from router.engine.routes.finder import RouteFinder
from router.engine.routes.policies import Policies
from router.engine.stopwatch import Stopwatch
from router.flow import FlowPolytope
from router.flow.mixtures import ANCHOR, WEIGHT, Mixtures
from router.flow.search import END
from router.learners import Memory, ofw, ogd
from router.learners.batch import LearnerBatch, LearnerState
from router.learners.costs import Cost
from router.network import Flow, Link, Network
from router.network.arcs import Arcs
from router.network.model import nodes_of

RULES = {"ofw": ofw, "ogd": ogd}
ONLY = np.array([0])


class DaemonLearner:
    """It has a `Learner`'s methods, but holds its point as the daemon does: as weighted walks."""

    def __init__(self, name: str, dag: tuple[Ints, Ints, int, int], first: Floats, step: float):
        tails, heads, source, sink = dag
        links = tuple(Link(str(tail), str(head)) for tail, head in zip(tails, heads, strict=True))
        flow = Flow("f", str(source), str(sink))
        arcs = Arcs(Network(nodes_of(links), links, (flow,), directed=True))
        policies = Policies(RouteFinder(arcs, ONLY, Stopwatch()), seed=0)
        policies.enrol(ONLY)
        [(path, _)] = FlowPolytope(*dag).decompose(first)
        open_nodes = np.zeros(len(arcs.node_index), bool)
        layers = policies.layers(Access(np.zeros(len(arcs), int), open_nodes, open_nodes))
        queries = policies.queries(ONLY, ONLY, np.array([len(path)]))
        points = Mixtures.listing({0: [(tuple(path), 1.0)]}, [WEIGHT, ANCHOR])
        self.memory, self._rule = Memory.starting_at(first), RULES[name]
        steps, no_costs = np.array([step]), np.zeros((1, len(arcs)))
        self._batch = LearnerBatch(
            ONLY, points, LearnerState.rows(1), steps, layers, queries, no_costs
        )

    @property
    def point(self) -> Floats:
        return self.memory.point

    def learn(self, cost: Cost) -> None:
        batch, memory = self._batch, self.memory
        batch.costs = cost.gradient(self.point)[None]
        memory.rounds += 1
        memory.mean_gradient += (batch.costs[0] - memory.mean_gradient) / memory.rounds
        batch.means = memory.mean_gradient[None], ONLY
        _, _, [memory.largest_norm], [memory.squared_norms] = self._rule.learn(batch)
        _, rows, parts = batch.points = batch.points.take(
            batch.points.parts.any(axis=1).nonzero()[0]
        )
        weights = np.broadcast_to(parts[:, [WEIGHT]], rows.shape)
        memory.point = np.bincount(rows[rows != END], weights[rows != END], len(self.point))
