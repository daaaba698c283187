"""What a learner may ask of the set that it plays in, and the simplest such set."""

from abc import ABC, abstractmethod
from math import sqrt

import numpy as np

from router.arrays import Floats


class LinearSet(ABC):
    """A convex set known only by its linear step. Frank-Wolfe needs no more."""

    diameter: float
    """An upper bound on the distance between two points of the set."""

    @abstractmethod
    def linear_step(self, costs: Floats) -> Floats:
        """A point of the set that minimises costs·x."""

    def gradient_norm(self, gradient: Floats) -> float:
        """A G such that gradient·(x − y) ≤ G‖x − y‖ for all x and y in the set."""
        return float(np.linalg.norm(gradient))

    def descent_norm(self, gradient: Floats, x: Floats) -> float:
        """The same for one x, which is all that a step downhill from there needs."""
        return self.gradient_norm(gradient)


class Polytope(LinearSet):
    """A set that can also be projected onto, and whose vertices can be weighed."""

    @abstractmethod
    def project(self, y: Floats, start: Floats | None = None) -> Floats:
        """The point of the set nearest to y. `start`, a point near the answer, may save time."""

    @abstractmethod
    def softmin(self, costs: Floats) -> tuple[Floats, float]:
        """The mean vertex when each weighs exp(−costs·v), and the log of their total weight."""


class Simplex(Polytope):
    """The probability distributions over `size` actions."""

    diameter = sqrt(2)

    def __init__(self, size: int) -> None:
        self.size = size

    def linear_step(self, costs: Floats) -> Floats:
        return np.eye(1, self.size, int(np.argmin(costs))).ravel()

    def gradient_norm(self, gradient: Floats) -> float:
        return float(np.linalg.norm(gradient - gradient.mean()))

    def project(self, y: Floats, start: Floats | None = None) -> Floats:
        y = y - y.max()
        thresholds = (np.cumsum(np.sort(y)[::-1]) - 1) / np.arange(1, self.size + 1)
        return np.asarray(np.maximum(y - thresholds.max(), 0.0))

    def softmin(self, costs: Floats) -> tuple[Floats, float]:
        log_total = float(np.logaddexp.reduce(-costs))
        return np.exp(-costs - log_total), log_total
