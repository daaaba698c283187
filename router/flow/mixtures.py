"""Many flows' points in one table, each point held as its decomposition into weighted walks.

A walk is a row of arcs. It is a path of the flow's unrolled DAG, so it may revisit a node.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from router.arrays import Bools, Floats, Ints, positions_of
from router.flow.search import END, rows_of, widened

Weights = dict[tuple[int, ...], float]
"""By path."""
WeightedWalks = Sequence[tuple[tuple[int, ...], float]]

PARTS = "weight", "anchor", "share", "announced", "drawn"
WEIGHT, ANCHOR, SHARE, ANNOUNCED, DRAWN = range(len(PARTS))
"""A walk's part in five mixtures: the learner's point; an earlier point that it is tied to; the
point as played, with no loops and no slivers; that as last published; and the one path drawn."""


class Mixtures(NamedTuple):
    """Its methods return new tables. A walk may be listed twice, and its parts then add up."""

    owners: Ints
    """Each walk's flow, rising."""
    rows: Ints
    parts: Floats

    @classmethod
    def blank(cls, owners: Ints, rows: Ints) -> "Mixtures":
        return cls(owners, rows, np.zeros((len(owners), len(PARTS))))

    @classmethod
    def listing(cls, points: Mapping[int, WeightedWalks], columns: list[int]) -> "Mixtures":
        """With the weights in each of these columns. The flows must be in order."""
        owners = np.array([flow for flow, point in points.items() for _ in point], np.int64)
        weighted = [each for point in points.values() for each in point]
        mixtures = cls.blank(owners, rows_of([walk for walk, _ in weighted]))
        mixtures.parts[:, columns] = np.array([weight for _, weight in weighted])[:, None]
        return mixtures

    @classmethod
    def joined(cls, pieces: Sequence["Mixtures"]) -> "Mixtures":
        """The pieces' owners may be in any order."""
        whole = pieces[0]
        if len(pieces) > 1:
            width = max(piece.rows.shape[1] for piece in pieces)
            padded = (piece._replace(rows=widened(piece.rows, width)) for piece in pieces)
            whole = cls(*map(np.concatenate, zip(*padded, strict=True)))
        return whole.take(whole.owners.argsort(kind="stable"))

    def take(self, positions: Ints) -> "Mixtures":
        return Mixtures._make(each.take(positions, axis=0) for each in self)

    def spans(self, flows: Ints) -> tuple[Ints, Ints]:
        """Where each flow's walks start and end."""
        return self.owners.searchsorted(flows), self.owners.searchsorted(flows, "right")

    def of(self, flows: Ints) -> "Mixtures":
        """The walks of these flows, which are sorted."""
        starts, ends = self.spans(flows)
        counts = ends - starts
        if (total := counts.sum()) == len(self.owners):
            return self
        return self.take(np.arange(total) + (ends - counts.cumsum()).repeat(counts))

    def replacing(self, flows: Ints, others: "Mixtures") -> "Mixtures":
        """With `others` in place of these flows' walks."""
        starts, ends = self.spans(flows)
        if (ends - starts).sum() == len(self.owners):
            return others
        return Mixtures.joined([self.take(positions_of(~np.isin(self.owners, flows))), others])

    def cleared(self, columns: list[int], where: Bools | slice = slice(None)) -> "Mixtures":
        parts = self.parts.copy()
        for column in columns:
            parts[where, column] = 0.0
        return self._replace(parts=parts)

    def totals(self, flows: Ints, figures: Floats | Bools) -> Floats:
        """Each flow's sum of a figure for each walk. `flows` are sorted, and own all the walks."""
        return np.asarray(np.bincount(flows.searchsorted(self.owners), figures, len(flows)), float)

    def drawn(self, flows: Ints) -> Ints:
        """A row for each of `flows`, which are sorted, and own all the walks."""
        rows, at = np.full((len(flows), self.rows.shape[1]), END), self.parts[:, DRAWN].nonzero()[0]
        rows[flows.searchsorted(self.owners[at])] = self.rows[at]
        return rows

    def weights(self, flows: Ints, column: int) -> list[Weights]:
        """One of the mixtures, for each of `flows`, which are sorted."""
        own = self.of(flows)
        owners, rows, parts = own.take(own.parts[:, column].nonzero()[0])
        # By columns, since a list for each walk would keep the garbage collector busy.
        padded, lengths = zip(*rows.T.tolist(), strict=True), hops_of(rows).tolist()
        walks = [walk[:length] for walk, length in zip(padded, lengths, strict=True)]
        weights, ends = parts[:, column].tolist(), owners.searchsorted(flows, "right").tolist()
        spans = (slice(*span) for span in pairwise([0, *ends]))
        return [dict(zip(walks[span], weights[span], strict=True)) for span in spans]


NO_MIXTURES = Mixtures.blank(np.empty(0, np.int64), np.empty((0, 1), np.int64))


@dataclass(frozen=True, eq=False)
class Shares(Mapping[int, Weights]):
    """What some flows play, by flow. One that has no path has no weights."""

    flows: Ints
    mixtures: Mixtures

    def __getitem__(self, flow: int) -> Weights:
        if flow not in self:
            raise KeyError(flow)
        return self.mixtures.weights(np.array([flow]), SHARE)[0]

    def __contains__(self, flow: object) -> bool:
        return flow in self._members

    def __iter__(self) -> Iterator[int]:
        yield from self.flows.tolist()

    def __len__(self) -> int:
        return len(self.flows)

    @cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(self)


def hops_of(rows: Ints) -> Ints:
    return np.asarray((rows != END).sum(axis=1))
