"""What the daemon tells its agents, and what it makes of their reports."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from router.engine.routes.changes import OK
from router.engine.snapshot import Snapshot
from router.protocol.agents import AgentReport, Constraint
from router.protocol.names import NamedLink
from router.protocol.wording import first_few

BEHIND_AFTER_SECONDS = 5.0
LONGEST_GRACE_SECONDS = 60.0
"""From an agent's last report, in case revisions come from a clock that runs ahead of this one."""
AgentState = Literal["ok", "fallback", "behind", "missing"]


class Reported(NamedTuple):
    report: AgentReport
    at: float


class AgentStatus(Struct):
    node: str
    state: AgentState
    detail: str
    problems: list[str]


def constraints_of(snapshot: Snapshot, now: float) -> list[Constraint]:
    arcs, restrictions = snapshot.arcs, snapshot.prices.restrictions
    constraints = [
        Constraint(node=order.command.node, flow=order.command.flow, until=order.until)
        for order in restrictions.in_force
        if order.command.node or order.command.flow
    ]
    for arc, order in restrictions.arcs.items():
        constraints.append(Constraint(link=NamedLink(*arcs.keys[arc]), until=order.until))
    return [
        each if each.until is None else replace(each, expires_in=each.until - now)
        for each in constraints
        if each.until is None or now < each.until
    ]


def judge_agents(
    snapshot: Snapshot, version: str, reports: Mapping[str, Reported], now: float
) -> list[AgentStatus]:
    """The worst first. A network where no agent has ever reported is taken to run none."""
    if not reports:
        return []
    entries = snapshot.published.entries
    routes = dict(
        zip(snapshot.arcs.flow_names, entries[["revision", "state"]].tolist(), strict=True)
    )
    judged = [
        _judge(node, reports.get(node), version, routes, now)
        for node in snapshot.network.agent_nodes
    ]
    return sorted(
        judged, key=lambda each: (-get_args(AgentState).index(each.state), not each.problems)
    )


def _judge(
    node: str,
    heard: Reported | None,
    version: str,
    routes: Mapping[str, tuple[int, int]],
    now: float,
) -> AgentStatus:
    if heard is None or heard.report.state == "offline":
        return AgentStatus(
            node, "missing", "it has gone offline" if heard else "it has never reported", []
        )
    report = heard.report
    flows = {name: each for name, each in report.flows.items() if name in routes}
    if report.network != version:
        return AgentStatus(node, "behind", "it has another version of the network", report.problems)
    # A revision is a time in milliseconds. An agent that keeps up reports each one within a second.
    latest = heard.at + LONGEST_GRACE_SECONDS
    outdated = [
        name
        for name, each in flows.items()
        if each.revision < routes[name][0]
        and now - min(routes[name][0] / 1000, latest) > BEHIND_AFTER_SECONDS
    ]
    if outdated:
        detail = f"it lacks the latest route of {first_few(outdated)}"
        return AgentStatus(node, "behind", detail, report.problems)
    own = [
        name
        for name, each in flows.items()
        if each.source != "route" and (each.paths or routes[name][1] == OK)
    ]
    if own:
        detail = f"it is not on the published route of {first_few(own)}"
        return AgentStatus(node, "fallback", detail, report.problems)
    return AgentStatus(node, "ok", "", report.problems)
