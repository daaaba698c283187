# promtool test rules rules_test.yml
# In each case all is well for half an hour, and then it is not.
rule_files: [rules.yml]

tests:
  - name: RouterDown
    interval: 1m
    input_series:
      - {series: 'up{job="router"}', values: 1x30 0x30}
    alert_rule_test:
      - {alertname: RouterDown, eval_time: 30m, exp_alerts: []}
      - alertname: RouterDown
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: router, severity: critical}
            exp_annotations:
              summary: The router is not answering.
              action: "Subscribers keep its last routes, but nothing moves off a dead link. Read its log and restart it."

  - name: RouterBrokerLost
    interval: 1m
    input_series:
      - {series: 'router_broker_connected', values: 1x30 0x30}
    alert_rule_test:
      - {alertname: RouterBrokerLost, eval_time: 30m, exp_alerts: []}
      - alertname: RouterBrokerLost
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The router cannot reach its broker.
              action: "Check the broker, and the router's log for a refused password or certificate."

  - name: RouterBlind
    interval: 1m
    input_series:
      - {series: 'router_blind', values: 0x30 1x30}
    alert_rule_test:
      - {alertname: RouterBlind, eval_time: 30m, exp_alerts: []}
      - alertname: RouterBlind
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The probes of most sites are not reporting, so routes are held.
              action: "Check the probes and the broker's ACL. `router status` lists hosts that it does not know."

  - name: RouterNoRoute
    interval: 1m
    input_series:
      - {series: 'router_flows{state="no_route"}', values: 0x30 2x30}
      - {series: 'router_flows{state="ok"}', values: 5x60}
    alert_rule_test:
      - {alertname: RouterNoRoute, eval_time: 30m, exp_alerts: []}
      - alertname: RouterNoRoute
        eval_time: 60m
        exp_alerts:
          - exp_labels: {state: no_route, severity: critical}
            exp_annotations:
              summary: Some flows have no live path.
              action: "`router explain FLOW` names the links that are down or drained."

  - name: RouterOnLastResort
    interval: 1m
    input_series:
      - {series: 'router_flows_on_last_resort', values: 0x30 2x30}
    alert_rule_test:
      - {alertname: RouterOnLastResort, eval_time: 30m, exp_alerts: []}
      - alertname: RouterOnLastResort
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some flows are on a last resort.
              action: "`router status` marks them, and `router explain FLOW` names the links that are out or unsteady."

  - name: RouterUnconfirmedRoute
    interval: 1m
    input_series:
      - {series: 'router_flows_unconfirmed', values: 0x30 2x30}
    alert_rule_test:
      - {alertname: RouterUnconfirmedRoute, eval_time: 30m, exp_alerts: []}
      - alertname: RouterUnconfirmedRoute
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some flows are on a link that has fallen silent, for want of another.
              action: "`router status` lists the silent links. Restart their probes; until then a failure there goes unnoticed."

  - name: RouterChurn
    interval: 1m
    input_series:
      - {series: 'router_reroutes_by_reason_total{reason="faster"}', values: 0+10x30 400+100x30}
      - {series: 'router_reroutes_by_reason_total{reason="rebalanced"}', values: 0+100x60}
      - {series: 'router_flows{state="ok"}', values: 5x60}
      - {series: 'router_interval_seconds', values: 1x60}
    alert_rule_test:
      - {alertname: RouterChurn, eval_time: 30m, exp_alerts: []}
      - alertname: RouterChurn
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Flows change path more than once in ten rounds.
              action: "Find the cause under reroutes by reason. Drain a link that flaps, or raise `reroute_price`."

  - name: RouterRegretAboveBound
    interval: 1m
    input_series:
      - {series: 'router_flows_over_bound', values: 0x30 1x30}
    alert_rule_test:
      - {alertname: RouterRegretAboveBound, eval_time: 30m, exp_alerts: []}
      - alertname: RouterRegretAboveBound
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some flows have more regret than their learner promises.
              action: "Remove any `step` override. If more flows want guarding than there is room for, add shards. Otherwise report it as a bug."

  - name: RouterRoundsOverrunning
    interval: 1m
    input_series:
      - {series: 'router_round_overruns_total', values: 0+1x30 50+20x30}
      - {series: 'router_rounds_total', values: 0+60x60}
    alert_rule_test:
      - {alertname: RouterRoundsOverrunning, eval_time: 30m, exp_alerts: []}
      - alertname: RouterRoundsOverrunning
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over a tenth of rounds take longer than the interval.
              action: "See which phase is slow. Raise `interval`, lower `max_hops`, or add shards."

  - name: RouterInputRejected
    interval: 1m
    input_series:
      - {series: 'router_measurements_rejected_total{reason="late"}', values: 0+1x30 130+100x30}
      - {series: 'router_measurements_total', values: 0+600x60}
    alert_rule_test:
      - {alertname: RouterInputRejected, eval_time: 30m, exp_alerts: []}
      - alertname: RouterInputRejected
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over one input in twenty is being rejected.
              action: "The log gives an example of each reason, and `router status` lists unknown hosts."

  - name: RouterStateNotSaved
    interval: 1m
    input_series:
      - {series: 'router_state_ok', values: 1x30 0x30}
    alert_rule_test:
      - {alertname: RouterStateNotSaved, eval_time: 30m, exp_alerts: []}
      - alertname: RouterStateNotSaved
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The router cannot save its state.
              action: "Free some space in the state folder. Routing goes on, but a restart would lose recent learning."

  - name: RouterAgentMissing
    interval: 1m
    input_series:
      - {series: 'router_agents{state="missing"}', values: 0x30 1x30}
      - {series: 'router_agents{state="ok"}', values: 5x60}
    alert_rule_test:
      - {alertname: RouterAgentMissing, eval_time: 30m, exp_alerts: []}
      - alertname: RouterAgentMissing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {state: missing, severity: critical}
            exp_annotations:
              summary: Some nodes have no agent on the broker.
              action: "`router status` names them. Such a node is down, cut off from the broker, or forwarding with no failover. Read its agent's log, and check its password and the ACL."

  - name: RouterAgentBehind
    interval: 1m
    input_series:
      - {series: 'router_agents{state="behind"}', values: 0x30 1x30}
      - {series: 'router_agents{state="ok"}', values: 5x60}
    alert_rule_test:
      - {alertname: RouterAgentBehind, eval_time: 30m, exp_alerts: []}
      - alertname: RouterAgentBehind
        eval_time: 60m
        exp_alerts:
          - exp_labels: {state: behind, severity: warning}
            exp_annotations:
              summary: Some agents lack the latest network or routes.
              action: "`router status` says what each lacks. Check that the ACL lets the daemon write the network, and the agent read it and the routes."

  - name: RouterAgentOnFallback
    interval: 1m
    input_series:
      - {series: 'router_agents{state="fallback"}', values: 0x30 1x30}
      - {series: 'router_agents{state="ok"}', values: 5x60}
    alert_rule_test:
      - {alertname: RouterAgentOnFallback, eval_time: 30m, exp_alerts: []}
      - alertname: RouterAgentOnFallback
        eval_time: 60m
        exp_alerts:
          - exp_labels: {state: fallback, severity: warning}
            exp_annotations:
              summary: Some agents are not on the published routes.
              action: "`router status` names the flows. Compare `router explain FLOW` with the agent's `/api/agent`, and check that every node on the path has had an agent."

  - name: RouterAgentProblem
    interval: 1m
    input_series:
      - {series: 'router_agents_with_problems', values: 0x30 1x30}
      - {series: 'router_agents{state="ok"}', values: 5x60}
    alert_rule_test:
      - {alertname: RouterAgentProblem, eval_time: 30m, exp_alerts: []}
      - alertname: RouterAgentProblem
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some agents report a problem.
              action: "`router status` gives each one: a link or a network that was refused, a change that the kernel refused, or state that cannot be saved."
