"""Which paths are live, and the best of them, by the link-state database at one moment."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from router.agent.core.linkstate import LinkState, LinkStateDatabase
from router.agent.core.numbers import copy_tag, exit_tag
from router.agent.core.site import Graph
from router.network.classes import TCP
from router.protocol.agents import Constraint
from router.protocol.config import FlowConfig
from router.protocol.features import Feature
from router.protocol.frames import NoticeField, copy_bytes, path_bytes
from router.protocol.measurements import UNSTEADY_LOSS
from router.protocol.names import LinkKey, NamedPath

Path = tuple[LinkKey, ...]


class PathRank(NamedTuple):
    """The lower is better, whatever the delays."""

    ends_at_drained_exit: bool
    last_resorts: int


BEST_RANK = PathRank(False, 0)


class _Reached(NamedTuple):
    last_resorts: int
    cost_ms: float
    path: Path


class PathFinder:
    """It shares its searches among the flows."""

    def __init__(
        self,
        node: str,
        graph: Graph,
        database: LinkStateDatabase,
        devices: Collection[LinkKey],
        constraints: Iterable[Constraint],
        now: float,
    ) -> None:
        self._node, self._graph, self._database = node, graph, database
        self._devices, self._now = devices, now
        self._drained_nodes = {each.node for each in constraints if each.node}
        self._drained_links = {each.link.key for each in constraints if each.link}
        self._searches: dict[object, dict[str, _Reached]] = {}

    def is_allowed(self, flow: FlowConfig, path: Path) -> bool:
        """By the configuration, whatever was published."""
        if not path or path[0].src != self._node or path[-1].dst not in flow.exits:
            return False
        passed = [hop.dst for hop in path[:-1]]
        return (
            len(path) <= flow.max_hops
            and passed == [hop.src for hop in path[1:]]
            and len({self._node, *passed, path[-1].dst}) == len(path) + 1
            and all(hop in self._graph.links and hop.id not in flow.avoid_links for hop in path)
            and all(self._may_pass(name, flow.impassable) for name in passed)
        )

    def is_live(self, flow: FlowConfig, path: Path) -> bool:
        return (
            self.is_allowed(flow, path)
            and all(map(self._is_open, path))
            and self.header(path) is not None
        )

    def is_steady(self, hop: LinkKey) -> bool:
        return self.state(hop).steady_at <= self._now and self.loss(hop) < UNSTEADY_LOSS

    def loss(self, hop: LinkKey) -> float:
        notice = self._database.said_by(hop)
        return notice.loss if notice else 0.0

    def state(self, live_hop: LinkKey) -> LinkState:
        link = self._database.link(live_hop)
        assert link, "a live hop has been announced"
        return link

    def rank(self, flow: FlowConfig, path: Path) -> PathRank:
        is_drained_exit = len(flow.exits) > 1 and path[-1].dst in self._drained_nodes
        return PathRank(is_drained_exit, sum(self._graph.links[hop].last_resort for hop in path))

    def cost_ms(self, live_path: Path) -> float:
        return sum(map(self._cost_ms, live_path))

    def delay_ms(self, live_path: Path) -> float:
        return sum(map(self._delay_ms, live_path))

    def is_costly(self, path: Path) -> bool:
        links = (self._graph.links[hop] for hop in path)
        return any(link.last_resort or link.is_metered for link in links)

    def header(self, path: Path) -> bytes | None:
        """What the packet carries. None if a label is not known, or they do not fit."""
        labels = self._labels(path)
        return None if labels is None else path_bytes(labels, exit_tag(path[-1].dst))

    def copy_headers(self, path: Path, copy: Path) -> tuple[bytes, bytes] | None:
        """For a packet that takes both. None unless they end at one node that can tell copies."""
        end = path[-1].dst
        if path == copy or copy[-1].dst != end:
            return None
        if not self._database.has_feature(copy[-1].reversed(), Feature.COPIES):
            return None
        first, second = (
            None if labels is None else copy_bytes(labels, copy_tag(end))
            for labels in (self._labels(path), self._labels(copy))
        )
        return (first, second) if first and second else None

    def best(self, flow: FlowConfig, exits: Collection[str], *, only_steady: bool) -> Path | None:
        """The best rank, then one of these exits, then the least cost."""
        terms = flow.impassable, flow.avoid_links, flow.max_hops, only_steady
        if terms not in self._searches:
            self._searches[terms] = self._search(flow, only_steady)
        reached = self._searches[terms]
        candidates = [
            reached[name].path
            for name in flow.exits
            if name in reached and reached[name].path and self.header(reached[name].path)
        ]
        return min(
            candidates,
            key=lambda path: (self.rank(flow, path), path[-1].dst not in exits, self.cost_ms(path)),
            default=None,
        )

    def _labels(self, path: Path) -> list[int] | None:
        labels = []
        for hop in path[1:]:
            notice = self._database.said_by(hop)
            if notice is None:
                return None
            labels.append(notice.label)
        return labels

    def _search(self, flow: FlowConfig, only_steady: bool) -> dict[str, _Reached]:
        """Bellman-Ford, which keeps to the limit on hops."""
        best = {self._node: _Reached(0, 0.0, ())}
        improved = best.copy()
        for _ in range(flow.max_hops):
            frontier, improved = improved, {}
            for name, so_far in frontier.items():
                if name != self._node and not self._may_pass(name, flow.impassable):
                    continue
                for hop in self._graph.leaving[name]:
                    if hop.id in flow.avoid_links or not self._is_open(hop):
                        continue
                    if only_steady and not self.is_steady(hop):
                        continue
                    last_resorts = so_far.last_resorts + self._graph.links[hop].last_resort
                    cost_ms = so_far.cost_ms + self._cost_ms(hop)
                    if hop.dst not in best or (last_resorts, cost_ms) < best[hop.dst][:2]:
                        reached = _Reached(last_resorts, cost_ms, (*so_far.path, hop))
                        best[hop.dst] = improved[hop.dst] = reached
            if not improved:
                break
        return best

    def _may_pass(self, name: str, impassable: Collection[str]) -> bool:
        return name not in impassable and name not in self._graph.no_transit

    def _is_open(self, hop: LinkKey) -> bool:
        if not self._database.is_up(hop) or hop in self._drained_links:
            return False
        if hop.src == self._node:
            return hop in self._devices
        notice = self._database.said_by(hop)
        if notice is None or notice.field(NoticeField.NO_TRANSIT) is not None:
            return False
        return hop.src not in self._drained_nodes

    def _cost_ms(self, hop: LinkKey) -> float:
        """A millisecond is added, so that of two paths with no delay the shorter wins."""
        delay_ms, loss = self._delay_ms(hop), self.loss(hop)
        loss_ms = 100 * loss / (1 - loss) * (TCP.loss_ms + TCP.loss_delays * delay_ms)
        return 1 + delay_ms + loss_ms + self._graph.links[hop].extra_ms

    def _delay_ms(self, hop: LinkKey) -> float:
        last_word = self.state(hop).last_word
        return last_word.delay_ms if last_word.is_up else 0


def named(path: Path) -> NamedPath:
    return NamedPath([path[0].src, *(hop.dst for hop in path)], [hop.id for hop in path])
