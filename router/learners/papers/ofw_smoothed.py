"""Stochastic Online Frank-Wolfe for costs that are not smooth (Hazan and Kale, 2012).

Each cost is first averaged over a ball of radius δ_t = D t^−⅓. With a = ⅔, regret is Õ(T^⅔).
"""

import numpy as np

from router.arrays import Floats
from router.flow import LinearSet
from router.learners.learner import Memory
from router.learners.ofw_stochastic import StochasticFrankWolfe

BALL_SAMPLES = 8


class SmoothedFrankWolfe(StochasticFrankWolfe):
    """The average over the ball is estimated by sampling it."""

    exponent = 2 / 3

    def __init__(self, domain: LinearSet, memory: Memory, rng: np.random.Generator) -> None:
        super().__init__(domain, memory)
        self._rng = rng

    def _mean_gradient(self) -> Floats:
        size = len(self.point)
        radius = self.domain.diameter * self.memory.rounds ** (-1 / 3)
        # A uniform point on a sphere of two more dimensions projects to a uniform one in the ball.
        sphere = self._rng.normal(size=(BALL_SAMPLES, size + 2))
        ball = sphere[:, :size] / np.linalg.norm(sphere, axis=1, keepdims=True)
        gradients = [self._mean_cost.gradient(self.point + radius * offset) for offset in ball]
        return np.asarray(np.mean(gradients, axis=0))
