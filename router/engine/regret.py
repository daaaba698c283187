"""Regret: the cost that each flow paid, less that of the best fixed path in hindsight.

Each round, a flow is charged what it paid and credited with the rise in the least total cost of
any path that it could use. While links stay up that adds up to the textbook figure. When the
usable links change, the least total is taken anew before the round, so the change itself counts
for nothing. A link that is out keeps adding its forecast, and a new one is taken to have always
been as it was first measured.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from router.arrays import Bools, Floats, Ints, Records
from router.columns import Columns, duplicate
from router.engine.links.bills import Bill
from router.engine.links.prices import Access, Prices
from router.engine.links.states import IS_ANSWERING, Rank
from router.engine.routes.finder import PathFinder, Paths
from router.engine.routes.flow_learner import Weights
from router.engine.saved import Renumbering, SavedPart
from router.flow.jit import kernel
from router.flow.search import END, rows_of, sums_along

RECENT_ROUNDS = 300
EXCUSED_DOUBTS = 3.0
"""`calm` does not move for a gain within the doubt of two paths' charges. That is at most this many
times the doubt of the path that it holds, and the guard must not count it."""


class Account(Columns):
    """For each flow, summed over its scored rounds."""

    rounds = 0
    paid_ms = 0.0
    """Delay alone. The rest are costs, with their charges."""
    regret_ms = 0.0
    realised_regret_ms = 0.0
    recent_regret_ms = 0.0
    gap_ms = 0.0
    saved_ms = 0.0
    excused_ms = 0.0
    """Regret that no learner was shown, and so is added to its bound."""


class Enrolment(Columns):
    """For each arc."""

    has_total = False


class Played(NamedTuple):
    """What every flow chose before a round's delays were known."""

    rows: Ints
    weights: dict[int, Weights]
    """For the flows with a learner."""
    pinned: frozenset[int]


class Score(NamedTuple):
    """A round, in the terms in which learners are taught."""

    paid: Floats
    """By each flow, or inf if it was not scored."""
    best: Floats
    regrets: Floats
    """So far, less what has been excused."""
    totals: Floats
    """Of each class and arc, over `rounds`."""
    rounds: int


class Terms(NamedTuple):
    """What holds for as long as flows may go the same ways."""

    access: Access
    fewest_hops: Paths
    least_totals: Floats


class Ledger:
    def __init__(self, finder: PathFinder, classes: Sequence[str]) -> None:
        self._finder, self._classes = finder, classes
        self._accounts = Account.rows(len(finder.everyone))
        self._enrolments = Enrolment.rows(len(finder.arcs))
        self._totals, self._rounds = np.zeros((len(classes), len(finder.arcs))), 0
        self._terms: Terms | None = None

    def accounts(self) -> Records:
        return duplicate(self._accounts)

    def fewest_hop_rows(self) -> Ints:
        empty = np.full((len(self._accounts), 1), END)
        return self._terms.fewest_hops.rows if self._terms else empty

    def score(self, played: Played, before: Access, prices: Prices, bill: Bill) -> Score:
        """Enter a round, for the flows that were on a path of their best rank throughout."""
        finder, everyone, accounts = self._finder, self._finder.everyone, self._accounts
        self._enrol(IS_ANSWERING[prices.estimates.conditions["state"]], bill.taught)
        paid = best = np.full(len(everyone), np.inf)
        access = prices.access
        if before != access:
            access = access.with_ranks(np.maximum(before.ranks, access.ranks))
        if self._rounds or before.ranks.min() < Rank.NEVER:
            terms = self._terms_for(access)
            self._totals, self._rounds = self._totals + bill.costs, self._rounds + 1
            self._terms = terms._replace(least_totals=finder.least_costs(self._totals, access))
            shares = _Shares(finder, played)
            scored = shares.all_have_ranks(terms.fewest_hops.ranks, access)
            scored[list(played.pinned)] = False
            realised = finder.sums(everyone, played.rows, bill.costs)
            expected = shares.mean(bill.costs, realised)
            taught = shares.mean(bill.taught) if bill.is_tamed else expected
            best = finder.least_costs(bill.costs, access)
            doubts = finder.sums(everyone, played.rows, prices.doubts)
            doubts[list(played.weights)] = 0.0
            delays = shares.mean(bill.delays[None].repeat(len(self._classes), axis=0))
            fewest_hops = finder.sums(everyone, terms.fewest_hops.rows, bill.costs)
            least_totals = terms.least_totals, self._terms.least_totals
            figures = delays, realised, expected, taught, best, doubts, fewest_hops
            _enter(accounts, scored, figures, least_totals)
            paid, best = np.where(scored, taught, np.inf), np.minimum(best, taught)
        regrets = accounts["regret_ms"] - accounts["excused_ms"]
        return Score(paid, best, regrets, self._totals, self._rounds)

    def save(self) -> SavedPart:
        return {
            "accounts": Account.save(self._accounts),
            "enrolments": Enrolment.save(self._enrolments),
            "totals": dict(zip(self._classes, self._totals, strict=True)),
            "rounds": self._rounds,
        }

    def restore(self, saved: SavedPart, moved: Renumbering) -> None:
        Account.restore(self._accounts, saved["accounts"], moved.unchanged_flows)
        Enrolment.restore(self._enrolments, saved["enrolments"], moved.arcs)
        moved.fill_by_class(self._totals, self._classes, saved["totals"])
        self._rounds = saved.get("rounds", 0)

    def _enrol(self, is_answering: Bools, costs: Floats) -> None:
        if (is_new := is_answering > self._enrolments["has_total"]).any():
            self._totals = np.where(is_new, costs * self._rounds, self._totals)
            self._enrolments["has_total"] |= is_new

    def _terms_for(self, access: Access) -> Terms:
        if self._terms and self._terms.access == access:
            return self._terms
        finder = self._finder
        fewest_hops = finder.search(np.ones_like(self._totals), access, finder.everyone).best
        return Terms(access, fewest_hops, finder.least_costs(self._totals, access))


class _Shares:
    """Every path that carries any of a flow, for taking means by weight."""

    def __init__(self, finder: PathFinder, played: Played) -> None:
        self._finder, self._played = finder, played
        spread = {flow: weights for flow, weights in played.weights.items() if len(weights) > 1}
        self._spread = list(spread)
        if spread:
            self._owners = np.repeat(self._spread, [len(weights) for weights in spread.values()])
            self._rows = rows_of([path for weights in spread.values() for path in weights])
            self._weights = np.array([w for weights in spread.values() for w in weights.values()])

    def mean(self, figures: Floats, along_drawn: Floats | None = None) -> Floats:
        finder = self._finder
        if along_drawn is None:
            along_drawn = sums_along(self._played.rows, finder.class_of, figures)
        if not self._spread:
            return along_drawn
        means, parts = along_drawn.copy(), finder.sums(self._owners, self._rows, figures)
        means[self._spread] = np.bincount(self._owners, parts * self._weights)[self._spread]
        return means

    def all_have_ranks(self, ranks: Ints, access: Access) -> Bools:
        finder = self._finder
        drawn = finder.ranks_of(finder.everyone, self._played.rows, access)
        agree: Bools = (drawn == ranks) & (ranks < Rank.NEVER.value)
        if self._spread:
            differ = finder.ranks_of(self._owners, self._rows, access) != ranks[self._owners]
            agree[self._owners[differ]] = False
        return agree


@kernel
def _enter(
    accounts: Records,
    scored: Bools,
    figures: tuple[Floats, ...],
    least_totals: tuple[Floats, Floats],
) -> None:
    delays, realised, expected, taught, best, doubts, fewest_hops = figures
    for flow in range(len(accounts)):
        account = accounts[flow]
        account["recent_regret_ms"] *= 1 - 1 / RECENT_ROUNDS
        if scored[flow]:
            rise, gap = least_totals[1][flow] - least_totals[0][flow], expected[flow] - best[flow]
            account["rounds"] += 1
            account["paid_ms"] += delays[flow]
            account["regret_ms"] += expected[flow] - rise
            account["recent_regret_ms"] += expected[flow] - rise
            account["realised_regret_ms"] += realised[flow] - rise
            account["gap_ms"] += gap
            account["saved_ms"] += fewest_hops[flow] - expected[flow]
            account["excused_ms"] += expected[flow] - taught[flow]
            account["excused_ms"] += min(max(gap, 0.0), EXCUSED_DOUBTS * doubts[flow])
