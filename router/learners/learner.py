"""What every learner is: a point in a set, moved once a round by the gradient of a cost.

The notation of the whole package: D is the set's diameter, g_t the gradient in round t, G the
largest ‖g_t‖, and S_t = g_1 + … + g_t. The point x_t is played before g_t is seen.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from router.arrays import Floats
from router.flow import LinearSet
from router.learners.costs import Cost

Domain = TypeVar("Domain", bound=LinearSet, covariant=True)
Numeric = Any
"""A number, or an array with one for each flow of a `LearnerBatch`."""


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

    def _record(self, cost: Cost, gain: float = 0.0) -> Floats:
        """Note the gradient at the point, with a weight of at least `gain`, and return it."""
        memory, gradient = self.memory, cost.gradient(self.point)
        norm = self.domain.gradient_norm(gradient)
        memory.rounds += 1
        memory.largest_norm = max(memory.largest_norm, norm)
        memory.squared_norms += norm**2
        weight = max(gain, 1 / memory.rounds)
        memory.mean_gradient = memory.mean_gradient + weight * (gradient - memory.mean_gradient)
        return gradient
