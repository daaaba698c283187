// The incidents, as a strip and as a list, and the selected flow's path at a chosen moment.

import { byId, html, show, svg } from "./dom.js";
import { choice, choose, chosen, more, timelineEnd } from "./view.js";
import { duration, faint, moment, pill, shares, way } from "./words.js";

const LEAST_STRIP_SECONDS = 60;
const SNAP_PIXELS = 8;
const MARGIN = 4;

let strip = { timeAt: null, marks: [] };

const toneOf = ({ ok, stranded, kind }) => (!ok || stranded ? "bad" : kind);
const goingTo = (at) => ({ at, incident: null, end: null });

// The moment just after an incident, for the selected flow if it moved, or else for one that did.
function choiceOf(incident, flow) {
  const isPlainlyUnmoved =
    incident.moves.length === incident.flows && !incident.moves.some((move) => move.flow === flow);
  const subject = chosen().flow && !isPlainlyUnmoved ? flow : (incident.moves[0]?.flow ?? flow);
  return { incident: incident.id, at: incident.until, flow: subject, end: timelineEnd() ?? null };
}

function drawStrip(incidents, flow, now) {
  const { width, height } = byId("strip").getBoundingClientRect();
  const { at } = chosen();
  const end = Number(timelineEnd() ?? now);
  const start = Math.min(incidents[0]?.time ?? end, end - LEAST_STRIP_SECONDS);
  const [scale, base] = [(width - 2 * MARGIN) / (end - start), height - 18];
  const x = (time) => MARGIN + (time - start) * scale;
  const bar = (each) => {
    const size = Math.min(base, 10 + 6 * Math.log10(1 + each.flows));
    return svg(
      "rect",
      {
        class: toneOf(each),
        x: x(each.time) - 2,
        y: base - size,
        width: 4 + x(each.until) - x(each.time),
        height: size,
        rx: 1.5,
      },
      svg("title", {}, `${moment(each.time)}: ${each.text}`),
    );
  };
  strip = {
    timeAt: (left) => start + (left - MARGIN) / scale,
    marks: incidents.map((each) => ({ x: x(each.time), choice: choiceOf(each, flow) })),
  };
  show(
    "strip",
    svg("line", { x1: 0, x2: width, y1: base, y2: base }),
    incidents.map(bar),
    at && svg("line", { class: "cursor", x1: x(at), x2: x(at), y1: 0, y2: base + 4 }),
    svg("text", { y: height - 3 }, moment(start)),
    svg(
      "text",
      { x: width, y: height - 3, "text-anchor": "end" },
      end === now ? "now" : moment(end),
    ),
  );
}

function outcomeOf({ after, paths, reason }) {
  if (!after) return "no route";
  if (paths?.length) return shares(paths);
  return reason === "spread" ? `${way(after)} and other paths` : way(after);
}

function movesOf(incident, moves, flow) {
  const entry = (move) =>
    choice(
      { flow: move.flow },
      {
        class: "entry",
        "data-key": `${move.flow} ${move.revision}`,
        "aria-pressed": move.flow === flow,
      },
      html("b", {}, move.flow),
      pill(move.reason),
      html("small", {}, outcomeOf(move)),
    );
  return html(
    "div",
    { class: "moves" },
    moves.events.map(entry),
    moves.more && more("moves", incident.flows),
  );
}

function incidentEntry(incident, moves, flow) {
  const isOpen = String(incident.id) === chosen().incident;
  const [only] = incident.flows === 1 ? incident.moves : [];
  return html(
    "li",
    { "data-key": incident.id },
    choice(
      choiceOf(incident, flow),
      { class: `entry notice ${toneOf(incident)}`, "aria-pressed": isOpen },
      html("b", {}, incident.text),
      html("time", { class: "faint" }, moment(incident.time)),
      incident.outcome &&
        html("small", {}, incident.outcome, only && faint(`: ${only.flow}, ${outcomeOf(only)}`)),
    ),
    isOpen && moves?.events && movesOf(incident, moves, flow),
  );
}

export function showTimeline({ incidents = [], more: hasMore, error }, moves, flow, { time }) {
  drawStrip(incidents, flow, time);
  show(
    "reroutes",
    incidents.toReversed().map((incident) => incidentEntry(incident, moves, flow)),
    hasMore && html("li", {}, more("incidents")),
    !incidents.length && html("li", { class: "faint" }, error ?? "Nothing was recorded."),
  );
}

function storyOf(move) {
  const { time, before, after, cause, figures, paths } = move;
  const figure = (side) => {
    const [delay, cost] = [figures[`${side}_delay_ms`], figures[`${side}_ms`]];
    if (delay !== undefined) return faint(` (${duration(delay)})`);
    return cost !== undefined && faint(` (cost ${duration(cost)})`);
  };
  const was = () => {
    if (move.reason === "gathered") return "several paths";
    const isSame = after && way(before) === way(after) && move.reason !== "spread";
    return isSame ? "the same main path" : [way(before), figure("before")];
  };
  return [
    html("p", {}, after ? [outcomeOf(move), !paths?.length && figure("after")] : "No route"),
    html("p", {}, html("b", {}, `Since ${moment(time)}: `), `${cause}.`),
    before && html("p", {}, html("b", {}, "Before: "), was()),
  ];
}

export function showThen(then) {
  if (!then && document.activeElement !== byId("moment")) byId("moment").value = "";
  show(
    "then",
    then && [
      html(
        "h3",
        {},
        `${then.flow ?? "No flow"} at ${moment(then.time)}`,
        choice(goingTo(null), { class: "link" }, "Back to now"),
      ),
      then.move
        ? storyOf(then.move)
        : html("p", {}, then.error ?? "The history has no route for it by then."),
    ],
  );
}

byId("strip").addEventListener("click", ({ clientX }) => {
  const left = clientX - byId("strip").getBoundingClientRect().left;
  const [nearest] = strip.marks.toSorted((a, b) => Math.abs(a.x - left) - Math.abs(b.x - left));
  if (nearest && Math.abs(nearest.x - left) <= SNAP_PIXELS) choose(nearest.choice);
  else if (strip.timeAt) choose(goingTo(strip.timeAt(left).toFixed(3)));
});

// To the end of the second that was typed, so that what is listed under it is included.
byId("moment").addEventListener("change", ({ target }) =>
  choose(goingTo(target.value && new Date(target.value) / 1000 + 0.999)),
);
