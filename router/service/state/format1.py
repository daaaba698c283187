"""Reading what release 0.1.0 stored. The result is today's state, and the next save writes it so.

Format 1 kept its arrays in lists, by position. Their records do name their fields.
"""

from ast import literal_eval
from typing import Any

import msgspec
import numpy as np

from router.columns import SavedColumns
from router.engine.links.estimates import Outage
from router.engine.links.outages import OUTAGES_KEPT
from router.engine.routes import saved_learners
from router.engine.routes.means import MeanCosts
from router.engine.saved import Saved, SavedPart, definition
from router.flow.mixtures import ANCHOR, ANNOUNCED, DRAWN, NO_MIXTURES, SHARE, WEIGHT, Mixtures
from router.flow.search import rows_of
from router.learners.batch import LearnerState
from router.network import Flow
from router.protocol.names import LinkKey, NamedLink, NamedPath
from router.protocol.routes import Route

STATES = ("UNMEASURED", "UP", "SILENT", "DOWN", "HELD_BACK")
"""By their codes then. Being held back was a timer on a link that was up."""
STRIKE_HALF_LIFE_IN_PERIODS = 200
REASONS = (
    *("waiting", "first", "restored", "faster", "rebalanced", "guarded", "backup", "pinned"),
    *("unpinned", "reloaded", "drained", "link_flapping", "link_silent", "link_down"),
)


def outages_from(dead_links: bytes) -> list[Outage]:
    dead = msgspec.json.decode(dead_links, type=list[tuple[LinkKey, bool]])
    return [Outage(NamedLink(*link), "DOWN", has_own_probe) for link, has_own_probe in dead]


def saved_from(old: dict[str, Any]) -> Saved:
    (rhythms,), (health, clocks, tracks, totals) = old["node_arrays"], old["link_arrays"]
    accounts, patience, guards, reroutes = old["flow_arrays"]
    links = [LinkKey(*link) for link in old["links"]]
    names, definitions = [], []
    for name, src, dst, mode, learner, (max_hops, avoid) in map(literal_eval, old["flows"]):
        flow = Flow(name, src, dst, mode=mode, max_hops=max_hops, avoid=frozenset(avoid))
        names.append(name)
        definitions.append(definition(flow, learner))
    routes = msgspec.convert(old["routes"], list[Route])
    table = _table(routes, links)
    errors = old["errors"]
    parts: dict[str, SavedPart] = {
        "probes": {**_probes(health, clocks), "newest_time": old["newest_time"]},
        "links": {
            **_links(health),
            "tracks": _columns(tracks),
            "rhythms": _columns(rhythms),
            "regressions": {
                "moments": old["moments"],
                "error": errors[:, 0],
                "level_error": errors[:, 1],
            },
        },
        "orders": {"orders": old["orders"]},
        # No peaks were kept, and its learners were shown every delay in full.
        "bills": {"peaks": {"default": np.full(len(links), health["delay_ms"].max())}},
        "regret": {
            "accounts": _columns(accounts),
            "enrolments": {"has_total": ~np.isnan(totals)},
            "totals": {"default": np.nan_to_num(totals)},
            "rounds": old["rounds"],
        },
        "choices": {
            "rows": old["calm_rows"],
            "patience": _columns(patience),
            "guards": _columns(guards),
            "learners": _learners(old["mixtures"], table, guards["wanted"], len(links)),
            "pinned": [
                names.index(order["command"]["flow"])
                for order in old["orders"]
                if order["command"]["action"] == "pin" and order["command"]["flow"] in names
            ],
        },
        "routes": table,
        "moves": {
            "counts": {"reroutes": reroutes},
            "by_reason": dict(zip(REASONS, old["reroutes_by_reason"].tolist(), strict=True)),
        },
    }
    return Saved(old["nodes"], links, names, definitions, np.arange(len(links)), parts)


def _columns(records: np.ndarray) -> SavedColumns:
    return {name: records[name] for name in records.dtype.names or ()}


def _named(field: str, names: list[str]) -> SavedColumns:
    """A column of an enum's members, as `Columns.save` writes one."""
    listed, codes = np.unique(np.array(names, str), return_inverse=True)
    return {field: codes, f"{field}.names": listed}


def _probes(health: np.ndarray, clocks: np.ndarray) -> SavedPart:
    is_own = health["has_own_probe"]
    cadences = _columns(health) | {"reports": np.where(is_own, np.maximum(health["reports"], 1), 0)}
    cadences["is_current"] = cadences["is_on_time"] = is_own & (
        health["status"] != STATES.index("SILENT")
    )
    return {
        "cadences": cadences,
        "gaps": {"seconds": health["gaps_seconds"]},
        "clocks": dict(zip(("stamp", "lag_seconds", "delay_ms"), clocks.T, strict=True)),
    }


def _links(health: np.ndarray) -> SavedPart:
    is_held = (health["status"] == STATES.index("UP")) & (health["hold_seconds"] > 0)
    states = np.where(is_held, STATES.index("HELD_BACK"), health["status"])
    has_reported, periods = health["reports"] > 0, health["period_seconds"]
    # Only a fading count of outages was kept, so they are spread over the time that it covered.
    earlier = np.arange(OUTAGES_KEPT)
    began = (
        -earlier
        * STRIKE_HALF_LIFE_IN_PERIODS
        * (periods / np.maximum(health["strikes"], 1))[:, None]
    )
    began[earlier >= health["strikes"].round()[:, None]] = -np.inf
    return {
        "conditions": {
            "state": states,
            "state.names": np.array(STATES),
            "is_borrowed": ~health["has_own_probe"],
            "reported_at": np.where(has_reported, health["reported_at"], np.nan),
            "period_seconds": periods,
            "delay_ms": health["delay_ms"],
            "latest_loss": health["loss"],
        },
        "views": {
            "delay_ms": np.where(
                has_reported & health["has_own_probe"], health["delay_ms"], np.nan
            ),
            "loss": health["loss"],
            "has_failed": health["has_own_probe"] & (states == STATES.index("DOWN")),
        },
        "outages": {"began": began, "hold_seconds": health["hold_seconds"]},
    }


def _table(routes: list[Route], links: list[LinkKey]) -> SavedPart:
    arc_of = {link: arc for arc, link in enumerate(links)}

    def arcs(way: NamedPath | Route | None) -> tuple[int, ...]:
        return tuple(arc_of[hop] for hop in NamedPath(way.path, way.links).hops()) if way else ()

    return {
        "entries": {
            **_named("state", [route.state.name for route in routes]),
            **_named("reason", [route.reason.name for route in routes]),
            "revision": np.array([route.revision for route in routes], np.int64),
            "as_of": np.array([route.as_of for route in routes], np.float64),
            "delay_ms": np.array([route.delay_ms or 0.0 for route in routes]),
        },
        "rows": rows_of([arcs(route) for route in routes]),
        "backup_rows": rows_of([arcs(route.backup) for route in routes]),
        "weights": {
            flow: [(arcs(part), part.weight) for part in route.paths]
            for flow, route in enumerate(routes)
            if len(route.paths) > 1
        },
    }


def _learners(
    mixtures: dict[int, Any], table: SavedPart, is_guarded: np.ndarray, arcs: int
) -> SavedPart:
    flows, pasts = sorted(mixtures), []
    memory, points = LearnerState.rows(len(flows)), [NO_MIXTURES]
    for flow, row in zip(flows, memory, strict=True):
        method, carried = mixtures[flow]["method"], mixtures[flow]["carried"]
        for name in ("rounds", "largest_norm", "squared_norms", "hops"):
            row[name] = carried[name]
        row["mix_gap" if method == "hedge" else "relative_step"] = carried["tuning"]
        if method != "auto":
            row["bound"] = np.nan if carried["bound"] is None else carried["bound"]
            row["added_bound"] = carried["earlier_bounds"]
        if is_guarded[flow]:
            row["mix_gap"] = row["bound"] / 2
        means = np.full(arcs, np.nan)
        means[list(carried["mean_costs"])] = list(carried["mean_costs"].values())
        pasts.append(MeanCosts(np.array([flow]), carried["rounds"], means))
        points.append(_point(mixtures[flow], table, flow))
    return saved_learners.save(np.array(flows, np.int64), memory, Mixtures.joined(points), pasts, 0)


def _point(mixture: dict[str, Any], table: SavedPart, flow: int) -> Mixtures:
    weights = {tuple(path): weight for path, weight in mixture["weights"]}
    drawn = tuple(arc for arc in table["rows"][flow].tolist() if arc >= 0)
    is_followed = drawn in weights  # A pinned flow's route is not its draw.
    first = tuple(mixture["carried"]["first_path"])
    columns = {
        WEIGHT: weights,
        ANCHOR: {first: 1.0} if first and mixture["method"] != "auto" else weights,
        SHARE: weights,
        ANNOUNCED: dict(table["weights"].get(flow, [(drawn, 1.0)])) if is_followed else weights,
        DRAWN: {drawn: 1.0} if is_followed else {},
    }
    paths = list({path: None for each in columns.values() for path in each})
    point = Mixtures.blank(np.full(len(paths), flow), rows_of(paths))
    for column, each in columns.items():
        point.parts[:, column] = [each.get(path, 0.0) for path in paths]
    return point
