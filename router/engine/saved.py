"""A router's state as plain data, which a router for another network can take up.

Each part of the engine saves its own named values. Rows stand for the nodes, links and flows that
are listed here, and are matched by those keys, so this serves a reload as well as a restart.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct, json

from router.arrays import Bools, Floats, Ints
from router.columns import GONE
from router.flow.search import END
from router.network import Flow
from router.network.arcs import Arcs, Path
from router.network.classes import DEFAULT_CLASS
from router.protocol.names import LinkKey

SavedPart = dict[str, Any]


class Saved(Struct):
    nodes: list[str]
    links: list[LinkKey]
    flows: list[str]
    definitions: list[str]
    """For each flow. One whose definition has changed keeps its route, and learns afresh."""
    probe_arcs: np.ndarray
    parts: dict[str, SavedPart]

    def part(self, name: str) -> SavedPart:
        """Whatever it lacks reads as empty, so state from before it was added still opens."""
        return defaultdict(dict, self.parts.get(name, {}))

    def revisions(self) -> dict[str, int]:
        return dict(
            zip(self.flows, self.parts["routes"]["entries"]["revision"].tolist(), strict=True)
        )


def definition(flow: Flow, learner: str) -> str:
    """The settings that give meaning to what a flow has learned. Defaults are left out."""
    settings = {
        "src": flow.src,
        "dst": sorted(flow.exits),
        "mode": flow.mode,
        "learner": learner,
        "class": flow.traffic_class != DEFAULT_CLASS and flow.traffic_class,
        "max_hops": flow.max_hops,
        "avoid": sorted(flow.avoid),
        "avoid_links": sorted(flow.avoid_links),
    }
    given = {name: value for name, value in settings.items() if value}
    return json.encode(given, order="sorted").decode()


class Renumbering:
    """Where each saved node, arc, probe and flow is now, or `GONE`."""

    def __init__(self, saved: Saved, arcs: Arcs, definitions: Sequence[str]) -> None:
        self.saved_links, self.saved_flows = saved.links, saved.flows
        self.nodes = _positions(saved.nodes, arcs.node_index)
        self.arcs = _positions(saved.links, arcs.index)
        self.flows = _positions(saved.flows, arcs.flow_index)
        is_same = [
            flow != GONE and definitions[flow] == old
            for flow, old in zip(self.flows.tolist(), saved.definitions, strict=True)
        ]
        self.unchanged_flows = np.where(is_same, self.flows, GONE).astype(np.int64)
        further = self.arcs[saved.probe_arcs[len(saved.links) :]]
        is_kept = further != GONE
        self.probes = np.r_[self.arcs, np.where(is_kept, len(arcs) - 1 + is_kept.cumsum(), GONE)]
        self.further_probe_arcs: list[int] = further[is_kept].tolist()

    def path(self, path: Sequence[int]) -> Path:
        """Empty if one of its links is gone."""
        renumbered = tuple(self.arcs[list(path)].tolist())
        return () if GONE in renumbered else renumbered

    def rows(self, rows: Ints) -> tuple[Ints, Bools]:
        """As `path` for each row. Also says which have lost a link."""
        renumbered = np.where(rows == END, END, self.arcs[rows])
        is_broken = np.asarray(((renumbered == GONE) & (rows != END)).any(axis=1))
        renumbered[is_broken] = END
        return renumbered, is_broken

    def fill_by_class(self, table: Floats, classes: Sequence[str], saved: SavedPart) -> None:
        """Restore a table with a row for each class. A new class starts as another left off."""
        kept = self.arcs != GONE
        for row, name in zip(table, classes, strict=True) if saved else ():
            row[self.arcs[kept]] = saved.get(name, next(iter(saved.values())))[kept]


def _positions(saved: Sequence[Hashable], present: Mapping[Any, int]) -> Ints:
    return np.array([present.get(key, GONE) for key in saved], np.int64)
