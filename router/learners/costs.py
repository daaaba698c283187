"""Convex costs of a point whose coordinates are the shares of a flow on each link."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from router.arrays import Floats


class Cost(Protocol):
    def value(self, x: Floats) -> float: ...

    def gradient(self, x: Floats) -> Floats:
        """The gradient at x, or a subgradient where there is none."""

    def averaged(self, newest: Self, count: int) -> Self:
        """The mean of `count` costs, where this one is the mean of all but the newest."""


@dataclass(frozen=True)
class Delay:
    """Linear: the mean delay of traffic that does not change the delays."""

    delays: Floats

    def value(self, x: Floats) -> float:
        return float(np.vdot(self.delays, x))

    def gradient(self, x: Floats) -> Floats:
        return self.delays

    def averaged(self, newest: "Delay", count: int) -> "Delay":
        return Delay(self.delays + (newest.delays - self.delays) / count)
