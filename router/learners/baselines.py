"""The rules that operators use today. Neither has a regret bound."""

from router.flow import LinearSet
from router.learners.costs import Cost
from router.learners.learner import Learner

BABEL_GAIN = 0.164


class Leader(Learner[LinearSet]):
    """Follow the leader: the path with the least total delay so far."""

    def learn(self, cost: Cost) -> None:
        self.record(cost)
        self._move_if_better(margin=1e-9)

    def _move_if_better(self, margin: float) -> None:
        delays = self.memory.mean_gradient
        best, held = self.domain.linear_step(delays), delays @ self.point
        if delays @ best < held - margin * abs(held):
            self.memory.point = best


class Ewma(Leader):
    """The shortest path on smoothed delays, once it is a tenth better. `step` is the gain."""

    def learn(self, cost: Cost) -> None:
        self.record(cost, gain=min(1, self.step or BABEL_GAIN))
        self._move_if_better(margin=0.1)
