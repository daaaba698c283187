// Polls the JSON API, and hands the answers to the parts of the page.

import { byId } from "./dom.js";
import { showFlow, showFlows } from "./flows.js";
import { MOST_NODES_DRAWN, showMap } from "./map.js";
import { showOverview, showSilence } from "./overview.js";
import { showTiles } from "./tiles.js";
import { showThen, showTimeline } from "./timeline.js";
import { chosen, limits, onChange, timelineEnd } from "./view.js";

const POLL_MS = 1000;
const ANSWER_DUE_MS = 1400;
const GIVE_UP_AFTER_MS = 15000;

class Silence extends Error {}

// A refusal is an answer, with an `error`. Only silence throws.
async function get(view, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  try {
    const response = await fetch(`api/${view}?${given}`, {
      signal: AbortSignal.timeout(GIVE_UP_AFTER_MS),
    });
    return await response.json();
  } catch {
    throw new Silence();
  }
}

// Waiting for the newest events would hurry their writer, just when routes are going out.
const search = (view, query) => get(view, { ...query, wait: "false" });

let status = null;
let watchdog = null;

// It waits for nothing else, so that a slow drawing is never taken for a silent router. The
// watchdog runs only while a question is unanswered, since a background tab may ask once a minute.
async function refreshStatus() {
  watchdog ??= setTimeout(showSilence, ANSWER_DUE_MS);
  const answer = await get("status", { limit: limits.links });
  clearTimeout(watchdog);
  watchdog = null;
  if (answer.error) return showSilence(answer.error);
  status = answer;
  showOverview(status);
  showTiles(status);
}

let latestRefresh = 0;
let flowShown = null;

// Unless one is chosen, the flow on show stays while it is listed, however the list reorders.
function flowToShow({ flows }) {
  if (!flows.length) return null;
  const standing = flows.find(({ flow }) => flow === flowShown) ?? flows[0];
  return chosen().flow ?? standing.flow;
}

// A background tab shows only its title, which needs none of this.
async function refreshDetails() {
  if (!status || document.hidden) return;
  const mine = ++latestRefresh;
  const flows = await get("flows", { match: byId("search").value, limit: limits.flows });
  if (flows.error) return;
  const [name, { at, incident }, scope] = [flowToShow(flows), chosen(), byId("scope").value];
  const asTime = (seconds) => seconds && `@${seconds}`;
  const [graph, flow, incidents, moves, past] = await Promise.all([
    status.nodes <= MOST_NODES_DRAWN && get("graph"),
    name && get("flow", { name }),
    search("incidents", {
      limit: limits.incidents,
      notable: scope === "notable",
      flow: scope === "flow" && name,
      until: asTime(timelineEnd()),
    }),
    incident && search("history", { incident, routes: true, limit: limits.moves }),
    name && at && search("history", { flow: name, until: asTime(at), limit: 1 }),
  ]);
  if (mine !== latestRefresh) return;
  flowShown = name;
  const then = at && { time: Number(at), flow: name, move: past?.events?.[0], error: past?.error };
  showFlows(flows, name, status);
  showFlow(flow, status);
  showTimeline(incidents, moves, name, status);
  showThen(then);
  showMap(graph, flow?.explanation, then, status);
}

// Silence is the watchdog's to report.
const patiently = (refresh) => () =>
  refresh().catch((error) => {
    if (!(error instanceof Silence)) reportError(error);
  });

async function keepUp(refresh) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    await patiently(refresh)();
  }
}

const refreshAll = patiently(() => refreshStatus().then(refreshDetails));

onChange(refreshAll);
byId("search").addEventListener("input", patiently(refreshDetails));
byId("scope").addEventListener("change", patiently(refreshDetails));
document.addEventListener("visibilitychange", refreshAll);
refreshAll();
keepUp(refreshStatus);
keepUp(refreshDetails);
