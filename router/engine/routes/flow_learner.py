"""A flow with a learner of its own: its DAG, its point as weighted paths, and the path drawn.

The DAG holds only the paths that the flow may take, and is rebuilt when those change or a faster
path needs more hops. What was learned is carried over in terms of paths and arcs, which mean the
same in any DAG. A reload and a restart carry it over in the same way.
"""

from collections import defaultdict
from copy import copy, deepcopy
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import ArrayLike

from router.arrays import Bools, Floats, Ints
from router.columns import GONE
from router.engine.links.prices import Access
from router.engine.routes.finder import PathFinder
from router.engine.saved import Renumbering
from router.engine.stopwatch import Stopwatch
from router.flow import FlowPolytope, LinearSet, redraw
from router.flow.search import rows_of
from router.learners import LEARNERS, Learner, Memory
from router.learners.auto.settle import Settling
from router.learners.costs import Delay
from router.learners.learner import SCALARS
from router.network.arcs import Path
from router.network.unroll import Unrolling, path_of, unroll
from router.ranges import COUNT, LARGEST_AMOUNT, MILLISECONDS, Range

Weights = dict[Path, float]
LEAST_WEIGHT = 1e-5
WEIGHT_ROUNDS_THAT_MATTER = 0.01
"""Weights are announced once the share that has moved, times the rounds since they last were,
reaches this: 1% at once, 0.1% after ten rounds. So they are neither chatty nor left stale."""
LEAST_SHIFT = 1e-4


class Room(NamedTuple):
    """The paths that a flow may take: those of this rank."""

    access: Access
    rank: int
    only: Path = ()
    """If given, just this one. Links that are held back are no place to experiment."""


class Lesson(NamedTuple):
    """One round, by arc."""

    costs: Floats
    latest: Floats
    fresh: Bools
    means: Floats
    """What to assume of the past of an arc that is new to the learner."""


class Carried(Struct, frozen=True):
    """A learner's `Memory`, apart from its point, in terms that outlast its DAG."""

    first_path: Path = ()
    mean_costs: dict[int, float] = field(default_factory=dict)
    scalars: dict[str, int | float] = field(default_factory=dict)
    hops: int = 0
    bound: float | None = 0.0
    """For the present DAG. Each change of DAG adds it to `earlier_bounds`."""
    earlier_bounds: float = 0.0


class SavedLearner(Struct):
    method: str
    carried: Carried
    weights: list[tuple[Path, float]]
    announced: list[tuple[Path, float]]
    drawn: Path
    generator: dict[str, str]
    """The numbers in the random generator's state, which are too large for MessagePack."""


class TimedPolytope(FlowPolytope):
    def __init__(self, dag: Unrolling, stopwatch: Stopwatch) -> None:
        super().__init__(dag.tails, dag.heads, dag.source, dag.sink)
        self._stopwatch = stopwatch

    def linear_step(self, costs: Floats) -> Floats:
        with self._stopwatch.phase("linear_step"):
            return super().linear_step(costs)

    def project(self, y: ArrayLike, start: ArrayLike | None = None) -> Floats:
        with self._stopwatch.phase("projection"):
            return super().project(y, start)


class Running(NamedTuple):
    dag: Unrolling
    polytope: FlowPolytope
    learner: Learner[LinearSet]


class FlowLearner:
    """Its weights are replaced and never changed, so they can be handed out."""

    def __init__(
        self,
        flow: int,
        method: str,
        finder: PathFinder,
        rng: np.random.Generator,
        stopwatch: Stopwatch,
    ) -> None:
        """`method` names a learner; here `auto` is the one for split traffic."""
        self.method = method
        self.weights: Weights = {}
        self.announced: Weights = {}
        """The weights as they are to be published."""
        self.drawn: Path = ()
        self._flow, self._finder, self._rng, self._stopwatch = flow, finder, rng, stopwatch
        self._settings = finder.arcs.network.flows[flow]
        self._rounds_unannounced = 0
        self._carried = Carried()
        self._running: Running | None = None
        self._checked_room: Room | None = None
        self._fitted_room: Room | None = None
        self._awaited: Ints = np.empty(0, np.int64)
        self._walks: list[Ints] = []
        self._paths: dict[bytes, Path] = {}

    def step(self, room: Room, fallback: Path, hops: int, lesson: Lesson | None) -> Path | None:
        """Keep to the room, and learn any lesson. Returns an announced path that had to go, if any.

        `fallback` is a path in the room, or empty if there is none, and takes the weight of those
        that are not. `hops` is the most that a good path needs.
        """
        drawn, evicted = self.drawn, self._keep_to(room, fallback)
        if lesson and fallback and not room.only and self._fit(room, fallback, hops, lesson.means):
            self._learn(lesson)
        self._rounds_unannounced += bool(lesson)
        shift = sum(max(0.0, w - self.weights.get(path, 0.0)) for path, w in self.announced.items())
        is_due = shift * max(1, self._rounds_unannounced) >= WEIGHT_ROUNDS_THAT_MATTER
        if evicted is not None or drawn != self.drawn or (shift > LEAST_SHIFT and is_due):
            self.announced, self._rounds_unannounced = self.weights, 0
        return evicted

    def regret_bound(self) -> float | None:
        bound = self._running.learner.regret_bound() if self._running else self._carried.bound
        return None if bound is None else self._carried.earlier_bounds + bound

    def successor(self, method: str, scalars: dict[str, int | float]) -> "FlowLearner":
        """Another learner, which starts from this one's point with only `scalars` for a memory."""
        heir = FlowLearner(self._flow, method, self._finder, self._rng, self._stopwatch)
        heir.weights, heir.announced, heir.drawn = self.weights, self.announced, self.drawn
        heir._carried = Carried(scalars=scalars)
        return heir

    def adopt(self, weights: Weights, drawn: Path) -> None:
        """Carry on from a point that was published before."""
        self._stop()
        self.weights, self.announced, self.drawn = weights, weights, drawn

    def save(self) -> SavedLearner:
        numbers = {name: str(n) for name, n in self._rng.bit_generator.state["state"].items()}
        weights, announced = list(self.weights.items()), list(self.announced.items())
        return SavedLearner(self.method, self._carry(), weights, announced, self.drawn, numbers)

    def restore(self, saved: SavedLearner, moved: Renumbering, flow: int) -> None:
        """`flow` is the number that it was saved under."""
        carried = saved.carried
        arcs = moved.arcs_of("mean_costs", list(carried.mean_costs))
        MILLISECONDS.check("mean_costs", list(carried.mean_costs.values()))
        figures = *carried.scalars.values(), carried.bound or 0, carried.earlier_bounds
        Range(0, LARGEST_AMOUNT).check("a learner's memory", [*map(float, figures)])
        COUNT.check("hops", carried.hops)
        means = dict(zip(arcs, carried.mean_costs.values(), strict=True))
        means.pop(GONE, None)
        self.adopt(moved.weights(flow, saved.weights), moved.path(flow, saved.drawn))
        self.announced = moved.weights(flow, saved.announced)
        self._carried = replace(
            carried, first_path=moved.path(flow, carried.first_path), mean_costs=means
        )
        generator = self._rng.bit_generator
        numbers = {name: int(number) for name, number in saved.generator.items()}
        generator.state = {**generator.state, "state": numbers}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy(self)
        twin._rng = deepcopy(self._rng)
        if self._running:
            learner = copy(self._running.learner)
            learner.memory = copy(learner.memory)
            twin._running = self._running._replace(learner=learner)
        return twin

    def _keep_to(self, room: Room, fallback: Path) -> Path | None:
        if room == self._checked_room:
            return None
        paths = list({**self.announced, **self.weights})
        ranks = self._finder.ranks_of(np.full(len(paths), self._flow), rows_of(paths), room.access)
        barred = {
            path
            for path, rank in zip(paths, ranks, strict=True)
            if rank != room.rank or not fallback
        }
        barred.update(path for path in paths if room.only not in ((), path))
        weights: Weights = defaultdict(float)
        for path, weight in (self.weights or {fallback: 1.0}).items():
            weights[fallback if path in barred else path] += weight
        weights.pop((), None)
        if weights != self.weights or (weights and self.drawn not in weights):
            self._stop()
            self._shift(dict(weights))
        self._checked_room = room
        return max(barred & self.announced.keys(), key=self.announced.__getitem__, default=None)

    def _fit(self, room: Room, fallback: Path, hops: int, means: Floats) -> bool:
        """Make the DAG match the room. False if no DAG of the room holds the fallback."""
        arcs, limit, known_hops = self._finder.arcs, self._settings.max_hops, self._carried.hops
        if room == self._fitted_room and hops <= known_hops:
            return True
        usable, exits = self._finder.ways_of_rank(self._flow, room.access, room.rank)
        if not (usable[list(fallback)].all() and arcs.heads[fallback[-1]] in exits):
            return False
        most_hops = min(arcs.network.hop_limit(self._settings), len(arcs.node_index) - 1)
        width = min(limit or (known_hops if hops <= known_hops else hops + 1), most_hops)
        src, is_limited = arcs.node_index[self._settings.src], most_hops < len(arcs.node_index) - 1
        dag = unroll(arcs, usable, src, exits, width, most_hops if is_limited else None)
        if not (self._running and np.array_equal(dag.keys, self._running.dag.keys)):
            self._start(dag, width, fallback, means)
        self._carried, self._fitted_room = replace(self._carried, hops=width), room
        return True

    def _learn(self, lesson: Lesson) -> None:
        assert self._running
        (dag, polytope, learner), costs = self._running, lesson.costs
        if self.method == "auto":
            # Split traffic must see what its last move did before it makes the next.
            self._awaited, costs = self._awaited[~lesson.fresh[self._awaited]], lesson.latest
            if len(self._awaited):
                return
        learner.learn(Delay(costs[dag.arcs]))
        if self.method == "auto":
            self._awaited = dag.arcs[learner.point >= LEAST_WEIGHT]
        with self._stopwatch.phase("decomposition"):
            parts = polytope.decompose(learner.point, prefer=self._walks)
            self._walks = [walk for walk, _ in parts]
            known, self._paths = self._paths, {}
            weights: Weights = defaultdict(float)
            for walk, weight in parts:
                if weight >= LEAST_WEIGHT:
                    key = walk.tobytes()
                    path = known.get(key) or path_of(dag.arcs[walk].tolist(), self._finder.arcs)
                    self._paths[key] = path
                    weights[path] += weight
            total = sum(weights.values())
            self._shift({path: weight / total for path, weight in weights.items()})

    def _carry(self) -> Carried:
        if not self._running:
            return self._carried
        dag, _, learner = self._running
        means = zip(dag.arcs.tolist(), learner.memory.mean_gradient.tolist(), strict=True)
        scalars, bound = learner.memory.scalars(), learner.regret_bound()
        return replace(self._carried, mean_costs=dict(means), scalars=scalars, bound=bound)

    def _stop(self) -> None:
        self._carried, self._running = self._carry(), None
        self._checked_room = self._fitted_room = None

    def _start(self, dag: Unrolling, width: int, fallback: Path, means: Floats) -> None:
        old = self._carry()
        if width != old.hops or old.mean_costs.keys() != set(dag.arcs.tolist()):
            old = replace(old, earlier_bounds=old.earlier_bounds + (old.bound or 0.0))
        self._carried = old = replace(old, first_path=old.first_path or fallback)
        means = means.copy()
        means[list(old.mean_costs)] = list(old.mean_costs.values())
        scalars: dict[str, Any] = {name: old.scalars[name] for name in old.scalars.keys() & SCALARS}
        points = (dag.point_of(each, fallback) for each in (self.weights, {old.first_path: 1.0}))
        memory = Memory(next(points), next(points), means[dag.arcs], **scalars)
        polytope = TimedPolytope(dag, self._stopwatch)
        make = Settling if self.method == "auto" else LEARNERS[self.method]
        self._running = Running(dag, polytope, make(polytope, memory, self._settings.step))
        self._walks = [walk for path in self.weights if (walk := dag.edges_of(path)) is not None]
        self._paths, self._awaited = {}, self._awaited[:0]

    def _shift(self, weights: Weights) -> None:
        drawn, before = None, Weights()
        if self.drawn and self.drawn in self.weights:
            drawn, before = self.drawn, self.weights
        self.drawn = redraw(drawn, before, weights, self._rng) if weights else ()
        self.weights = weights
