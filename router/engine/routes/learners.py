"""The flows that have a learner of their own: split ones, guarded ones, and those that name one."""

from hashlib import sha256

import msgspec
import numpy as np

from router.arrays import Bools, Floats, Ints, positions_of
from router.columns import GONE
from router.engine.links.bills import Bill
from router.engine.links.prices import Prices
from router.engine.links.states import LinkState
from router.engine.regret import Score
from router.engine.routes.calm_paths import Held
from router.engine.routes.causes import CauseWriter
from router.engine.routes.finder import Found, PathFinder
from router.engine.routes.flow_learner import FlowLearner, Lesson, Room, SavedLearner, Weights
from router.engine.saved import Renumbering, SavedPart
from router.engine.stopwatch import Stopwatch
from router.errors import InputError, unknown
from router.flow.search import END, path_in, rows_of
from router.learners.auto.guard import Guard, watch
from router.network.arcs import Path
from router.network.model import LEARNER_NAMES
from router.protocol.routes import Reason

MAX_UNROLLED_EDGES = 20_000_000
MAX_GUARDED_EDGES = 2_000_000
USUAL_LAYERS = 3


class Learners:
    def __init__(self, finder: PathFinder, default: str, seed: int, stopwatch: Stopwatch) -> None:
        if default not in LEARNER_NAMES:
            raise InputError(unknown("learner", default, LEARNER_NAMES))
        self._finder, self._seed, self._stopwatch = finder, seed, stopwatch
        self._flows = flows = finder.arcs.network.flows
        self.names = tuple(flow.learner or default for flow in flows)
        self._is_auto = np.array([name == "auto" for name in self.names], np.bool_)
        self._guards = Guard.rows(len(flows))
        self.is_guarded: Bools = np.zeros(len(flows), np.bool_)
        own = [k for k, flow in enumerate(flows) if flow.mode == "split" or not self._is_auto[k]]
        if sum(map(self._unrolled_edges, own)) > MAX_UNROLLED_EDGES:
            raise InputError(
                f"{len(own):,} flows that are split or have a learner other than auto, over"
                f" {len(finder.arcs):,} directed links, pass the limit of {MAX_UNROLLED_EDGES:,}"
                " unrolled edges; use auto, lower max_hops, or divide the flows among shards"
            )
        self.by_flow = {flow: self._new_learner(flow) for flow in own}

    def after_round(
        self,
        calm: Held,
        found: Found,
        prices: Prices,
        bill: Bill,
        score: Score,
        writer: CauseWriter,
    ) -> None:
        """Step every learner, after handing over the flows whose guards have changed their mind."""
        paid = np.where(self._is_auto, score.paid, np.inf)
        watch(self._guards, score.regrets, paid, score.best)
        released = self._change_guards()
        if self.by_flow:
            flows, finder = np.array(list(self.by_flow)), self._finder
            leaders = finder.search(score.totals, prices.access, flows).best.rows
            good_paths = found.best.rows[flows], calm.rows[flows], leaders
            hops = np.max([(rows != END).sum(axis=1) for rows in good_paths], axis=0)
            means = score.totals / score.rounds if score.rounds else bill.taught
            fresh = prices.estimates.fresh
            by_class = zip(bill.taught, bill.latest, means, strict=True)
            lessons = [Lesson(costs, latest, fresh, mean) for costs, latest, mean in by_class]
            by_flow = [lessons[kind] for kind in finder.class_of[flows].tolist()]
            self._step(flows, flows, calm, prices, writer, hops.tolist(), by_flow)
        # An obstacle that moved the calm path in the same round has the better claim.
        if released := [flow for flow in released if writer.is_by_choice(flow)]:
            writer.because(released, Reason.UNGUARDED)

    def repair(self, flows: Ints, calm: Held, prices: Prices, writer: CauseWriter) -> None:
        """Move the weight of these flows, which are sorted, off what they may no longer use."""
        if self.by_flow and (own := sorted(self.by_flow.keys() & flows.tolist())):
            at = np.searchsorted(flows, own)
            self._step(flows[at], at, calm, prices, writer, [0] * len(own), [None] * len(own))

    def using(self, arcs: set[int]) -> list[int]:
        return [
            flow
            for flow, learner in self.by_flow.items()
            if not all(map(arcs.isdisjoint, (*learner.weights, *learner.announced)))
        ]

    def bounds(self) -> Floats:
        """On regret, apart from what the ledger has excused. NaN for a learner that has none."""
        bounds = np.where(self._is_auto, self._guards["allowance"] + self._guards["largest_gap"], 0)
        for flow, learner in self.by_flow.items():
            if learner.method != "auto":
                bound = learner.regret_bound()
                bounds[flow] += np.nan if bound is None else bound
        return bounds

    def adopt(self, flows: Ints, rows: Ints, weights: dict[int, Weights]) -> None:
        for flow, row in zip(flows.tolist(), rows, strict=True) if self.by_flow else ():
            if flow in self.by_flow:
                path = path_in(row)
                self.by_flow[flow].adopt(weights.get(flow, {path: 1.0} if path else {}), path)

    def save(self) -> SavedPart:
        learners = {flow: learner.save() for flow, learner in self.by_flow.items()}
        return {"guards": Guard.save(self._guards), "learners": learners}

    def restore(self, saved: SavedPart, moved: Renumbering) -> None:
        Guard.restore(self._guards, saved["guards"], moved.unchanged_flows)
        self._change_guards()
        for old_flow, state in msgspec.convert(saved["learners"], dict[int, SavedLearner]).items():
            flow = moved.flow(old_flow)
            if (
                moved.unchanged_flows[old_flow] != GONE
                and flow in self.by_flow
                and self.by_flow[flow].method == state.method
            ):
                self.by_flow[flow].restore(state, moved, old_flow)

    def _step(
        self,
        flows: Ints,
        at: Ints,
        calm: Held,
        prices: Prices,
        writer: CauseWriter,
        hops: list[int],
        lessons: list[Lesson] | list[None],
    ) -> None:
        """`at` is where `calm` and `writer` have these flows."""
        evictions: list[tuple[int, Path, Path]] = []
        redraws: list[tuple[int, Path, Path]] = []
        shifts: dict[Reason, list[int]] = {Reason.GUARDED: [], Reason.REBALANCED: []}
        columns = flows.tolist(), at.tolist(), calm.rows[at], calm.ranks[at].tolist(), hops, lessons
        for flow, position, row, rank, most_hops, lesson in zip(*columns, strict=True):
            learner = self.by_flow[flow]
            drawn, announced = learner.drawn, learner.announced
            path = path_in(row)
            is_shaky = rank and LinkState.HELD_BACK.code in prices.states[list(path)]
            room = Room(prices.access, rank, path if is_shaky else ())
            if evicted := learner.step(room, path, most_hops, lesson):
                evictions.append((position, evicted, path))
            elif drawn and learner.announced != announced:
                redraws.append((position, drawn, learner.drawn))
                if self.is_guarded[flow]:
                    shifts[Reason.GUARDED].append(position)
                elif max(len(announced), len(learner.announced)) > 1:
                    shifts[Reason.REBALANCED].append(position)
            elif not drawn and self.is_guarded[flow] and writer.is_by_choice(position):
                shifts[Reason.GUARDED].append(position)
        if redraws:
            writer.cheaper(*_as_arrays(redraws), np.full(len(redraws), np.nan))
        if evictions:
            writer.obstructed(*_as_arrays(evictions))
        for reason, positions in shifts.items():
            if positions:
                writer.because(positions, reason)

    def _change_guards(self) -> list[int]:
        """Hand flows to OGD, or take them back, as room allows. Returns those taken back."""
        guards, released = self._guards, []
        if not (changing := positions_of(guards["wanted"] != self.is_guarded).tolist()):
            return []
        guarded = positions_of(self.is_guarded).tolist()
        room = MAX_GUARDED_EDGES - sum(map(self._unrolled_edges, guarded))
        self.is_guarded = self.is_guarded.copy()
        for flow in changing:
            if self.is_guarded[flow]:
                self.is_guarded[flow], old = False, self.by_flow.pop(flow)
                released.append(flow)
                if self._flows[flow].mode == "split":
                    self.by_flow[flow] = old.successor("auto", {})
            elif room > 0:
                self.is_guarded[flow], room = True, room - self._unrolled_edges(flow)
                # Steps as small as the earlier spells had made them, so that it stays calm.
                spent = float(guards["guarded_rounds"][flow] * guards["scale"][flow] ** 2)
                old = self.by_flow.get(flow) or self._new_learner(flow)
                self.by_flow[flow] = old.successor("ogd", {"squared_norms": spent})
        return released

    def _unrolled_edges(self, flow: int) -> int:
        limit, arcs = self._flows[flow].max_hops, self._finder.arcs
        layers = min(limit, len(arcs.node_index)) - 2 if limit else USUAL_LAYERS
        return layers * len(arcs) if layers > 0 else len(arcs.node_index)

    def _new_learner(self, flow: int) -> FlowLearner:
        # Seeded by name, so that a flow draws the same on any shard.
        entropy = sha256(f"{self._seed}/{self._flows[flow].name}".encode()).digest()
        rng = np.random.default_rng(int.from_bytes(entropy[:16]))
        return FlowLearner(flow, self.names[flow], self._finder, rng, self._stopwatch)


def _as_arrays(moves: list[tuple[int, Path, Path]]) -> tuple[Ints, Ints, Ints]:
    positions, before, after = zip(*moves, strict=True)
    return np.array(positions), rows_of(before), rows_of(after)
