"""`auto` for traffic that causes its own delay: gradient steps that settle at equilibrium.

    x ← P(x − η g_t + β × the last move)

Flows that all chase the fastest path stampede. A flow can tell that it has joined a stampede with
no model of the links: the delays come back saying that its last move was uphill. It then drops its
momentum and shrinks its step. While its moves stay downhill, the step grows.
"""

import numpy as np

from router.flow import Polytope
from router.learners.costs import Cost
from router.learners.learner import Learner

FIRST_STEP = 0.2
"""Steps are in units of one over the flow's delay. The first soon adapts, so it matters little."""
LEAST_STEP, LARGEST_STEP = 0.001, 30.0
"""Only there so that the step can always recover. A flow at work is far from both."""
SHRINK = 0.6
"""What an uphill move does to the step. It must outweigh `GROW`, or stampedes never die down."""
GROW = 1.1
"""What a downhill move does to the step. Nearer 1, a flow is slower to follow a shift in demand."""
MOMENTUM = 0.7
"""The share of the last move that is repeated. It speeds up flows whose paths differ little."""
LEVEL_SLOPE = 1e-14
"""A slope below this is rounding."""


class Settling(Learner[Polytope]):
    def learn(self, cost: Cost) -> None:
        memory, before, delays = self.memory, self.point, self._record(cost)
        if (paid := float(delays @ before)) == 0:
            return
        slope = float(np.sum(delays * memory.last_move)) / paid
        memory.relative_step = memory.relative_step or FIRST_STEP
        if slope > LEVEL_SLOPE:
            memory.relative_step = max(LEAST_STEP, memory.relative_step * SHRINK)
            memory.last_move = 0.0
        elif slope < -LEVEL_SLOPE:
            memory.relative_step = min(LARGEST_STEP, memory.relative_step * GROW)
        step = self.step or memory.relative_step / paid
        target = before - step * delays + MOMENTUM * memory.last_move
        memory.point = self.domain.project(target, before)
        memory.last_move = memory.point - before
