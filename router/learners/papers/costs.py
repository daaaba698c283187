"""Costs that are not linear, for which the papers also prove bounds."""

from dataclasses import dataclass

import numpy as np

from router.arrays import Floats


@dataclass(frozen=True)
class Congestion:
    """Smooth: the mean delay when a link's delay is `idle` + `slope` × its share."""

    idle: Floats
    slope: Floats

    def value(self, x: Floats) -> float:
        return float((self.idle + self.slope * x) @ x)

    def gradient(self, x: Floats) -> Floats:
        return self.idle + 2 * self.slope * x

    def averaged(self, newest: "Congestion", count: int) -> "Congestion":
        return Congestion(
            self.idle + (newest.idle - self.idle) / count,
            self.slope + (newest.slope - self.slope) / count,
        )


@dataclass(frozen=True)
class WorstUtilisation:
    """Non-smooth: the utilisation of the fullest link, averaged over the rows of `loads`.

    A row holds each link's utilisation if it carried the whole flow. A mean of maxima has no
    shorter form, so averaging keeps every row.
    """

    loads: Floats

    def value(self, x: Floats) -> float:
        return float((self.loads * x).max(axis=1).mean())

    def gradient(self, x: Floats) -> Floats:
        fullest = (self.loads * x).argmax(axis=1)
        slopes = self.loads[np.arange(len(fullest)), fullest]
        return np.bincount(fullest, slopes, len(x)) / np.float64(len(fullest))

    def averaged(self, newest: "WorstUtilisation", count: int) -> "WorstUtilisation":
        return WorstUtilisation(np.vstack([self.loads, newest.loads]))
