"""Greedy projection, now called online gradient descent (Zinkevich, 2003).

    x ← P(x − η_t g_t)

The paper's η_t = D / (G√t) needs G in advance. η_t = D / √(2 Σ‖g‖²) does not, and gives regret at
most D √(2 Σ‖g‖²), which is under the paper's 1.5 G D √T. It holds from any round on, too.
"""

import numpy as np

from router.flow import Polytope
from router.flow.mixtures import WEIGHT
from router.learners.batch import LearnerBatch
from router.learners.costs import Cost
from router.learners.learner import Learner, Numeric


class GreedyProjection(Learner[Polytope]):
    def learn(self, cost: Cost) -> None:
        gradient = self._record(cost)
        if self.memory.squared_norms > 0:
            step = self.step or _rate(self.domain.diameter, self.memory.squared_norms)
            self.memory.point = self.domain.project(self.point - step * gradient, self.point)

    def regret_bound(self) -> float:
        return float(_bound(self.domain.diameter, self.memory.squared_norms, self.step or 0))


def learn_batch(batch: LearnerBatch) -> None:
    diameters, squared_norms = batch.note_gradient(), batch.memory["squared_norms"]
    rates = _rate(diameters, np.where(squared_norms > 0, squared_norms, np.inf))
    batch.project(batch.points.parts[:, WEIGHT], np.where(batch.steps > 0, batch.steps, rates))
    batch.memory["bound"] = _bound(diameters, squared_norms, batch.steps)


def _rate(diameter: Numeric, squared_norms: Numeric) -> Numeric:
    return diameter / (2 * squared_norms) ** 0.5


def _bound(diameter: Numeric, squared_norms: Numeric, step: Numeric) -> Numeric:
    fixed = diameter**2 / (2 * np.where(step > 0, step, np.inf)) + step * squared_norms / 2
    return np.where(step > 0, fixed, diameter * (2 * squared_norms) ** 0.5)
