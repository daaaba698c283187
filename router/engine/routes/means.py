"""Each arc's mean cost since a flow began to learn. Flows that began together share it."""

from typing import NamedTuple

import numpy as np

from router.arrays import Bools, Floats, Ints
from router.columns import GONE


class MeanCosts(NamedTuple):
    flows: Ints
    rounds: int
    means: Floats
    """NaN for an arc that was barred in the last round."""


class Means:
    def __init__(self, flows: Ints, class_of: Ints, arcs: int) -> None:
        self._class_of, self.row_of = class_of, np.full(len(class_of), GONE)
        self._classes, self.row_of[flows] = np.unique(class_of[flows], return_inverse=True)
        self._rounds = np.zeros(len(self._classes), np.int64)
        self.rows = np.full((len(self._classes), arcs), np.nan)

    def add(self, costs: Floats, priors: Floats, is_barred: Bools) -> None:
        """`priors` are what to assume of the past of an arc that was barred. Both are by class."""
        self._rounds += 1
        rows = np.where(np.isnan(self.rows), priors[self._classes], self.rows)
        rows += (costs[self._classes] - rows) / self._rounds[:, None]
        self.rows = np.where(is_barred, np.nan, rows)

    def pasts(self) -> list[MeanCosts]:
        return [
            MeanCosts(np.flatnonzero(self.row_of == row), rounds, self.rows[row])
            for row, rounds in enumerate(self._rounds.tolist())
        ]

    def resume(self, pasts: list[MeanCosts]) -> None:
        """Flows that are not among its own are left out, and so is a past that no flow has."""
        for row, past in enumerate(pasts, len(self.rows)):
            self.row_of[past.flows[self.row_of[past.flows] != GONE]] = row
        flows = np.flatnonzero(self.row_of != GONE)
        kept, firsts, self.row_of[flows] = np.unique(self.row_of[flows], True, True)
        self._classes = self._class_of[flows[firsts]]
        self._rounds = np.array([*self._rounds, *(past.rounds for past in pasts)], np.int64)[kept]
        self.rows = np.vstack([self.rows, *(past.means for past in pasts)])[kept]
