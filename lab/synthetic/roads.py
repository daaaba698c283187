"""Networks whose delays rise with load, and their equilibria from an independent solver."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

import networkx as nx
import numpy as np
from scipy.optimize import minimize

from router import Router
from router.arrays import Floats
from router.network import Flow, Link, Network
from router.network.model import nodes_of
from router.protocol.routes import Route


@dataclass
class Roads:
    """A link's delay is idle + rise × volume ** power."""

    network: Network
    demands: Floats
    idle: Floats
    rise: Floats
    power: int = 4

    def delays(self, volumes: Floats) -> Floats:
        return self.idle + self.rise * volumes**self.power

    def volumes(self, routes: Mapping[str, Route]) -> Floats:
        index = {link.key: k for k, link in enumerate(self.network.links)}
        volumes = np.zeros(len(index))
        for flow, demand in zip(self.network.flows, self.demands, strict=True):
            for part in routes[flow.name].paths:
                for hop in zip(part.path, part.path[1:], part.links, strict=False):
                    volumes[index[hop]] += demand * part.weight
        return volumes

    def drive(self, router: Router, rounds: int, start: int = 0) -> Iterator[Floats]:
        """Close the loop through the published routes. Yields the volumes of each round."""
        published = dict(router.routes)
        for now in range(start, start + rounds):
            volumes = self.volumes(published)
            for link, delay in zip(self.network.links, self.delays(volumes).tolist(), strict=True):
                router.observe(link.src, link.dst, delay, link=link.id)
            published.update((route.flow, route) for route in router.step(now))
            yield volumes

    def equilibrium(self) -> Floats:
        """Minimise Beckmann's potential by simplicial decomposition, with SciPy and NetworkX."""
        corners, shares = [self._all_or_nothing(self.idle)], np.ones(1)
        for _ in range(500):
            volumes = shares @ corners
            delays = self.delays(volumes)
            corner, total = self._all_or_nothing(delays), delays @ volumes
            if total - delays @ corner < 1e-7 * total:
                return volumes
            corners = np.array([*np.array(corners)[shares > 1e-12], corner])

            def potential(shares, corners=corners, total=total):
                v = shares @ corners
                area = self.idle @ v + self.rise @ v ** (self.power + 1) / (self.power + 1)
                return area / total, corners @ self.delays(v) / total

            shares = minimize(
                potential,
                np.r_[shares[shares > 1e-12], 0],
                jac=True,
                method="SLSQP",
                bounds=[(0, 1)] * len(corners),
                constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
                options={"ftol": 1e-15, "maxiter": 200},
            ).x
        raise AssertionError("the reference solver did not converge")

    def _all_or_nothing(self, delays: Floats) -> Floats:
        graph = nx.DiGraph()
        for k, link in enumerate(self.network.links):
            graph.add_edge(link.src, link.dst, weight=delays[k], k=k)
        paths, volumes = dict(nx.all_pairs_dijkstra_path(graph)), np.zeros(len(delays))
        for flow, demand in zip(self.network.flows, self.demands, strict=True):
            for hop in nx.utils.pairwise(paths[flow.src][flow.dst]):
                volumes[graph.edges[hop]["k"]] += demand
        return volumes


def town(seed: int, load: float = 1.1, flows: int = 500) -> Roads:
    """24 junctions and 76 one-way roads, as in Sioux Falls. `load` is volume over capacity."""
    rng, grid = np.random.default_rng(seed), nx.grid_2d_graph(4, 6).to_directed()
    links = tuple(Link(str(a), str(b)) for a, b in grid.edges)
    nodes = tuple(map(str, grid))
    pairs = rng.permutation(list(permutations(nodes, 2)))[:flows].tolist()
    split = tuple(Flow(f"{a}-{b}", a, b, mode="split") for a, b in pairs)
    demands, idle = rng.lognormal(0, 0.9, flows), rng.uniform(2, 8, len(links))
    capacity = rng.choice([1.0, 1.0, 2.0, 4.0], len(links))
    capacity *= 3.3 * demands.sum() / capacity.sum() / load
    return Roads(
        Network(nodes_of(links), links, split, directed=True),
        demands,
        idle,
        0.15 * idle / capacity**4,
    )
