"""Lazy projection (Zinkevich, 2003): step without looking at the set, and project only to play.

    x = P(x_1 − η S_t)

With a fixed η, regret is at most D²/2η + η Σ‖g‖²/2. With no horizon, η_t = D / √(Σ‖g‖²). Round t
then adds at most min(η_{t−1}‖g‖²/2, D‖g‖), which is under 1.62 D times the rise in √(Σ‖g‖²), so
regret is at most 2.12 D √(Σ‖g‖²).
"""

from math import sqrt

from router.flow import Polytope
from router.learners.costs import Cost
from router.learners.learner import Learner


class LazyProjection(Learner[Polytope]):
    def learn(self, cost: Cost) -> None:
        self.record(cost)
        memory = self.memory
        if memory.squared_norms > 0:
            step = self.step or self.domain.diameter / sqrt(memory.squared_norms)
            unprojected = memory.first_point - step * memory.rounds * memory.mean_gradient
            memory.point = self.domain.project(unprojected, self.point)

    def regret_bound(self) -> float:
        diameter, squared_norms = self.domain.diameter, self.memory.squared_norms
        if self.step:
            return diameter**2 / (2 * self.step) + self.step * squared_norms / 2
        return 2.12 * diameter * sqrt(squared_norms)
