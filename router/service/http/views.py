"""The JSON behind the status page and the `status` and `explain` commands."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from heapq import nsmallest
from time import time

import msgspec
import numpy as np

from router.engine.explain import explain, link_reports
from router.engine.links.states import STATE_NAMES
from router.engine.routes.changes import OK
from router.errors import InputError, unknown
from router.protocol.names import NamedPath
from router.protocol.routes import RouteChange
from router.service.http.whatif import answer
from router.service.status import Status

DEFAULT_LIMIT = 100
NO_PATH = NamedPath([], [])

Query = Mapping[str, str]


def status(daemon: Status, query: Query) -> object:
    engine = daemon.engine
    comparable = np.isfinite(engine.delays_ms + engine.fewest_hop_delays_ms)
    return {
        "time": time(),
        "instance": daemon.shard.instance,
        "shard": str(daemon.shard),
        "connected": daemon.is_connected,
        "blind": engine.is_blind,
        "saving": daemon.storage.is_saving,
        "interval_seconds": engine.network.interval,
        "flows": engine.flows_by_state,
        "flows_over_bound": engine.flows_over_bound,
        "flows_unconfirmed": engine.flows_unconfirmed,
        "flows_on_last_resort": engine.flows_on_last_resort,
        "links": engine.links_by_state,
        "delay_ms": float(engine.delays_ms[comparable].sum()),
        "fewest_hop_ms": float(engine.fewest_hop_delays_ms[comparable].sum()),
        "measurements": daemon.accepted,
        "rejected": {reason: count for reason, count in daemon.rejected.items() if count},
        "unknown": daemon.unknown,
        "agents": daemon.agents(),
        "orders": [
            {"order": str(order.command), "until": order.until}
            for order in engine.prices.restrictions.in_force
        ],
        "reroutes": int(engine.moves.reroutes.sum()),
        "recent_reroutes": list(map(_reroute, reversed(engine.moves.recent()))),
    }


def flows(daemon: Status, query: Query) -> object:
    """Flows whose name holds `match`, those without a route first."""
    engine, wanted = daemon.engine, query.get("match", "").casefold()
    matching = [k for k, name in enumerate(engine.arcs.flow_names) if wanted in name.casefold()]
    is_routed = (engine.published.entries["state"] == OK).tolist()
    shown = nsmallest(_limit(query), matching, key=is_routed.__getitem__)
    return {"total": len(matching), "flows": engine.routes(np.array(shown, np.int64))}


def links(daemon: Status, query: Query) -> object:
    """Directed links, those in the worst state first, and then the lossiest."""
    engine = replace(daemon.engine, time=time())
    worst_first = np.lexsort((-engine.prices.estimates.conditions["loss"], -engine.prices.states))
    reports = link_reports(engine, worst_first[: _limit(query)].tolist())
    return {"total": len(engine.arcs), "links": reports}


def graph(daemon: Status, query: Query) -> object:
    """The whole network in columns, for drawing."""
    arcs, prices = daemon.engine.arcs, daemon.engine.prices
    return {
        "nodes": list(arcs.node_index),
        "drained_nodes": sorted(prices.restrictions.nodes),
        "src": arcs.tails.tolist(),
        "dst": arcs.heads.tolist(),
        "id": [key.id for key in arcs.keys],
        "state_names": STATE_NAMES,
        "state": prices.states.tolist(),
        "delay_ms": prices.estimates.conditions["delay_ms"].round(3).tolist(),
    }


def flow(daemon: Status, query: Query) -> object:
    engine, name = replace(daemon.engine, time=time()), query.get("name", "")
    if name not in engine.arcs.flow_index:
        if any(each.name == name for each in daemon.whole_network.flows):
            raise InputError(f"the flow {name!r} belongs to another shard")
        raise InputError(unknown("flow", name, engine.arcs.flow_index))
    history = daemon.chart(engine.arcs.flow_index[name])
    return {"explanation": explain(engine, name), "history": history}


def whatif(daemon: Status, query: Query) -> object:
    return answer(daemon, query, _limit(query))


def _reroute(move: RouteChange) -> dict[str, object]:
    paths = {"before": move.before or NO_PATH, "after": move.after or NO_PATH}
    return msgspec.structs.asdict(move) | paths | {"cause": move.cause, "as_of": move.time}


def _limit(query: Query) -> int:
    limit = query.get("limit", str(DEFAULT_LIMIT))
    if not (limit.isdecimal() and len(limit) < 10):
        raise InputError("limit must be a whole number")
    return int(limit)


VIEWS: dict[str, Callable[[Status, Query], object]] = {
    f"/api/{view.__name__}": view for view in (status, flows, links, graph, flow, whatif)
}
