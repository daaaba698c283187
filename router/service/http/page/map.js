// The drawing of the network: links by health, and one flow's paths, now or at a chosen moment.

import { byId, show, svg } from "./dom.js";
import { GAP, Labels, shortened, widthOf } from "./labels.js";
import { layOut } from "./layout.js";
import { count, key, moment, words } from "./words.js";

export const MOST_NODES_DRAWN = 40;
const MOST_TROUBLES_DRAWN = 12;
const CROWDED_LINKS = 120;
const LABELLED_LINKS = 16;
const WIDEST_NAME = 120;
const BOW = 60;
const SHORT_CHORD = 110;
const CAPTION_PLACES = [0.5, 0.4, 0.6, 0.3, 0.7];
const LIKE_DELAYS = 0.1;
const GRAVEST_FIRST = ["down", "silent", "lossy", "held_back", "drained", "unmeasured", "up"];
const FAULTS = GRAVEST_FIRST.slice(0, 4);

// An arc is one direction of a link: { src, dst, link, state, delay_ms }.
const arcsAlong = (way) => way?.links.map((link, hop) => ({ src: way.path[hop], dst: way.path[hop + 1], link })) ?? [];
const reversed = (arc) => ({ ...arc, src: arc.dst, dst: arc.src });
const pairOf = ({ src, dst }) => JSON.stringify([src, dst].toSorted());
const wireOf = (arc) => `${pairOf(arc)} ${arc.link ?? ""}`;
const figure = (ms) => String(Number(ms.toPrecision(ms < 10 ? 2 : 3)));

function arcsOf(graph) {
  return graph.src.map((src, k) => ({
    src: graph.nodes[src],
    dst: graph.nodes[graph.dst[k]],
    link: graph.id[k],
    state: graph.lossy[k] ? "lossy" : graph.state_names[graph.state[k]],
    delay_ms: graph.delay_ms[k],
    last_resort: graph.last_resort[k],
  }));
}

// What to draw: the arcs, and over them a flow's `paths` and the `other` path.
function present(graph, story, { links_in_trouble, current }) {
  const [paths, other] = [story?.route.paths ?? [], story?.route.backup];
  const troubles = links_in_trouble.links.filter(({ state }) => FAULTS.includes(state)).slice(0, MOST_TROUBLES_DRAWN);
  const arcs = graph ? arcsOf(graph) : [
    ...[...paths, other].flatMap(arcsAlong),
    ...(story?.chosen?.hops ?? []),
    ...troubles.flatMap((arc) => [arc, arc.both_ways ? reversed(arc) : { src: arc.dst, dst: arc.src, link: arc.link }]),
  ];
  const drained = graph ? graph.drained_nodes.map((node) => graph.nodes[node]) : [];
  return { arcs, paths, other, drained, hasFigures: current, otherIs: "backup" };
}

// Today's states and delays would be false of the past, so only the move's cause is marked.
function past(graph, { move }) {
  const cause = move?.link && { src: move.link.src, dst: move.link.dst, link: move.link.id, state: "cause" };
  const arcs = [...(graph ? arcsOf(graph) : []), ...[move?.before, move?.after].flatMap(arcsAlong)];
  return {
    arcs: [...arcs.map((arc) => ({ ...arc, state: "up" })), ...(cause ? [cause] : [])],
    paths: move?.after ? [{ ...move.after, weight: 1 }] : [],
    other: move?.before,
    drained: [],
    hasFigures: false,
    otherIs: "route before",
  };
}

// One wire for both directions of a link, in the worse state of the two. Parallel wires bow apart,
// and on a ring the short ones bow towards its `middle`, or the nodes would hide them.
function wiresOf(arcs, at, middle) {
  const wires = new Map();
  const merged = [...Map.groupBy(arcs, (arc) => `${wireOf(arc)} ${arc.src}`).values()].map((mentions) => Object.assign({ state: "up" }, ...mentions));
  for (const bundle of Map.groupBy(merged, pairOf).values()) {
    const [[ax, ay], [bx, by]] = [at.get(bundle[0].src), at.get(bundle[0].dst)];
    const length = Math.hypot(bx - ax, by - ay) || 1;
    const inwards = middle ? Math.sign((middle[0] - ax) * (ay - by) + (middle[1] - ay) * (bx - ax)) : 0;
    const sag = (inwards * Math.max(0, SHORT_CHORD - length)) / 3;
    [...Map.groupBy(bundle, wireOf)].forEach(([name, directions], k, all) => {
      const bow = (sag + Math.min(BOW, length / 4) * (k - (all.length - 1) / 2)) / length;
      const point = (t) => [ax + t * (bx - ax) + 4 * t * (1 - t) * bow * (ay - by), ay + t * (by - ay) + 4 * t * (1 - t) * bow * (bx - ax)];
      const [mx, my] = point(0.5);
      const [worst] = directions.toSorted((a, b) => GRAVEST_FIRST.indexOf(a.state) - GRAVEST_FIRST.indexOf(b.state));
      const d = `M${ax},${ay}Q${2 * mx - (ax + bx) / 2},${2 * my - (ay + by) / 2} ${bx},${by}`;
      wires.set(name, { directions, worst, point, d, from: bundle[0].src, length, hasTwins: all.length > 1 });
    });
  }
  return wires;
}

const isFaulty = ({ worst }) => worst.state === "cause" || FAULTS.includes(worst.state);
const pointsOn = (wire) => Array.from({ length: Math.ceil(wire.length / 6) }, (_, k) => wire.point((6 * k) / wire.length));

function arrowhead(wire, arc, tone, share) {
  const [t, step] = arc.src === wire.from ? [share, 0.01] : [1 - share, -0.01];
  const [[x, y], [nextX, nextY]] = [wire.point(t), wire.point(t + step)];
  const degrees = (Math.atan2(nextY - y, nextX - x) * 180) / Math.PI;
  return svg("path", { class: `head ${tone}`, d: "M7,0L-6,7L-6,-7Z", transform: `translate(${x} ${y}) rotate(${degrees})` });
}

// `used` is the direction that the flow takes, if it uses this wire.
function captionOf(wire, used, hasFigures) {
  const delays = wire.directions
    .filter(({ src, state, delay_ms }) => hasFigures && delay_ms >= 0 && ["up", "lossy"].includes(state) && (!used || src === used.src))
    .map(({ delay_ms }) => delay_ms);
  const areAlike = Math.abs(delays[0] - delays.at(-1)) <= LIKE_DELAYS * delays[0];
  const delay = delays.length > 0 && `${(areAlike ? delays.slice(0, 1) : delays).map(figure).join(" / ")} ms`;
  const { link, state } = wire.worst;
  const isSpared = used && wire.directions.some((arc) => arc.src === used.src && arc.state !== state);
  const fault = FAULTS.includes(state) && (isSpared ? `(${words(state)} the other way)` : words(state));
  return [wire.hasTwins && link, (used || !isFaulty(wire)) && delay, fault].filter(Boolean).join(" ");
}

function drawWires(wires, { paths, other }) {
  const all = [...wires.values()];
  const outline = (list) => list.map(({ d }) => d).join("");
  const weights = new Map();
  for (const part of paths) {
    for (const arc of arcsAlong(part)) weights.set(wireOf(arc), { arc, weight: (weights.get(wireOf(arc))?.weight ?? 0) + part.weight });
  }
  const routed = [...weights].filter(([name]) => wires.has(name)).map(([name, use]) => ({ ...use, wire: wires.get(name) }));
  const byState = (list) => [...Map.groupBy(list, ({ worst }) => `${worst.state} ${worst.last_resort ? "last-resort" : ""}`)]
    .map(([tone, alike]) => svg("path", { class: `wire ${tone}`, d: outline(alike) }));
  const oneWay = all.filter((wire) => isFaulty(wire) && wire.directions.some(({ state }) => state !== wire.worst.state));
  const shapes = [
    byState(all.filter((wire) => !isFaulty(wire))),
    svg("path", { class: "route other", d: outline(arcsAlong(other).map((arc) => wires.get(wireOf(arc))).filter(Boolean)) }),
    routed.map(({ wire, weight }) => svg("path", { class: "route", d: wire.d, "stroke-width": 1.5 + 4.5 * weight, opacity: 0.45 + 0.55 * weight })),
    routed.map(({ wire, arc }) => arrowhead(wire, arc, "primary", 0.7)),
    svg("g", { class: "faults" }, byState(all.filter(isFaulty)), oneWay.map((wire) => arrowhead(wire, wire.worst, wire.worst.state, 0.6))),
  ];
  return { shapes, used: new Map(routed.map(({ wire, arc }) => [wire, arc])) };
}

function draw(scene) {
  const size = byId("map").getBoundingClientRect();
  const names = [...new Set(scene.arcs.flatMap(({ src, dst }) => [src, dst]))];
  const widest = Math.min(size.width / 4, WIDEST_NAME, Math.max(...names.map(widthOf)));
  const pairs = scene.arcs.map(({ src, dst }) => [names.indexOf(src), names.indexOf(dst)]);
  const { points, bearings } = layOut(names.length, pairs, size, widest + GAP + 2);
  const at = new Map(names.map((name, node) => [name, points[node]]));
  const wires = wiresOf(scene.arcs, at, bearings && [size.width / 2, size.height / 2]);
  const { shapes, used } = drawWires(wires, scene);

  const [all, isCrowded] = [[...wires.values()], wires.size > CROWDED_LINKS];
  const faulty = all.filter(isFaulty);
  const salient = [...new Set([...used.keys(), ...faulty.slice(0, MOST_TROUBLES_DRAWN)])];
  const onRoute = new Set(scene.paths.flatMap(({ path }) => path));
  const named = new Set([...onRoute, ...(scene.other?.path ?? []), ...salient.flatMap(({ worst }) => [worst.src, worst.dst])]);
  const labels = new Labels(size, points, (isCrowded ? salient : all).flatMap(pointsOn));
  const nameLabel = (name) => {
    const [text, attributes] = [shortened(name, widest), { class: `name ${named.has(name) ? "" : "faint"}` }];
    return bearings ? labels.outwards(at.get(name), bearings[names.indexOf(name)], text, attributes) : labels.near([at.get(name)], text, attributes);
  };
  const caption = (wire) => {
    const text = captionOf(wire, used.get(wire), scene.hasFigures);
    const tone = isFaulty(wire) ? wire.worst.state : used.has(wire) ? "primary" : "faint";
    return text && labels.near(CAPTION_PLACES.map(wire.point), text, { class: `caption ${tone}` }, 6);
  };
  const circle = (name) => {
    const tone = scene.drained.includes(name) ? "drained" : onRoute.has(name) ? "primary" : "";
    const [cx, cy] = at.get(name);
    return svg("circle", { class: tone, cx, cy, r: named.has(name) ? 6 : 4 }, svg("title", {}, name));
  };

  byId("map").classList.toggle("crowded", isCrowded);
  show("map", shapes, names.map(circle),
    [...named].filter((name) => at.has(name)).map(nameLabel),
    salient.map(caption),
    names.filter((name) => !named.has(name)).map(nameLabel),
    wires.size <= LABELLED_LINKS && all.filter((wire) => !salient.includes(wire)).map(caption));
  const states = new Set(all.map(({ worst }) => worst.state));
  show("legend",
    key("primary", "route"),
    key("primary dotted", scene.otherIs),
    all.some(({ worst }) => worst.last_resort) && key("dashed", "last resort"),
    [...states].filter((state) => state !== "up").map((state) => key(`${state} dashed`, words(state))));
}

// `graph` is missing if the network is too large to draw whole.
export function showMap(graph, story, then, status) {
  const whole = graph?.nodes && graph;
  draw(then ? past(whole, then) : present(whole, story, status));
  show("map-title", then ? `Network at ${moment(then.time)}` : status.current ? "Network" : "Network, as last known");
  show("map-note", !whole && `Of ${count(status.nodes)} nodes, only the selected flow and the links in trouble are drawn.`);
}
