"""Online Frank-Wolfe for any sequence of convex costs, smooth or not.

Hazan and Kale (2012) replace each cost by its gradient plus a pull towards the first point, and
take one Frank-Wolfe step on the sum. This is the form with no horizon, by Weibel et al. (2025):

    v = argmin (η_t S_t + x − x_1)·v        η_t = (D / 2G) (3/t)^¾
    x ← x + min(1, √(3/t)) (v − x)

Regret is at most 2.194 G D t^¾. The proof takes G as known; here it is the largest norm so far.
"""

import numpy as np

from router.arrays import Floats, Ints
from router.flow import LinearSet
from router.learners.batch import LearnerBatch
from router.learners.costs import Cost
from router.learners.learner import Learner, Numeric


class FrankWolfe(Learner[LinearSet]):
    def learn(self, cost: Cost) -> None:
        self._record(cost)
        memory, t = self.memory, self.memory.rounds
        if memory.largest_norm == 0:
            return
        rate = _rate(self.domain.diameter, memory.largest_norm, t)
        direction = rate * memory.mean_gradient + memory.point - memory.first_point
        vertex = self.domain.linear_step(direction)
        memory.point = memory.point + _share(self.step or 0, t) * (vertex - memory.point)

    def regret_bound(self) -> float | None:
        if self.step:
            return None
        return float(_bound(self.domain.diameter, self.memory.largest_norm, self.memory.rounds))


def learn_batch(batch: LearnerBatch, means: Floats, rows: Ints) -> None:
    """S_t / t is in those rows of `means`, and x_1 is the anchor."""
    diameters, memory = batch.note_gradient(), batch.memory
    norms, t = memory["largest_norm"], memory["rounds"]
    rates = _rate(diameters, np.where(norms > 0, norms, np.inf), t)
    batch.step_towards_vertex(means, rows, rates, _share(batch.steps, t))
    memory["bound"] = np.where(batch.steps > 0, np.nan, _bound(diameters, norms, t))


def _rate(diameter: Numeric, largest_norm: Numeric, t: Numeric) -> Numeric:
    """t η_t, which goes with the mean gradient."""
    return diameter / (2 * largest_norm) * (3 / t) ** 0.75 * t


def _share(step: Numeric, t: Numeric) -> Numeric:
    return np.minimum(1.0, np.where(step > 0, step, (3 / t) ** 0.5))


def _bound(diameter: Numeric, largest_norm: Numeric, t: Numeric) -> Numeric:
    return 2.194 * largest_norm * diameter * t**0.75
