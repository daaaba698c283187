"""Which path each flow's packets take: the published one, unless the agent knows it to be dead."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from router.agent.site import Site
from router.agent.view import View
from router.network import Flow
from router.protocol.agents import Restraint, Source
from router.protocol.frames import DOWN, path_bytes
from router.protocol.names import LinkKey, NamedPath
from router.protocol.routes import Route

BUCKETS = 256
"""A split flow's connections are hashed into this many, and each goes to one path."""

Path = tuple[LinkKey, ...]
Rank = tuple[bool, int]
"""Whether it ends at a drained exit, and how many last resorts it has."""


class Choice(Struct, frozen=True):
    source: Source = "none"
    paths: tuple[Path, ...] = ()
    buckets: tuple[int, ...] = ()
    """Which of `paths` each bucket takes. Empty if there is only one."""

    @property
    def weights(self) -> dict[Path, float]:
        counts = Counter(self.buckets or [0] * BUCKETS)
        return {path: counts[k] / BUCKETS for k, path in enumerate(self.paths)}


class Heard(NamedTuple):
    route: Route
    at: float


class Planner:
    """For one moment. It shares its searches among the flows."""

    def __init__(
        self, site: Site, view: View, restraints: Iterable[Restraint], now: float, *, is_alone: bool
    ) -> None:
        """`restraints` are those in force. An agent is alone while it hears no daemon."""
        self._site, self._view, self._now, self._is_alone = site, view, now, is_alone
        listed = list(restraints)
        self._drained_nodes = {each.node for each in listed}
        self._drained_links = {each.link.key for each in listed if each.link}
        self._pinned = {each.flow for each in listed}
        self._searches: dict[object, dict[str, tuple[int, float, Path]]] = {}

    def choose(self, flow: Flow, heard: Heard | None, last: Choice) -> Choice:
        current = [path for path in last.paths if self._is_live(flow, path)]

        def is_ready(path: Path) -> bool:
            """A path that works is not left for one that has only just come back."""
            assert heard
            return self._is_live(flow, path) and (
                path in current
                or not current
                or all(self._is_steady(hop) or self._view.up_since(hop) < heard.at for hop in path)
            )

        if heard:
            route = heard.route
            parts = {
                tuple(part.hops()): part.weight for part in route.paths if 0 < part.weight <= 1
            }
            drawn = {tuple(NamedPath(route.path, route.links).hops()): 1.0}
            weights = parts if flow.mode == "split" and parts else drawn
            is_left_to_daemon = not self._is_alone or flow.name in self._pinned
            ready = {
                path: weight
                for path, weight in weights.items()
                if is_ready(path)
                and (is_left_to_daemon or not self._is_outranked(flow, path, current))
            }
            if ready:
                return _spread("route" if len(ready) == len(weights) else "backup", ready, last)
            backup = tuple(route.backup.hops()) if route.backup else ()
            if is_ready(backup) and not self._is_outranked(flow, backup, current):
                return Choice("backup", (backup,))
        if current and not self._is_outranked(flow, current[0], current):
            return Choice("fallback", (current[0],))
        exits = [path[-1].dst for path in last.paths]
        if found := self._best(flow, exits, only_steady=bool(current)):
            return Choice("fallback", (found,))
        if kept := {path: w for path, w in last.weights.items() if self._is_allowed(flow, path)}:
            return _spread("kept", kept, last)
        return Choice()

    def _is_allowed(self, flow: Flow, path: Path) -> bool:
        """By the network file, whatever was published."""
        if not path or not all(hop in self._site.links for hop in path):
            return False
        return self._site.network.objection(flow, named(path)) is None

    def _is_live(self, flow: Flow, path: Path) -> bool:
        return (
            self._is_allowed(flow, path)
            and all(map(self._is_open, path))
            and header_of(path, self._view) is not None
        )

    def _is_open(self, hop: LinkKey) -> bool:
        is_first = hop.src == self._site.node.name
        can_leave = is_first or (hop.src not in self._drained_nodes and self._view.said_of(hop))
        return bool(can_leave) and self._view.is_up(hop) and hop not in self._drained_links

    def _is_steady(self, hop: LinkKey) -> bool:
        return self._view.steady_at(hop) <= self._now

    def _rank(self, flow: Flow, path: Path) -> Rank:
        is_drained_exit = len(flow.exits) > 1 and path[-1].dst in self._drained_nodes
        return is_drained_exit, sum(self._site.links[hop].last_resort for hop in path)

    def _is_outranked(self, flow: Flow, path: Path, current: Sequence[Path]) -> bool:
        rank = self._rank(flow, path)
        best = self._best(flow, (), only_steady=path in current) if any(rank) else None
        return bool(best and self._rank(flow, best) < rank)

    def _best(self, flow: Flow, exits: Sequence[str], *, only_steady: bool) -> Path | None:
        """The best rank, then one of these exits, then the least delay that the notices show."""
        terms = flow.impassable, flow.avoid_links, self._site.network.hop_limit(flow), only_steady
        if terms not in self._searches:
            self._searches[terms] = self._search(*terms)
        found = (self._searches[terms].get(name) for name in flow.exits)
        ranked = [
            (self._rank(flow, path), path[-1].dst not in exits, cost, path)
            for _, cost, path in filter(None, found)
            if header_of(path, self._view) is not None
        ]
        return min(ranked, key=lambda each: each[:3])[3] if ranked else None

    def _search(
        self, impassable: frozenset[str], avoid_links: frozenset[str], hops: int, only_steady: bool
    ) -> dict[str, tuple[int, float, Path]]:
        """Bellman-Ford. For each node in reach: the last resorts, the cost and the path."""
        site, source = self._site, self._site.node.name
        best = improved = {source: (0, 0.0, Path())}
        for _ in range(hops):
            reached, improved = list(improved.items()), {}
            for name, (last_resorts, cost, path) in reached:
                if name != source and (name in impassable or not site.network.nodes[name].transit):
                    continue
                for hop in site.leaving[name]:
                    if hop.id in avoid_links or not self._is_open(hop):
                        continue
                    link, notice = site.links[hop], self._view.said_of(hop)
                    delay_ms = notice.delay_ms if notice and notice.delay_ms != DOWN else 0
                    rank = last_resorts + link.last_resort, cost + 1 + delay_ms + link.extra_ms
                    is_better = hop.dst not in best or rank < best[hop.dst][:2]
                    if is_better and (not only_steady or self._is_steady(hop)):
                        best[hop.dst] = improved[hop.dst] = *rank, (*path, hop)
        return best


def named(path: Path) -> NamedPath:
    return NamedPath([path[0].src, *(hop.dst for hop in path)], [hop.id for hop in path])


def header_of(path: Path, view: View) -> bytes | None:
    """The labels of the hops after the first. None if one is not known, or they do not fit."""
    notices = [view.said_of(hop) for hop in path[1:]]
    return path_bytes([each.label for each in notices if each]) if all(notices) else None


def _spread(source: Source, weights: Mapping[Path, float], last: Choice) -> Choice:
    """Share out the buckets by weight, moving as few as can be."""
    total, room, so_far = sum(weights.values()), Counter[Path](), 0.0
    for path in sorted(weights, key=repr):
        so_far += weights[path]
        room[path] = round(BUCKETS * so_far / total) - room.total()
    paths = tuple(+room)
    if len(paths) == 1:
        return Choice(source, paths)
    owners: list[Path | None] = []
    for before in last.buckets or [0] * BUCKETS:
        owners.append(path if last.paths and room[path := last.paths[before]] > 0 else None)
        room.subtract(filter(None, owners[-1:]))
    spare = room.elements()
    return Choice(source, paths, tuple(paths.index(owner or next(spare)) for owner in owners))
