"""Many flows that learn by one rule, at once, with no DAG of their own.

A `LearnerBatch` is the `Points` that the daemon hands to a rule.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from router.arrays import Floats, Ints, Records
from router.columns import Columns
from router.flow.descent import TO_THE_END, Descent, descend
from router.flow.jit import kernel
from router.flow.layers import Layers, Queries, measure
from router.flow.mixtures import ANCHOR, WEIGHT, Mixtures
from router.flow.search import END, sums_along
from router.learners.learner import Norms
from router.ranges import LARGEST_AMOUNT, Amount, Range


class LearnerState(Columns):
    """For each flow that has a learner. The first three are as in `Memory`."""

    rounds = 0
    largest_norm: Amount = 0.0
    squared_norms: Amount = 0.0
    mix_gap: Amount = 0.0
    """Δ for `hedge`, and M for the guard."""
    relative_step: Amount = 0.0
    """For `settle`: its step times the flow's delay, or 0 before the first."""
    stretch_rounds = 0
    hops = 0
    """How far its DAG is unrolled."""
    bound: Annotated[Any, Range(0, LARGEST_AMOUNT, np.nan)] = 0.0
    """On regret, by the learner's theorem. NaN if it has none."""
    added_bound: Amount = 0.0
    """For what the theorem does not cover: earlier DAGs, and play that was not exactly its own."""
    is_following = False
    """Its weights were given to it, and it has announced none of its own since."""
    fixed_step: Amount = np.nan
    """The flow's `step`, or 0, in the last round."""
    rounds_since_step = 2**60
    """For `settle`. The default means that it has never stepped."""
    rounds_unannounced = 0
    draws = 0


@dataclass
class LearnerBatch:
    """One round. A rule moves `points` once, and keeps `memory` up to date."""

    flows: Ints
    points: Mixtures
    memory: Records
    steps: Floats
    """Each flow's fixed step, or 0."""
    layers: Layers
    queries: Queries
    costs: Floats
    """The gradient, in the rows that `asks` names."""
    means: tuple[Floats, Ints] | None = None
    """For Frank-Wolfe: a table of mean gradients, and each flow's row of it."""

    def note_gradient(self, *, is_for_descent: bool = False) -> Norms:
        memory, (norms, diameters) = self.memory, measure(self.layers, self.queries, self.costs)
        if is_for_descent:
            norms = np.minimum(norms, norms_in_use(self))
        memory["rounds"] += 1
        memory["largest_norm"] = np.maximum(memory["largest_norm"], norms)
        memory["squared_norms"] += norms**2
        return Norms(diameters, memory["rounds"], memory["largest_norm"], memory["squared_norms"])

    def for_walks(self, figures: Any) -> Any:
        """A figure for each flow, repeated for each of its walks."""
        return figures[self.flows.searchsorted(self.points.owners)]

    def cost_of(self, weights: Floats) -> Floats:
        costs = sums_along(self.points.rows, self.for_walks(self.queries.cost_rows), self.costs)
        return self.points.totals(self.flows, weights * costs)

    def project(self, rates: Floats, targets: Floats | None = None) -> Floats:
        """x ← P(target − rate × gradient), and the old x becomes the anchor.

        Returns gradient·(old x − x) − ‖x − target‖² / (2 × rate), where the target is the old x.
        """
        targets = self.points.parts[:, WEIGHT] if targets is None else targets
        parts = self.points.parts.copy()
        parts[:, ANCHOR] = parts[:, WEIGHT]
        self.points = self.points._replace(parts=parts)
        to_the_end = np.full(len(rates), TO_THE_END)
        descent = self._descend(self.queries, self.costs, targets, rates, to_the_end)
        self.memory["added_bound"] += np.maximum(descent.shortfalls, 0.0)
        return descent.gains

    def step_towards_vertex(self, rates: Floats, shares: Floats) -> None:
        assert self.means
        (costs, rows), anchors = self.means, self.points.parts[:, ANCHOR]
        self._descend(self.queries._replace(cost_rows=rows), costs, anchors, rates, shares)

    def _descend(
        self, queries: Queries, costs: Floats, targets: Floats, rates: Floats, shares: Floats
    ) -> Descent:
        spans, targets = self.points.spans(self.flows), np.ascontiguousarray(targets)
        descent = descend(self.layers, queries, costs, self.points, spans, targets, rates, shares)
        self.points = descent.points
        return descent


def norms_in_use(batch: LearnerBatch) -> Floats:
    """Of each flow's gradient, over the edges that have weight: see `FlowPolytope.descent_norm`."""
    points, spans = batch.points, batch.points.spans(batch.flows)
    return _norms_in_use(points, *spans, batch.queries.cost_rows, batch.costs)


@kernel
def _norms_in_use(points: Mixtures, starts: Ints, ends: Ints, kinds: Ints, costs: Floats) -> Floats:
    squares, counted_for = np.zeros(len(starts)), np.full(costs.shape[1], -1)
    for hop in range(points.rows.shape[1]):
        for k in range(len(starts)):
            for walk in range(starts[k], ends[k]):
                arc, mark = points.rows[walk, hop], hop * len(starts) + k
                if arc != END and points.parts[walk, WEIGHT] > 0 and counted_for[arc] != mark:
                    squares[k], counted_for[arc] = squares[k] + costs[kinds[k], arc] ** 2, mark
    return np.sqrt(squares)
