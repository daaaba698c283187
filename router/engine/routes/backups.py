"""Each flow's backup: kept until it fails, could share less, or has become much worse than another.

A backup has only links that are steady and reporting, and a last resort only if it must.
"""

import numpy as np

from router.arrays import Bools, Floats, Ints, Records, positions_of
from router.columns import Columns
from router.engine.links.prices import Access, Prices
from router.engine.links.states import Rank
from router.engine.routes.chooser import Choices
from router.engine.routes.finder import PathFinder
from router.engine.saved import Renumbering, SavedPart
from router.flow.jit import kernel
from router.flow.search import END
from router.ranges import AmountOrInfinite

MUCH_WORSE = 1.5
"""A backup is replaced by one that shares no more, once it costs this many times as much."""
NOTABLY_WORSE, ROUNDS_TO_CONFIRM = 1.2, 5
"""It is looked at again when it has cost this many times more than at the last look, this long."""
ROUNDS_BETWEEN_LOOKS = 60
"""And this often in any case, since another may have become better."""


class Review(Columns):
    """For each flow."""

    cost_ms: AmountOrInfinite = 0.0
    """The backup's, at the last look."""
    rounds_since = 0
    rounds_worse = 0


class Backups:
    def __init__(self, finder: PathFinder) -> None:
        self._finder = finder
        self._reviews = Review.rows(len(finder.everyone))
        self._access_seen: Access | None = None
        """The least that has been allowed since all backups were last as good as can be."""

    def renew(self, choices: Choices, old: Ints, moved: Bools, prices: Prices) -> tuple[Ints, Ints]:
        """Given the chosen flows' backups, the positions of those to replace, and the new rows."""
        finder, flows, access = self._finder, choices.flows, _for_backups(prices.access)
        levels, ranks, _ = finder.appraise(flows, old, prices.levels, access)
        due = moved | ((ranks >= Rank.DRAINED_EXIT.value) & (old[:, 0] != END))
        wanted, shares = due, None
        if len(flows) == len(finder.everyone):
            if self._access_seen is None or access.allows_more_than(self._access_seen):
                shares = finder.shares(flows, choices.rows, old)
                wanted = wanted | (shares > 0)
            self._access_seen = access
        elif self._access_seen:
            self._access_seen = access.and_also(self._access_seen)
        if choices.is_round:
            wanted = wanted | _worth_a_look(self._reviews, levels, choices.found.best.costs)
        if not len(tried := positions_of(wanted)):
            return tried, old[tried]

        flows, rows, reach = flows[tried], choices.rows[tried], choices.found.reach
        new_shares, new = finder.backups(prices.costs, access, flows, rows, reach)
        new_levels, taken = finder.sums(flows, new, prices.levels), due[tried]
        if not taken.all():
            old_shares = finder.shares(flows, rows, old[tried]) if shares is None else shares[tried]
            surely = levels[tried] - 2 * finder.sums(flows, old[tried], prices.doubts)
            is_better = (
                (new_shares == old_shares) & (MUCH_WORSE * new_levels < surely) & (surely < np.inf)
            )
            taken = taken | (new_shares < old_shares) | (is_better & choices.is_round)
        reviews = self._reviews
        reviews["cost_ms"][flows] = np.where(taken, new_levels, levels[tried])
        reviews["rounds_since"][flows] = reviews["rounds_worse"][flows] = 0
        return tried[taken], new[taken]

    def save(self) -> SavedPart:
        return Review.save(self._reviews)

    def restore(self, saved: SavedPart, moved: Renumbering) -> None:
        Review.restore(self._reviews, saved, moved.unchanged_flows)


def _for_backups(access: Access) -> Access:
    if not access.has_fallbacks:
        return access
    is_fit = (access.ranks == 0) | (access.ranks == Rank.LAST_RESORT.value)
    return access.with_ranks(np.where(is_fit, access.ranks, Rank.NEVER.value))


@kernel
def _worth_a_look(reviews: Records, costs: Floats, least_costs: Floats) -> Bools:
    """No other backup can be cheaper than the cheapest path, which spares most flows the search."""
    wanted = np.zeros(len(reviews), np.bool_)
    for flow in range(len(reviews)):
        review = reviews[flow]
        is_worse = costs[flow] > NOTABLY_WORSE * review["cost_ms"]
        review["rounds_worse"] = (review["rounds_worse"] + 1) * is_worse
        review["rounds_since"] += 1
        is_time = review["rounds_since"] >= ROUNDS_BETWEEN_LOOKS and not is_worse
        is_dear = MUCH_WORSE * least_costs[flow] < costs[flow] < np.inf
        wanted[flow] = is_dear and (is_time or review["rounds_worse"] >= ROUNDS_TO_CONFIRM)
    return wanted
