"""Online Frank-Wolfe for any sequence of convex costs, smooth or not.

Hazan and Kale (2012) replace each cost by its gradient plus a pull towards the first point, and
take one Frank-Wolfe step on the sum. This is the form with no horizon, by Weibel et al. (2025):

    v = argmin (η_t S_t + x − x_1)·v        η_t = (D / 2G) (3/t)^¾
    x ← x + min(1, √(3/t)) (v − x)

Regret is at most 2.194 G D t^¾. The proof takes G as known; here it is the largest norm so far.
"""

import numpy as np

from router.flow import LinearSet
from router.learners.costs import Cost
from router.learners.learner import Learner, Norms, Numeric, PointInSet, Points


def learn(points: Points) -> Norms:
    norms = diameter, t, largest, _ = points.note_gradient()
    rate = diameter / (2 * np.where(largest > 0, largest, np.inf)) * (3 / t) ** 0.75
    share = np.minimum(1.0, np.where(points.steps > 0, points.steps, (3 / t) ** 0.5))
    points.step_towards_vertex(rate * t, share)
    return norms


def bound(norms: Norms, step: Numeric) -> Numeric:
    """NaN with a fixed step, which has none."""
    return np.where(step > 0, np.nan, 2.194 * norms.largest * norms.diameter * norms.rounds**0.75)


class FrankWolfe(Learner[LinearSet]):
    def learn(self, cost: Cost) -> None:
        learn(PointInSet(self, cost))

    def regret_bound(self) -> float | None:
        return None if self.step else float(bound(self.norms, 0))
