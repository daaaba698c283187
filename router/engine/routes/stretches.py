"""When a change to the links ends the stretch of rounds that a learner's theorem is about.

A theorem is for a fixed set of paths. A link that comes or goes changes the set, but that matters
only if the flow's point or its best fixed path has that link. If neither does, the flow has been
playing on the set without it.
"""

from zlib import crc32

import numpy as np

from router.arrays import Bools, Ints
from router.columns import Columns
from router.engine.links.prices import Access
from router.engine.regret import Score
from router.engine.routes.finder import RouteFinder
from router.flow.mixtures import WEIGHT, Mixtures

NEVER_CHANGED = 2**60


class ArcAge(Columns):
    """For each arc, counted while some flow has a learner."""

    rounds_unheard = 0
    rounds_unchanged = NEVER_CHANGED


class Stretches:
    def __init__(self, finder: RouteFinder) -> None:
        self._finder, self.ages = finder, ArcAge.rows(len(finder.arcs))
        self.terms = 0
        """A checksum of where flows could go in the last round. No more of that is saved."""
        self._access: Access | None = None

    def ended(
        self, flows: Ints, lengths: Ints, points: Mixtures, access: Access, score: Score
    ) -> Bools:
        """Enter a round. `lengths` is how many rounds each flow's stretch has had before it."""
        arcs, ages, before = self._finder.arcs, self.ages["rounds_unchanged"], self._access
        ages += ages < NEVER_CHANGED
        if access != before:
            terms = crc32(
                access.ranks.tobytes() + access.closed.tobytes() + access.drained.tobytes()
            )
            is_unknown, self.terms, self._access = terms != self.terms, terms, access
            if before is None and is_unknown:
                return np.ones(len(flows), np.bool_)
            if before is not None:
                nodes = (access.closed != before.closed) | (access.drained != before.drained)
                ages[(access.ranks != before.ranks) | nodes[arcs.tails] | nodes[arcs.heads]] = 0
        has_ended: Bools = score.is_rebased[flows]
        if ages.min() < lengths.max():
            by_arc = np.append(ages, NEVER_CHANGED)
            leaders = self._finder.search(score.totals, access, flows).best.rows
            has_ended |= by_arc[leaders].min(axis=1) < lengths
            is_new = by_arc[points.rows].min(axis=1) < lengths[flows.searchsorted(points.owners)]
            has_ended |= points.totals(flows, is_new * points.parts[:, WEIGHT]) > 0
        return has_ended
