"""Generalized infinitesimal gradient ascent (Zinkevich, 2003), for repeated games.

It is greedy projection on the simplex of mixed strategies, playing a draw from the point. It is
universally consistent: against any opponent, its average regret for any one action goes to zero.
"""

import numpy as np

from router.arrays import Floats
from router.flow import Simplex
from router.learners.costs import Delay
from router.learners.learner import Memory
from router.learners.ogd import GreedyProjection


class Giga(GreedyProjection):
    def __init__(self, utilities: Floats) -> None:
        """`utilities[i, j]` is what our action i earns against the opponent's action j."""
        actions = len(utilities)
        super().__init__(Simplex(actions), Memory.starting_at(np.full(actions, 1 / actions)))
        self._utilities = utilities

    def act(self, rng: np.random.Generator) -> int:
        return int(rng.choice(len(self.point), p=self.point))

    def see(self, opponent_action: int) -> None:
        self.learn(Delay(-self._utilities[:, opponent_action]))
