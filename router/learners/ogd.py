"""Greedy projection, now called online gradient descent (Zinkevich, 2003).

    x ← P(x − η_t g_t)

The paper's η_t = D / (G√t) needs G in advance. η_t = D / √(2 Σ‖g‖²) does not, and gives regret at
most D √(2 Σ‖g‖²), which is under the paper's 1.5 G D √T. It holds from any round on, too.
"""

import numpy as np

from router.flow import Polytope
from router.flow.mixtures import WEIGHT
from router.learners.costs import Cost
from router.learners.learner import Figure, Learner
from router.learners.team import Team


class GreedyProjection(Learner[Polytope]):
    def learn(self, cost: Cost) -> None:
        gradient = self._record(cost)
        if self.memory.squared_norms > 0:
            step = self.step or _rate(self.domain.diameter, self.memory.squared_norms)
            self.memory.point = self.domain.project(self.point - step * gradient, self.point)

    def regret_bound(self) -> float:
        return float(_bound(self.domain.diameter, self.memory.squared_norms, self.step or 0))


def learn_together(team: Team) -> None:
    diameters, squared_norms = team.note_gradient(), team.memory["squared_norms"]
    rates = _rate(diameters, np.where(squared_norms > 0, squared_norms, np.inf))
    team.project(team.points.parts[:, WEIGHT], np.where(team.steps > 0, team.steps, rates))
    team.memory["bound"] = _bound(diameters, squared_norms, team.steps)


def _rate(diameter: Figure, squared_norms: Figure) -> Figure:
    return diameter / (2 * squared_norms) ** 0.5


def _bound(diameter: Figure, squared_norms: Figure, step: Figure) -> Figure:
    fixed = diameter**2 / (2 * np.where(step > 0, step, np.inf)) + step * squared_norms / 2
    return np.where(step > 0, fixed, diameter * (2 * squared_norms) ** 0.5)
