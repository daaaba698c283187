"""A network whose delays come from the traffic that a router's routes put on it."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from router import Router
from router.arrays import Floats
from router.network import Network
from router.protocol.measurements import Measurement
from router.protocol.names import NamedPath
from router.protocol.routes import Route

LONGEST_QUEUE_MS = 100.0

Shape = Callable[[Floats], Floats]
"""A queue's delay in milliseconds, from its load as a share of its capacity."""


def mm1(service_ms: float) -> Shape:
    def queue_ms(use: Floats) -> Floats:
        return np.minimum(service_ms * use / np.maximum(1 - use, 1e-12), LONGEST_QUEUE_MS)

    return queue_ms


def fourth_power(use: Floats) -> Floats:
    """The Bureau of Public Roads' curve."""
    return np.minimum(15 * use**4, LONGEST_QUEUE_MS)


def buffer(use: Floats) -> Floats:
    """Nothing until the link is full."""
    return np.where(use >= 1, LONGEST_QUEUE_MS, 0.0)


def policer(use: Floats) -> Floats:
    """It drops the excess, and delays nothing."""
    return np.zeros_like(use)


@dataclass(frozen=True)
class Reporting:
    """What the router is told besides delays, and how exactly."""

    flow_rates: bool = True
    link_rates: bool = True
    loss: bool = True
    delay_noise: float = 0.0
    rate_noise: float = 0.0
    """Shares, of which each report is off by a normal draw."""


DELAYS_ALONE = Reporting(flow_rates=False, link_rates=False, loss=False)
EVERYTHING = Reporting()


class Outcome(NamedTuple):
    """Of one round."""

    mean_delay_ms: float
    offered_mbps: float
    dropped_mbps: float
    moves: int
    """Flows whose `path` then changed."""
    shifted_mbps: float
    """Traffic that then changed path."""


class LoadedNetwork:
    """Its links are directed. Flows are divided only when their routes say `spread`."""

    def __init__(
        self,
        network: Network,
        lengths_ms: Sequence[float],
        capacities_mbps: Sequence[float],
        shape: Shape,
        reporting: Reporting = EVERYTHING,
        routers: Iterable[Router] | None = None,
    ) -> None:
        self.network, self.shape, self.reporting = network, shape, reporting
        self.routers = [Router(network)] if routers is None else list(routers)
        self.standbys: list[Router] = []
        """They hear every report, and are put back on the routes of the others."""
        self.lengths_ms = np.array(lengths_ms, float)
        self.capacities_mbps = np.array(capacities_mbps, float)
        self.background_mbps, self.loads_mbps = np.zeros((2, len(network.links)))
        self.down: set[int] = set()
        self.can_divide = True
        self.routes: dict[str, Route] = {}
        self.now = 0.0
        self.shares = np.zeros((len(network.flows), len(network.links)))
        self._rng = np.random.default_rng(0)
        self._arcs = {link.key: arc for arc, link in enumerate(network.links)}
        self._flows = {flow.name: number for number, flow in enumerate(network.flows)}
        self.round(np.zeros(len(network.flows)))

    @property
    def router(self) -> Router:
        return self.routers[0]

    def copy(self) -> Self:
        twin = copy(self)
        twin.routers = [router.copy() for router in self.routers]
        twin.routes, twin.shares = self.routes.copy(), self.shares.copy()
        return twin

    def rounds(self, rates_mbps: Sequence[float], count: int) -> list[Outcome]:
        return [self.round(rates_mbps) for _ in range(count)]

    def round(self, rates_mbps: Sequence[float]) -> Outcome:
        rates = np.array(rates_mbps, float)
        own = rates @ self.shares
        self.loads_mbps = loads = own + self.background_mbps
        use = loads / self.capacities_mbps
        delays, loss = self.lengths_ms + self.shape(use), 1 - 1 / np.maximum(use, 1)
        loss[list(self.down)] = 1.0
        passing = np.exp(self.shares @ np.log(np.maximum(1 - loss, 1e-300)))
        dropped = min(own @ loss, rates @ (1 - passing))
        self._report(rates, delays, loss, loads * (1 - loss))
        before, self.now = self.shares.copy(), self.now + self.network.interval
        moves = sum(self._follow(route) for each in self.routers for route in each.step(self.now))
        for standby in self.standbys:
            standby.step(self.now)
            standby.adopt_routes(self.routes.values(), self.now)
        shifted = rates @ np.abs(self.shares - before).max(axis=1)
        return Outcome(own @ delays / max(rates.sum(), 1e-9), rates.sum(), dropped, moves, shifted)

    def _report(self, rates: Floats, delays: Floats, loss: Floats, carried: Floats) -> None:
        told = self.reporting
        delays, carried = self._blur(delays, told.delay_noise), self._blur(carried, told.rate_noise)
        batch = [
            Measurement(
                link.src,
                link.dst,
                None if lost == 1 else delay,
                lost if told.loss else None,
                link.id,
                rate_mbps=rate if told.link_rates else None,
            )
            for link, delay, lost, rate in zip(
                self.network.links, delays.tolist(), loss.tolist(), carried.tolist(), strict=True
            )
        ]
        sent = self._blur(rates, told.rate_noise).tolist()
        for router in self.routers + self.standbys:
            assert not router.observe_all(batch, self.now)
            if told.flow_rates:
                for name, rate in zip(self._flows, sent, strict=True):
                    router.observe_traffic(name, rate)

    def _blur(self, figures: Floats, noise: float) -> Floats:
        return figures * self._rng.lognormal(0, noise, len(figures)) if noise else figures

    def _follow(self, route: Route) -> bool:
        """Says whether the flow has left a path."""
        old, self.routes[route.flow] = self.routes.get(route.flow), route
        shares = self.shares[self._flows[route.flow]]
        shares[:] = 0.0
        parts = [(NamedPath(route.path, route.links), 1.0)]
        if route.spread and self.can_divide:
            parts = [(part, part.weight) for part in route.paths]
        for way, weight in parts:
            shares[[self._arcs[hop] for hop in way.hops()]] += weight
        return bool(old and old.path and (old.path, old.links) != (route.path, route.links))


def dropped_share(outcomes: Sequence[Outcome]) -> float:
    return sum(each.dropped_mbps for each in outcomes) / sum(each.offered_mbps for each in outcomes)
