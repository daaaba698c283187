"""A full mesh whose flows all do best through one of two relays, and an adversary."""

from itertools import permutations
from typing import Any

import numpy as np

from router import Router
from router.engine.routes.changes import RouteChanges
from router.flow.mixtures import SHARE
from router.network import Flow, Link, Network
from router.network.model import nodes_of
from router.protocol.measurements import Measurement

RELAY_MS, DIRECT_MS, ATTACK_MS = 5.0, 300.0, 100.0


class Relays:
    """The relays are n0 and n1. The adversary slows the links out of the one with more weight."""

    def __init__(self, nodes: int, **options: Any) -> None:
        pairs = list(permutations([f"n{k}" for k in range(nodes)], 2))
        links = tuple(Link(*pair) for pair in pairs)
        flows = tuple(Flow(f"{src}-{dst}", src, dst, **options) for src, dst in pairs)
        self.network = Network(nodes_of(links), links, flows, directed=True)
        self.router = Router(self.network)
        self.now = 0
        self._tails, heads = np.array(list(permutations(range(nodes), 2))).T
        idle = np.where(np.minimum(self._tails, heads) < 2, RELAY_MS, DIRECT_MS)
        self._attacks = [
            [Measurement(*pair, ms) for pair, ms in zip(pairs, delays.tolist(), strict=True)]
            for delays in (idle + ATTACK_MS * (self._tails == relay) for relay in (0, 1))
        ]

    def attack(self) -> list[Measurement]:
        """The next round's measurements."""
        played = self.router.snapshot().played
        _, walks, parts = played.weights.mixtures
        plain = np.delete(played.rows, played.weights.flows, axis=0)
        tails = np.append(self._tails, -1)
        loads = [
            (tails[plain] == relay).sum() + (tails[walks] == relay).sum(axis=1) @ parts[:, SHARE]
            for relay in (0, 1)
        ]
        return self._attacks[int(loads[1] > loads[0])]

    def round(self, measurements: list[Measurement] | None = None) -> RouteChanges:
        self.now += 1
        self.router.observe_all(measurements or self.attack(), self.now)
        return self.router.step(self.now)
