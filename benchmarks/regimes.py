"""Invented delays of four parallel links, as [round, link], each with one trait of real ones."""

import numpy as np
from scipy.signal import lfilter

from router.arrays import Floats
from router.network import Flow, Link, Network, Node

SHAPE = ROUNDS, LINKS = 3000, 4
PARALLEL = Network(
    nodes={name: Node(name) for name in "az"},
    links=tuple(Link("a", "z", str(k)) for k in range(LINKS)),
    flows=(Flow("main", "a", "z", max_hops=1),),
    directed=True,
)


def _held(values: Floats, changes: np.ndarray) -> Floats:
    return np.take_along_axis(values, np.cumsum(changes, axis=0) % ROUNDS, axis=0)


def level_shifts(rng: np.random.Generator) -> Floats:
    levels = _held(rng.uniform(30, 60, SHAPE), rng.random(SHAPE) < 0.003)
    return levels + rng.exponential(2, SHAPE)


def daily_cycles(rng: np.random.Generator) -> Floats:
    angles = 2 * np.pi * np.arange(ROUNDS)[:, None] / 360 + rng.uniform(0, 2 * np.pi, LINKS)
    return 50 + 12 * np.sin(angles) + rng.normal(0, 2, SHAPE)


def heavy_tails(rng: np.random.Generator) -> Floats:
    return rng.uniform(30, 36, LINKS) + rng.uniform(1, 6, LINKS) * rng.pareto(1.8, SHAPE)


def wandering(rng: np.random.Generator) -> Floats:
    return 50 * np.exp(lfilter([0.08], [1, -0.95], rng.normal(size=SHAPE), axis=0))


def bursts(rng: np.random.Generator) -> Floats:
    started, busy = rng.random(SHAPE) < 0.02, np.zeros(SHAPE, bool)
    for t in range(1, ROUNDS):
        busy[t] = np.where(busy[t - 1], rng.random(LINKS) > 0.25, started[t])
    return rng.normal(rng.uniform(30, 45, LINKS), 1, SHAPE) + busy * rng.uniform(20, 80, SHAPE)


def cached(rng: np.random.Generator) -> Floats:
    """A probe that measures every sixth round, and repeats itself in between."""
    values = rng.uniform(30, 50, LINKS) + rng.exponential(rng.uniform(5, 40, LINKS), SHAPE)
    return _held(values, np.broadcast_to(np.arange(ROUNDS)[:, None] % 6 == 0, SHAPE))


REGIMES = {
    regime.__name__: regime
    for regime in (level_shifts, daily_cycles, heavy_tails, wandering, bursts, cached)
}
