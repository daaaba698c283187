"""Shows a round to each flow's learner, and keeps what the learners remember apart from a point."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from router.arrays import Bools, Floats, Ints, Records, keys_among, positions_of
from router.engine.links.prices import Prices
from router.engine.links.round_costs import RoundCosts
from router.engine.regret import Score
from router.engine.routes.calm_paths import HeldPaths
from router.engine.routes.faults import Faults
from router.engine.routes.finder import RouteFinder
from router.engine.routes.flow_learner import FlowLearner, Scope
from router.engine.routes.means import MeanCosts, Means
from router.engine.routes.policies import Policies
from router.engine.routes.stretches import Stretches
from router.engine.stopwatch import Stopwatch
from router.flow.mixtures import WEIGHT, Mixtures, hops_of
from router.flow.ranked import BARRED
from router.flow.sampling import LEAST_SHARE
from router.learners import ofw, ogd
from router.learners.auto import guard, settle
from router.learners.batch import LearnerBatch, LearnerState
from router.network.budget import SHARING_LEARNERS

SETTLE, OFW, OGD = map(SHARING_LEARNERS.index, ("auto", "ofw", "ogd"))
GUARD, ALONE = len(SHARING_LEARNERS), len(SHARING_LEARNERS) + 1
"""The rules that flows learn by. One that is `ALONE` has a `FlowLearner`."""
SHOWN_IN_PATHS = 3.0
NEGLIGIBLE_MS = 1e-12
"""A lower cost is shown as 0. Steps go as one over the costs, and must stay finite."""


class Feedback(NamedTuple):
    """One round. `calm` and `is_echoing` are for every flow."""

    prices: Prices
    incurred: RoundCosts
    score: Score
    calm: HeldPaths
    is_echoing: Bools
    """The delay of its links is known to follow its moves."""


class Trainer:
    def __init__(
        self,
        finder: RouteFinder,
        names: Sequence[str],
        policies: Policies,
        faults: Faults,
        stopwatch: Stopwatch,
    ) -> None:
        self._finder, self._policies, self._faults, self._stopwatch = (
            finder,
            policies,
            faults,
            stopwatch,
        )
        rule_of = {name: rule for rule, name in enumerate(SHARING_LEARNERS)}
        self.rules = np.array([rule_of.get(name, ALONE) for name in names], np.int64)
        """For every flow, while it is not guarded."""
        self.memory = LearnerState.rows(len(names))
        self.stretches = Stretches(finder)
        self._means = Means(positions_of(self.rules == OFW), finder.class_of, len(finder.arcs))
        self._alone = {
            flow: FlowLearner(flow, names[flow], finder, stopwatch)
            for flow in positions_of(self.rules == ALONE).tolist()
        }

    def train(
        self,
        flows: Ints,
        points: Mixtures,
        hops: Ints,
        can_learn: Bools,
        feedback: Feedback,
        guards: Records,
    ) -> Mixtures:
        """`hops` is the most that a good path needs. A flow whose learner fails has no weights."""
        prices, incurred, score, _, _ = feedback = self._as_shown(feedback, points)
        self._open_round(flows, points, hops, feedback)
        costs = self._finder.sums(points.owners, points.rows, incurred.clipped)
        answered_for = points.totals(flows, points.parts[:, WEIGHT] * costs)

        rules = np.where(guards["wanted"][flows], GUARD, self.rules[flows])
        if (is_settling := rules == SETTLE).any():
            can_learn = can_learn & ~(is_settling & self._awaits_reports(flows, points, prices))
            self.memory["rounds_since_step"][flows[can_learn]] = 0
        pieces, learned = [], np.zeros(len(self.rules), np.bool_)
        for rule in set(rules[can_learn].tolist()):
            members = flows[can_learn & (rules == rule)]
            if rule == ALONE:
                trained, failed = self._train_alone(points, feedback, members)
            else:
                job = partial(self._train_batch, rule, points, feedback, guards)
                trained, failed = self._faults.apart(members, job)
            for piece in trained:
                learned[piece.owners] = True
            pieces += trained
            if len(failed):
                self.forget(failed, keep_bound=True)
                points = points.cleared([WEIGHT], np.isin(points.owners, failed))
        if not (has_learned := learned[flows]).all():
            pieces.append(points.of(flows[~has_learned]))

        # A theorem is about the learner's point. What else a flow paid is added to its bound.
        paid = score.paid[flows]
        at = positions_of(paid < np.inf)
        self.memory["bound"][flows[paid == np.inf]] *= 0  # Bounds are for scored rounds only.
        beyond = paid[at] - np.where(has_learned, answered_for, score.best[flows])[at]
        self.memory["added_bound"][flows[at]] += np.maximum(beyond, 0.0)
        return Mixtures.joined(pieces)

    def displace(self, flows: Ints) -> None:
        """These flows' points were moved for them."""
        self._close_bounds(flows)
        for flow in keys_among(self._alone, flows):
            self._alone[flow].restart(self._alone[flow].means())

    def cover(self, points: Mixtures) -> None:
        """Widen the DAGs to hold these walks, or a bound would take too small a diameter."""
        np.maximum.at(self.memory["hops"], points.owners, hops_of(points.rows))

    def forget(self, flows: Ints, *, keep_bound: bool = False) -> None:
        self._close_bounds(flows)
        blank = LearnerState.rows(len(flows))
        blank["draws"] = self.memory["draws"][flows]
        if keep_bound:
            blank["added_bound"] = self.memory["added_bound"][flows]
        self.memory[flows] = blank
        for flow in keys_among(self._alone, flows):
            self._alone[flow].restart(None)

    def pasts(self) -> list[MeanCosts]:
        alone = ((flow, learner.means()) for flow, learner in self._alone.items())
        own = [MeanCosts(np.array([flow]), 0, means) for flow, means in alone if means is not None]
        return self._means.pasts() + own

    def resume(self, pasts: list[MeanCosts]) -> None:
        self._means.resume([past for past in pasts if (self.rules[past.flows] == OFW).any()])
        for past in pasts:
            for flow in self._alone.keys() & past.flows.tolist():
                self._alone[flow].restart(past.means)

    def _as_shown(self, feedback: Feedback, points: Mixtures) -> Feedback:
        """A link's charges are shown only as far as it takes to keep every learner off it.

        Beyond that they would only loosen the bounds of flows that never use it. No path in use is
        changed, and others only become cheaper, so regret is no less on what is shown.
        """
        prices, incurred = feedback.prices, feedback.incurred
        in_use = points.take(positions_of(points.parts[:, WEIGHT] >= LEAST_SHARE))
        dearest = self._finder.sums(in_use.owners, in_use.rows, incurred.clipped).max(initial=0)
        enough = np.maximum(incurred.costs - prices.charges, SHOWN_IN_PATHS * (dearest or np.inf))
        clipped, latest = (
            costs * (costs >= NEGLIGIBLE_MS)
            for costs in (np.minimum(incurred.clipped, enough), incurred.latest)
        )
        return feedback._replace(incurred=incurred._replace(clipped=clipped, latest=latest))

    def _open_round(self, flows: Ints, points: Mixtures, hops: Ints, feedback: Feedback) -> None:
        """Widen the DAGs that need it, and close the bounds of all that have changed."""
        access, known = feedback.prices.access, self.memory["hops"][flows]
        widths = np.minimum(
            np.where(hops > known, hops + 1, known), self._policies.hop_limits[flows]
        )
        lengths, score = self.memory["stretch_rounds"][flows], feedback.score
        has_ended = self.stretches.ended(flows, lengths, points, access, score)
        self._close_bounds(flows[has_ended | (widths != known) | (score.paid[flows] == np.inf)])
        self._note_steps(flows, score.regrets)
        self.memory["hops"][flows] = widths
        self.memory["stretch_rounds"][flows] += 1
        if len(self._means.rows):
            self._means.add(feedback.incurred.clipped, _priors(feedback), access.ranks >= BARRED)

    def _note_steps(self, flows: Ints, regrets: Floats) -> None:
        """A reload may change a flow's `step`, and the old one may have had no bound at all."""
        memory, steps = self.memory, self._policies.steps[flows]
        if len(changed := flows[abs(memory["fixed_step"][flows] - steps) > 0]):
            self._close_bounds(changed)
            np.maximum.at(memory["added_bound"], changed, regrets[changed])
        memory["fixed_step"][flows] = steps

    def _close_bounds(self, flows: Ints) -> None:
        """A theorem is for a stretch of scored rounds on one set. Its end adds the bound so far."""
        self.memory["added_bound"][flows] += np.nan_to_num(self.memory["bound"][flows])
        self.memory["bound"][flows] *= 0
        self.memory["stretch_rounds"][flows] = 0

    def _awaits_reports(self, flows: Ints, points: Mixtures, prices: Prices) -> Bools:
        """Split traffic must see what its last move did before it makes the next."""
        unheard, since_step = (
            self.stretches.ages["rounds_unheard"],
            self.memory["rounds_since_step"],
        )
        unheard[:] = (unheard + 1) * ~prices.estimates.fresh
        since_step[flows] += 1
        is_stale = np.append(unheard, 0)[points.rows].max(axis=1) >= since_step[points.owners]
        return points.totals(flows, is_stale * points.parts[:, WEIGHT]) >= LEAST_SHARE

    def _train_batch(
        self, rule: int, points: Mixtures, feedback: Feedback, guards: Records, flows: Ints
    ) -> Mixtures:
        policies, memory = self._policies, self.memory.take(flows)
        queries = policies.queries(flows, feedback.calm.ranks[flows], memory["hops"].copy())
        costs = feedback.incurred.latest if rule == SETTLE else feedback.incurred.clipped
        layers = policies.layers(feedback.prices.access)
        batch = LearnerBatch(
            flows, points.of(flows), memory, policies.steps[flows], layers, queries, costs
        )
        with self._stopwatch.phase("linear_step" if rule == OFW else "projection"):
            if rule == OFW:
                batch.means = self._means.rows, self._means.row_of[flows]
                memory["bound"] = ofw.bound(ofw.learn(batch), batch.steps)
            elif rule == OGD:
                memory["bound"] = ogd.bound(ogd.learn(batch), batch.steps)
            elif rule == GUARD:
                guard.learn(batch, guards.take(flows), _loads_its_links(feedback, flows))
            else:
                settle.learn(batch)
        sums = memory["squared_norms"] + memory["mix_gap"] + memory["added_bound"]
        if not np.isfinite(sums.sum() + batch.points.parts.sum()):
            raise FloatingPointError("a weight or a sum is no longer finite")
        self.memory.put(flows, memory)
        return batch.points

    def _train_alone(
        self, points: Mixtures, feedback: Feedback, flows: Ints
    ) -> tuple[list[Mixtures], Ints]:
        """As `Faults.apart` returns."""
        calm, priors, moved, failed = feedback.calm, _priors(feedback), {}, []
        columns = flows.tolist(), self._finder.class_of[flows].tolist(), calm.ranks[flows].tolist()
        for flow, kind, rank in zip(*columns, strict=True):
            learner, row = self._alone[flow], self.memory[flow]
            scope = Scope(feedback.prices.access, rank, int(row["hops"]))
            try:
                if learner.fit(scope, points, row, calm.rows[flow], priors[kind]):
                    moved[flow] = learner.learn(feedback.incurred.clipped[kind], row)
            except Exception:
                self._faults.note(flow)
                failed.append(flow)
        others = points.of(np.array(list(moved), np.int64)).cleared([WEIGHT])
        return [others, Mixtures.listing(moved, [WEIGHT])], np.array(failed, np.int64)


def _loads_its_links(feedback: Feedback, flows: Ints) -> Bools:
    """Whether the delays are known to follow each flow's moves."""
    marks, loads = feedback.is_echoing[flows], feedback.prices.estimates.loads
    if loads:
        charges = np.append(loads.marginals_ms, 0.0)[feedback.calm.rows[flows]].sum(axis=1)
        marks |= (loads.moving_mbps[flows] > 0) & (charges > 0)
    return marks


def _priors(feedback: Feedback) -> Floats:
    """What to assume of the past of an arc that is new to a learner."""
    score = feedback.score
    return score.totals / score.rounds if score.rounds else feedback.incurred.clipped
