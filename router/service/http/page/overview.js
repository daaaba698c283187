// The top of the page: the verdict, what is wrong, what is in force, and the totals.

import { byId, html, show } from "./dom.js";
import { limits, more } from "./view.js";
import { count, counted, faint, linkName, moment, percent, pill, row, span, words } from "./words.js";

const total = (counts) => Object.values(counts).reduce((sum, each) => sum + each, 0);
const isAiling = ({ state, problems }) => state !== "ok" || problems.length;

function showVerdict(tone, text) {
  Object.assign(byId("verdict"), { className: `pill ${tone}`, textContent: text });
  document.title = `${text} · Hindsight Router`;
}

export function showSilence(excuse) {
  if (excuse) showVerdict("warn", excuse[0].toUpperCase() + excuse.slice(1));
  else showVerdict("bad", "The router is not answering");
  document.body.className = "stale";
}

export function showOverview(status) {
  const [gravest, ...others] = status.troubles;
  if (gravest) showVerdict(gravest.tone, gravest.title + (others.length ? ` · ${counted(others.length, "other problem")}` : ""));
  else showVerdict("good", status.role === "standby" ? "Standing by" : "Healthy");
  document.body.className = status.current ? "" : "held";
  show("instance", pill(status.role), ` ${status.instance} · rounds of ${status.interval_seconds} s`);
  show("notices", troubleCard(status), ordersCard(status));
  show("tiles", tiles(status));
}

// The first few of a list, and a way to the rest.
function some(list, entries, size = entries.length) {
  const shown = entries.slice(0, limits[list]);
  return [shown, size > shown.length && html("li", {}, more(list, `Show more, of ${count(size)}`))];
}

function troubleCard(status) {
  const { troubles, links_in_trouble: ailing, time } = status;
  const notice = (tone, title, detail) => html("li", { class: `notice ${tone}`, "data-key": title }, html("b", {}, title), detail && `: ${detail}`);
  const agents = status.agents.filter(isAiling).map(({ node, state, detail, problems }) =>
    notice(state === "missing" ? "bad" : "warn", `Agent ${node}`, [detail && `${state}, ${detail}`, ...problems].filter(Boolean).join("; ")));
  const unknown = Object.entries(status.unknown).toReversed().map(([problem, n]) =>
    notice("warn", problem, `${counted(n, "measurement")} ignored`));
  if (!(troubles.length || ailing.total || unknown.length)) return null;

  const links = ailing.links.map((link) =>
    row({ "data-key": linkName(link) },
      html("b", {}, linkName(link)),
      pill(link.state),
      link.loss >= 0.0005 && `${percent(link.loss)} loss`,
      link.since && [`for ${span(time - link.since)}`, faint(`, since ${moment(link.since)}`)]));
  return html("div", { class: "card", id: "trouble", "data-key": "trouble" },
    html("h2", {}, "What is wrong"),
    html("ul", {},
      troubles.map(({ tone, title, detail }) => notice(tone, title, detail)),
      some("agents", agents),
      some("unknown", unknown)),
    ailing.total > 0 && html("div", {},
      html("table", { id: "ailing-links" }, links),
      ailing.total > links.length && more("links", `Show more, of ${count(ailing.total)}`)));
}

function ordersCard({ orders, time }) {
  const entries = orders.map(({ order, until }) =>
    html("li", { class: "notice drained", "data-key": order },
      html("b", {}, order), until ? `, for ${span(until - time)} more, until ${moment(until)}` : ", until it is undone"));
  return orders.length > 0 && html("div", { class: "card", id: "orders", "data-key": "orders" },
    html("h2", {}, "In force"), html("ul", {}, some("orders", entries)));
}

function tiles(status) {
  const { flows, links, agents, current, role, standbys } = status;
  const tile = (title, value, detail, tone = "") =>
    html("div", { class: `card ${tone}`, "data-key": title }, faint(title), html("strong", {}, value), faint(detail));
  const listed = (counts) => Object.entries(counts).filter(([, n]) => n).map(([name, n]) => `${count(n)} ${words(name)}`).join(", ");
  const share = (title, part, whole, exceptions, allIsWell, tone) =>
    tile(title, `${count(part)} / ${count(whole)}`,
      current ? listed(exceptions) || allIsWell : "as last known",
      current ? (listed(exceptions) && tone) : "unknown");

  const inStep = agents.length - agents.filter(isAiling).length;
  const saved = current && status.fewest_hop_ms ? 1 - status.delay_ms / status.fewest_hop_ms : null;
  const fallbacks = { on_a_last_resort: status.flows_on_last_resort, on_a_silent_link: status.flows_unconfirmed };
  const cover = role === "standby" ? "this one, ready to take over" : standbys ? "ready to take over" : "none is running";
  return [
    share("Flows routed", flows.ok, total(flows), { ...flows, ok: 0, ...fallbacks }, "all have a live path", flows.no_route ? "bad" : "warn"),
    share("Link directions up", links.up, total(links), { ...links, up: 0, lossy: status.links_lossy }, "all are reporting", "warn"),
    agents.length > 0 &&
      tile("Agents in step", `${count(inStep)} / ${count(agents.length)}`,
        inStep < agents.length ? "see above" : "all on the published routes", inStep < agents.length ? "warn" : ""),
    tile("Standbys", count(standbys + (role === "standby")), cover),
    tile("Delay saved now", saved === null ? "–" : percent(saved), "against fewest-hop paths", saved > 0 ? "good" : ""),
    tile("Measurements", count(status.measurements), `${count(total(status.rejected))} rejected`),
  ];
}
