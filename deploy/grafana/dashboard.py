"""Prints dashboards/router.json. `make generate` writes it."""

from grafana_foundation_sdk.builders import (
    dashboard,
    nodegraph,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.builders.common import ReduceDataOptions, VizLegendOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import BigValueGraphMode, DataSourceRef
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from router.engine.links.states import STATE_NAMES

SOURCE = DataSourceRef(type_val="prometheus", uid="prometheus")
HERE = 'instance=~"$instance"'
FLOW = f'{HERE},flow=~"$flow"'
LINK_LEGEND = "{{src}} → {{dst}} {{link}}"


def rate(metric: str) -> str:
    return f"rate({metric}{{{HERE}}}[$__rate_interval])"


def p95(histogram: str, by: str = "") -> str:
    return f"histogram_quantile(0.95, sum by (le{by}) ({rate(f'{histogram}_bucket')}))"


def per_link(metric: str) -> str:
    """Every shard reports every link."""
    return f"max by (src, dst, link) ({metric}{{{HERE}}})"


def tile(
    title: str, query: str, unit: str = "short", bad_from: int = 0, words: tuple[str, ...] = ()
):
    steps = [model.Threshold(value=None, color="green")]
    steps += [model.Threshold(value=bad_from, color="red")] if bad_from else []
    return (
        stat.Panel()
        .title(title)
        .datasource(SOURCE)
        .span(3)
        .height(4)
        .unit(unit)
        .graph_mode(BigValueGraphMode.NONE)
        .reduce_options(ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .mappings(named_values(words))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def named_values(words: tuple[str, ...]) -> list[model.ValueMap]:
    names = {str(value): model.ValueMappingResult(text=word) for value, word in enumerate(words)}
    return [model.ValueMap(options=names)] if words else []


def chart(title: str, unit: str, queries: dict[str, str], span: int = 8):
    """`queries` maps each legend to its query."""
    panel = timeseries.Panel().title(title).datasource(SOURCE).span(span).height(8).unit(unit)
    for ref_id, (legend, query) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(legend))
    return panel.legend(VizLegendOptions().show_legend(True))


def instant_table(ref_id: str, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ref_id).expr(query).instant().format(PromQueryFormat.TABLE)


def transformation(name: str, **options: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(id_val=name, options=options)


def node_graph() -> nodegraph.Panel:
    query = f"round(1000 * {per_link('router_link_delay_seconds')}, 0.1)"
    for label, parts in (("source", '"src"'), ("target", '"dst"'), ("id", '"src", "dst", "link"')):
        query = f'label_join({query}, "{label}", "/", {parts})'
    # The panel looks for a field that is really named mainstat, which a rename does not give.
    as_mainstat = transformation(
        "calculateField",
        mode="reduceRow",
        alias="mainstat",
        reduce={"reducer": "lastNotNull", "include": ["Value"]},
    )
    panel = nodegraph.Panel().title("Links that are up, with delay in ms").datasource(SOURCE)
    return (
        panel.span(16)
        .height(12)
        .with_target(instant_table("edges", query))
        .with_transformation(as_mainstat)
    )


def link_states() -> table.Panel:
    return (
        table.Panel()
        .title("Link states, the worst first")
        .datasource(SOURCE)
        .span(8)
        .height(12)
        .with_target(instant_table("A", f"sort_desc({per_link('router_link_state')})"))
        .with_transformation(
            transformation(
                "organize", excludeByName={"Time": True}, renameByName={"Value": "state"}
            )
        )
        .override_by_name(
            "state", [model.DynamicConfigValue("mappings", named_values(STATE_NAMES))]
        )
    )


def variable(name: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .datasource(SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )


def rows() -> dict[str, list]:
    per_second = f"deriv(router_delay_saved_seconds{{{FLOW}}}[5m])"
    saved = f"sum({per_second} * on (job, instance) group_left router_interval_seconds)"
    return {
        "Overview": [
            tile(
                "Broker",
                f"1 - min(router_broker_connected{{{HERE}}})",
                "short",
                1,
                ("connected", "lost"),
            ),
            tile("Probes", f"max(router_blind{{{HERE}}})", "short", 1, ("reporting", "blind")),
            tile("Flows routed", f'sum(router_flows{{{HERE},state="ok"}})'),
            tile("Without a route", f'sum(router_flows{{{HERE},state="no_route"}})', bad_from=1),
            tile(
                "Links out",
                f'max(sum by (instance) (router_links{{{HERE},state=~"down|silent|held_back"}}))',
                bad_from=1,
            ),
            tile("Delay saved, all flows", saved, "s"),
            tile("Reroutes a minute", f"60 * sum(rate(router_reroutes_total{{{FLOW}}}[5m]))"),
            tile("Over their bound", f"sum(router_flows_over_bound{{{HERE}}})", bad_from=1),
        ],
        "Regret": [
            chart(
                "Regret against its bound",
                "s",
                {
                    "{{flow}}": f"router_regret_seconds{{{FLOW}}}",
                    "{{flow}} bound": f"router_regret_bound_seconds{{{FLOW}}}",
                },
            ),
            chart(
                "Realised regret", "s", {"{{flow}}": f"router_realised_regret_seconds{{{FLOW}}}"}
            ),
            chart("Recent regret", "s", {"{{flow}}": f"router_recent_regret_seconds{{{FLOW}}}"}),
        ],
        "Routes": [
            chart("Route delay", "s", {"{{flow}}": f"router_route_delay_seconds{{{FLOW}}}"}),
            chart(
                "Delay saved against the fewest-hop path, in all",
                "s",
                {"{{flow}}": f"router_delay_saved_seconds{{{FLOW}}}"},
            ),
            chart(
                "Reroutes a minute, by reason",
                "short",
                {"{{reason}}": f"60 * sum by (reason) ({rate('router_reroutes_by_reason_total')})"},
            ),
        ],
        "Links": [
            node_graph(),
            link_states(),
            *(
                chart(title, unit, {LINK_LEGEND: f"topk(20, {per_link(metric)})"})
                for title, unit, metric in (
                    ("Slowest links", "s", "router_link_delay_seconds"),
                    ("Lossiest links", "percentunit", "router_link_loss_ratio"),
                    ("Oldest reports", "s", "router_link_age_seconds"),
                )
            ),
        ],
        "Agents": [
            chart(
                "Agents in each state",
                "short",
                {
                    "{{state}}": f"max by (state) (router_agents{{{HERE}}})",
                    "with problems": f"max(router_agents_with_problems{{{HERE}}})",
                },
                24,
            ),
        ],
        "Timing and input": [
            chart(
                "Time in each phase, p95",
                "s",
                {"{{phase}}": p95("router_step_duration_seconds", ", phase")},
                6,
            ),
            chart(
                "Measurement to route, p95",
                "s",
                {"latency": p95("router_route_latency_seconds")},
                6,
            ),
            chart(
                "Measurements",
                "ops",
                {
                    "accepted": f"sum({rate('router_measurements_total')})",
                    "{{reason}}": f"sum by (reason) ({rate('router_measurements_rejected_total')})",
                },
                6,
            ),
            chart(
                "Queues",
                "short",
                {"{{queue}}": f"sum by (queue) (router_queued_messages{{{HERE}}})"},
                6,
            ),
        ],
    }


def generate() -> str:
    board = dashboard.Dashboard("Hindsight Router").uid("hindsight-router").tags(["routing"])
    board.refresh("10s").time("now-30m", "now")
    board.with_variable(variable("instance", "router_rounds_total"))
    board.with_variable(variable("flow", f"router_regret_seconds{{{HERE}}}"))
    for title, panels in rows().items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels, 1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


if __name__ == "__main__":
    print(generate(), end="")
