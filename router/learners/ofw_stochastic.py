"""Online Frank-Wolfe for costs drawn independently from one distribution (Hazan and Kale, 2012).

    v = argmin ∇F_t(x)·v        F_t the mean of the costs so far
    x ← x + t^−a (v − x)

Smooth costs take a = ½, for regret Õ(√T). That does not hold when costs drift, so no bound is
reported.
"""

import numpy as np

from router.arrays import Floats
from router.flow import LinearSet
from router.learners.costs import Cost, Delay
from router.learners.learner import Learner, Memory


class StochasticFrankWolfe(Learner[LinearSet]):
    """For smooth costs. Only linear ones can be resumed from `memory`, which holds their mean."""

    exponent = 1 / 2

    def __init__(self, domain: LinearSet, memory: Memory, step: float | None = None) -> None:
        super().__init__(domain, memory, step)
        self._mean_cost: Cost = Delay(memory.mean_gradient)
        self._newest = memory.point, 1.0

    def learn(self, cost: Cost) -> None:
        self._record(cost)
        t = self.memory.rounds
        self._mean_cost = cost if t == 1 else self._mean_cost.averaged(cost, t)
        vertex = self.domain.linear_step(self._mean_gradient())
        share = min(1, self.step or t**-self.exponent)
        self.memory.point = self.point + share * (vertex - self.point)
        self._newest = vertex, share

    def sample_lazily(self, played: Floats, rng: np.random.Generator) -> Floats:
        """The vertex to play next, given a draw from the point as it was before `learn`.

        It is replaced with probability t^−a, which keeps its mean equal to the point and makes
        about 2√T switches at a = ½.
        """
        vertex, share = self._newest
        return vertex if rng.random() < share else played

    def _mean_gradient(self) -> Floats:
        return self._mean_cost.gradient(self.point)
