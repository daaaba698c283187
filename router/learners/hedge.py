"""Hedge with one expert per path, in time linear in the edges (Takimoto and Warmuth, 2003).

    weight of path p ∝ exp(−η S_t·p)

This is Zinkevich's route in three steps: experts on the vertices; their weighted mean, which is an
online linear learner; and gradients in place of costs, which makes it an online convex one.

AdaHedge (de Rooij et al., 2014) sets η = ln N / Δ, for N paths, where Δ adds up how far each
round's cost was above the mix cost −ln(mean of exp(−η cost)) / η. With s_t the spread of path
costs, at most D‖g_t‖, regret is at most √(ln N Σ s_t²) + (4/3 ln N + 2) max s_t.
"""

from functools import cached_property
from math import sqrt

from router.arrays import Floats
from router.flow import Polytope
from router.learners.costs import Cost
from router.learners.learner import Learner

ROUNDING, NEGLIGIBLE = 1e-14, 1e-6


class Hedge(Learner[Polytope]):
    def learn(self, cost: Cost) -> None:
        memory = self.memory
        _, before = self._weigh()
        gradient = self.record(cost)
        paid, spread = float(gradient @ self.point), self.domain.gradient_norm(gradient)
        spread *= self.domain.diameter
        memory.point, after = self._weigh()
        # After huge costs the totals have few digits left, but the spread is still exact.
        above_mix = min(paid - (after - before), spread)
        if not self.step and above_mix > min(ROUNDING * abs(after), NEGLIGIBLE * spread):
            memory.mix_gap += above_mix
            memory.point, _ = self._weigh()

    def regret_bound(self) -> float:
        squared_spreads = self.domain.diameter**2 * self.memory.squared_norms
        widest = self.domain.diameter * self.memory.largest_norm
        if self.step:  # The first point is the caller's, not the uniform one, hence `widest`.
            return self._log_experts / self.step + self.step * squared_spreads / 8 + widest
        return sqrt(self._log_experts * squared_spreads) + (4 / 3 * self._log_experts + 2) * widest

    @cached_property
    def _log_experts(self) -> float:
        return self.domain.softmin(0 * self.point)[1]

    def _weigh(self) -> tuple[Floats, float]:
        """The weighted mean of the paths, and the soft minimum of their total costs."""
        totals = self.memory.rounds * self.memory.mean_gradient
        rate = self.step or (self.memory.mix_gap and self._log_experts / self.memory.mix_gap)
        if not rate:  # Δ is still 0, so η is infinite.
            leader = self.domain.linear_step(totals)
            return leader, float(totals @ leader)
        mean, log_weight = self.domain.softmin(rate * totals)
        return mean, -log_weight / rate
