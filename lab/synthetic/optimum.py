"""The best that any routing can do with given traffic, from HiGHS. It shares no code with ours."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from lab.synthetic.loaded import LONGEST_QUEUE_MS, Shape
from router.arrays import Floats
from router.network import Network

USES = np.r_[np.linspace(0, 0.6, 25)[:-1], 1 - np.geomspace(0.4, 0.002, 76)]
"""The convex cost is taken as straight between these loads, which overstates it by under 0.05%."""


class Optimum:
    """Flows with one source are one commodity. Links are directed."""

    def __init__(self, network: Network, lengths_ms: Floats, capacities_mbps: Floats) -> None:
        node = {name: number for number, name in enumerate(network.nodes)}
        nodes, links = len(node), len(network.links)
        incidence = np.zeros((nodes, links))
        for arc, link in enumerate(network.links):
            incidence[[node[link.src], node[link.dst]], arc] = 1, -1
        self._conservation = sparse.kron(sparse.identity(nodes), incidence)
        self._loads = sparse.hstack([sparse.identity(links)] * nodes)
        self._supplies = np.zeros((nodes * nodes, len(network.flows)))
        for number, flow in enumerate(network.flows):
            first = node[flow.src] * nodes
            self._supplies[[first + node[flow.src], first + node[flow.dst]], number] = 1, -1
        self._lengths_ms, self._unit_mbps = lengths_ms, capacities_mbps.max()
        self._capacities = capacities_mbps / self._unit_mbps

    def worst_use(self, rates_mbps: Floats, down: tuple[int, ...] = ()) -> float:
        """The least that the fullest link's load can be, as a share of its capacity."""
        capacities = self._capacities.copy()
        capacities[list(down)] = 0
        rows, columns = self._conservation.shape
        answer = linprog(
            np.r_[np.zeros(columns), 1],
            A_ub=sparse.hstack([self._loads, -capacities[:, None]]),
            b_ub=np.zeros(len(capacities)),
            A_eq=sparse.hstack([self._conservation, np.zeros((rows, 1))]),
            b_eq=self._supplies @ rates_mbps / self._unit_mbps,
        )
        return answer.fun if answer.success else np.inf

    def mean_delay_ms(self, rates_mbps: Floats, shape: Shape) -> float:
        uses = USES[shape(USES) < LONGEST_QUEUE_MS]
        slopes, links = np.diff(uses * shape(uses)) / np.diff(uses), len(self._capacities)
        pieces = sparse.kron(sparse.identity(links), np.ones((1, len(slopes))))
        columns = self._conservation.shape[1]
        most = np.r_[np.full(columns, np.inf), np.outer(self._capacities, np.diff(uses)).ravel()]
        answer = linprog(
            np.r_[np.zeros(columns), (self._lengths_ms[:, None] + slopes).ravel()],
            A_eq=sparse.bmat([[self._conservation, None], [self._loads, -pieces]]),
            b_eq=np.r_[self._supplies @ rates_mbps / self._unit_mbps, np.zeros(links)],
            bounds=np.c_[np.zeros(len(most)), most],
        )
        assert answer.success, answer.message
        return answer.fun * self._unit_mbps / rates_mbps.sum()
