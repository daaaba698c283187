// Polls the JSON API and fills in the page. The selected flow is kept in the URL.

import { drawChart } from "./chart.js";
import { byId, clock, duration, html, key } from "./dom.js";
import { drawMap } from "./map.js";

const POLL_MS = 1500;
const FLOWS_SHOWN = 100;
const PATHS_SHOWN = 5;

const count = (number) => number.toLocaleString("en");
const total = (counts) => Object.values(counts).reduce((sum, each) => sum + each, 0);
const words = (name) => name.replaceAll("_", " ");
const pill = (name) => html("span", { class: `pill ${name}` }, words(name));
const listed = (counts, except) =>
  Object.entries(counts).filter(([name, n]) => n && name !== except).map(([name, n]) => `${count(n)} ${words(name)}`).join(", ");
const way = ({ path, links }) =>
  path.map((node, hop) => (hop && links[hop - 1] ? `${node} [${links[hop - 1]}]` : node)).join(" → ");
const selectedFlow = () => new URLSearchParams(location.hash.slice(1)).get("flow");

async function get(view, query = {}) {
  const response = await fetch(`api/${view}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(15000) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function showVerdict(tone, text) {
  Object.assign(byId("verdict"), { className: `pill ${tone}`, textContent: text });
}

function showStatus(status) {
  const { flows, links } = status;
  const dead = links.down + links.silent + links.held_back;
  const ailing = status.agents.filter(({ state, problems }) => state !== "ok" || problems.length);
  const troubles = [
    [!status.connected, "bad", "No broker"],
    [flows.no_route, "bad", `${count(flows.no_route)} without a route`],
    [status.blind && flows.ok, "bad", "Blind: routes are held"],
    [ailing.length, "warn", `${count(ailing.length)} ${ailing.length > 1 ? "agents need" : "agent needs"} attention`],
    [status.flows_on_last_resort, "warn", `${count(status.flows_on_last_resort)} on a last resort`],
    [status.flows_unconfirmed, "warn", `${count(status.flows_unconfirmed)} unconfirmed`],
    [flows.waiting, "warn", "Waiting for measurements"],
    [!status.saving, "warn", "Cannot save state"],
    [status.flows_over_bound, "warn", "Regret above its bound"],
    [dead, "warn", "Routing around failures"],
  ].filter(([present]) => present);
  showVerdict(...(troubles[0]?.slice(1) ?? ["good", "Healthy"]));
  byId("instance").textContent = `${status.instance} · rounds of ${status.interval_seconds} s`;

  const notice = (tone, text) => html("li", { class: tone }, text);
  byId("notices").replaceChildren(
    ...ailing.slice(0, 10).map(({ node, state, detail, problems }) =>
      notice(state === "missing" ? "bad" : "warn", `Agent ${node}: ${[...(detail ? [`${state}, ${detail}`] : []), ...problems].join("; ")}`)),
    ...status.orders.slice(0, 10).map(({ order, until }) => notice("drained", `In force: ${order}${until ? `, until ${clock(until)}` : ""}`)),
    ...Object.entries(status.unknown).slice(-3).map(([problem, n]) => notice("warn", `${count(n)} measurements ignored: ${problem}`)),
  );

  const saved = status.fewest_hop_ms ? 1 - status.delay_ms / status.fewest_hop_ms : null;
  const tile = (title, value, detail, tone = "") =>
    html("div", { class: `card ${tone}` }, html("span", { class: "faint" }, title), html("strong", {}, value), html("span", { class: "faint" }, detail));
  byId("tiles").replaceChildren(
    tile("Flows routed", `${count(flows.ok)} / ${count(total(flows))}`, listed(flows, "ok") || "all have a live path", flows.no_route ? "bad" : ""),
    tile("Link directions up", `${count(links.up)} / ${count(total(links))}`, listed(links, "up") || "all are reporting", dead ? "warn" : ""),
    ...(status.agents.length ? [tile("Agents in step", `${count(status.agents.length - ailing.length)} / ${count(status.agents.length)}`, ailing.length ? "see above" : "all on the published routes", ailing.length ? "warn" : "")] : []),
    tile("Delay saved now", saved === null ? "–" : `${(100 * saved).toFixed(1)}%`, "against fewest-hop paths", saved > 0 ? "good" : ""),
    tile("Reroutes", count(status.reroutes), "of all flows, in all"),
    tile("Measurements", count(status.measurements), `${count(total(status.rejected))} rejected`),
  );

  const reroutes = status.recent_reroutes.map(({ flow, before, after, reason, cause, as_of }) =>
    html("li", { title: cause },
      html("time", { class: "faint" }, as_of ? clock(as_of) : ""),
      html("b", {}, flow), " ", pill(reason),
      html("small", {}, way(after) || "no route"),
      html("small", { class: "faint" }, `was ${way(before)}`)));
  byId("reroutes").replaceChildren(...(reroutes.length ? reroutes : [html("li", { class: "faint" }, "None yet.")]));
}

function showFlows({ total, flows }, selected) {
  const list = byId("flow-list");
  // Buttons are reused, so that a refresh takes neither the focus nor a click in progress.
  while (list.children.length > flows.length) list.lastChild.remove();
  flows.forEach((route, position) => {
    const button = list.children[position] ?? list.appendChild(html("button"));
    button.value = route.flow;
    button.setAttribute("aria-pressed", route.flow === selected);
    button.replaceChildren(
      html("b", {}, route.flow),
      route.state === "ok" ? html("span", {}, duration(route.delay_ms)) : pill(route.state),
      html("small", { class: "faint" }, way(route)));
  });
  byId("flow-count").textContent =
    total > flows.length ? `${flows.length} of ${count(total)}; search to narrow them` : total ? "" : "No flow matches.";
}

function showFlow({ explanation: story, history }) {
  const sentence = (text) => html("p", {}, `${text}.`);
  const table = (title, rows) =>
    [html("h3", {}, title), html("table", {}, ...rows.map((cells) => html("tr", {}, ...cells.map((cell) => html("td", {}, cell)))))];
  const hops = (title, report) =>
    report ? table(`${title}, forecast ${duration(report.forecast_ms)}`, report.hops.map((hop) => [
      way({ path: [hop.src, hop.dst], links: [hop.link] }),
      duration(hop.forecast_ms),
      html("span", { class: "faint" }, hop.age_seconds === null ? "not yet reported" : `${hop.age_seconds} s old`),
    ])) : [];
  const { paths, flow } = story.route;
  byId("why-title").replaceChildren(`Why: ${flow}`, html("span", { class: "faint" }, `${story.learner}, ${story.mode}`));
  byId("why").replaceChildren(
    sentence(`Last change: ${story.cause}`),
    ...story.staying.map((note) => sentence(`Now: ${note}`)),
    ...(paths.length > 1 ? table("Weights", paths.slice(0, PATHS_SHOWN).map((part) => [way(part), `${(100 * part.weight).toFixed(1)}%`])) : []),
    ...hops("Path", story.chosen),
    ...hops("Runner-up", story.runner_up));
  drawChart(byId("delay-chart"), byId("delay-key"), history.time, [
    { tone: "primary", label: "route", values: history.delay_ms },
    { tone: "", label: "fewest hops", values: history.fewest_hop_ms },
  ]);
  drawChart(byId("regret-chart"), byId("regret-key"), history.time, [
    { tone: "primary", label: "regret", values: history.regret_ms },
    { tone: "warn", label: "bound", values: history.bound_ms },
  ]);
}

let latestRefresh = 0;

async function refresh() {
  const mine = ++latestRefresh;
  try {
    const [status, graph, flows] = await Promise.all([
      get("status"), get("graph"), get("flows", { match: byId("search").value, limit: FLOWS_SHOWN }),
    ]);
    const name = selectedFlow() ?? flows.flows[0]?.flow;
    const flow = name && (await get("flow", { name }).catch((error) => {
      if (error.status !== 400) throw error;
      location.hash = "";
    }));
    if (mine !== latestRefresh) return;
    showStatus(status);
    showFlows(flows, name);
    drawMap(byId("map"), graph, flow?.explanation.route);
    if (flow) showFlow(flow);
    document.body.classList.remove("stale");
  } catch (error) {
    showVerdict(error.status ? "warn" : "bad", error.status ? "Starting or busy" : "The router is not answering");
    document.body.classList.add("stale");
  }
}

byId("legend").append(
  key("primary", "route, by weight"), key("primary dotted", "backup"), key("", "up (ms)"), key("warn", "held back"), key("drained", "drained"), key("bad", "down"));
byId("flow-list").addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button) location.hash = new URLSearchParams({ flow: button.value });
});
byId("search").addEventListener("input", refresh);
addEventListener("hashchange", refresh);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
