"""What every learner is: a point in a set, moved once a round by the gradient of a cost.

The notation of the whole package: D is the set's diameter, g_t the gradient in round t, G the
largest ‖g_t‖, and S_t = g_1 + … + g_t. The point x_t is played before g_t is seen.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from router.arrays import Floats
from router.flow import LinearSet, Polytope
from router.learners.costs import Cost

Domain = TypeVar("Domain", bound=LinearSet, covariant=True)
Numeric = Any
"""A number, or an array with one for each flow of a `LearnerBatch`."""


class Norms(NamedTuple):
    """What a step size or a bound may depend on."""

    diameter: Numeric
    rounds: Numeric
    largest: Numeric
    squares: Numeric
    """Σ‖g‖²."""


class Points(Protocol):
    """One round's gradient at one point or many, and the moves that can be made from there.

    `ofw.learn` and `ogd.learn` are written against this alone. So the daemon's flows, which are a
    `LearnerBatch`, and a `PointInSet` in any convex set run the same code.
    """

    @property
    def steps(self) -> Numeric:
        """A fixed step, or 0."""

    def note_gradient(self, *, is_for_descent: bool = False) -> Norms:
        """Add it to the memory. For descent, a norm need only bound what a step can gain."""

    def project(self, rates: Numeric) -> Numeric:
        """x ← P(x − rate × g)."""

    def step_towards_vertex(self, rates: Numeric, shares: Numeric) -> None:
        """x ← x + share × (v − x), where v = argmin (rate × S_t / t + x − x_1)·v."""


@dataclass
class Memory:
    """All that a learner knows. A learner built on a copy of it carries on where this one is."""

    point: Floats
    first_point: Floats
    mean_gradient: Floats
    """S_t / t, unless the learner weighs recent rounds more."""
    rounds: int = 0
    largest_norm: float = 0.0
    squared_norms: float = 0.0
    mix_gap: float = 0.0
    """For `Hedge`: Δ, the total by which its costs have been above the mix cost."""

    @classmethod
    def starting_at(cls, point: Floats) -> "Memory":
        return cls(point, point, np.zeros_like(point))


class Learner(ABC, Generic[Domain]):
    """Read `point`, pay its cost, then `learn`. `step` replaces the learner's own schedule."""

    def __init__(self, domain: Domain, memory: Memory, step: float | None = None) -> None:
        self.domain = domain
        self.memory = memory
        self.step = step

    @property
    def point(self) -> Floats:
        return self.memory.point

    @abstractmethod
    def learn(self, cost: Cost) -> None:
        """Move the point, now that the round's cost is known."""

    def regret_bound(self) -> float | None:
        """The most that regret can be so far on any sequence of costs, or None without a bound."""
        return None

    @property
    def norms(self) -> Norms:
        memory = self.memory
        return Norms(self.domain.diameter, memory.rounds, memory.largest_norm, memory.squared_norms)

    def record(self, cost: Cost, gain: float = 0.0, *, is_for_descent: bool = False) -> Floats:
        """Note the gradient at the point, with a weight of at least `gain`, and return it."""
        memory, gradient = self.memory, cost.gradient(self.point)
        if is_for_descent:
            norm = self.domain.descent_norm(gradient, self.point)
        else:
            norm = self.domain.gradient_norm(gradient)
        memory.rounds += 1
        memory.largest_norm = max(memory.largest_norm, norm)
        memory.squared_norms += norm**2
        weight = max(gain, 1 / memory.rounds)
        memory.mean_gradient = memory.mean_gradient + weight * (gradient - memory.mean_gradient)
        return gradient


class PointInSet:
    """A learner's point as `Points`, for a round with this cost."""

    def __init__(self, learner: Learner[LinearSet], cost: Cost) -> None:
        self._learner, self._cost, self.steps = learner, cost, learner.step or 0.0

    def note_gradient(self, *, is_for_descent: bool = False) -> Norms:
        self._gradient = self._learner.record(self._cost, is_for_descent=is_for_descent)
        return self._learner.norms

    def project(self, rates: Numeric) -> None:
        domain, memory = self._learner.domain, self._learner.memory
        assert isinstance(domain, Polytope)
        if rates > 0:
            memory.point = domain.project(memory.point - rates * self._gradient, memory.point)

    def step_towards_vertex(self, rates: Numeric, shares: Numeric) -> None:
        memory = self._learner.memory
        if rates > 0:
            direction = rates * memory.mean_gradient + memory.point - memory.first_point
            vertex = self._learner.domain.linear_step(direction)
            memory.point = memory.point + shares * (vertex - memory.point)
