// The network drawing: links by health, and one flow's paths by weight.

import { svg } from "./dom.js";

const MARGIN = { x: 60, y: 30 };
const CROWDED_LINKS = 150;
const LABELLED_NODES = 40;
const LABELLED_LINKS = 30;
const LAYOUT_WORK = 3e7;

let laidOut = { signature: null, points: [] };

function hopCounts(graph) {
  const neighbours = graph.nodes.map(() => []);
  graph.src.forEach((src, arc) => {
    neighbours[src].push(graph.dst[arc]);
    neighbours[graph.dst[arc]].push(src);
  });
  return neighbours.map((_, start) => {
    const hops = new Map([[start, 0]]);
    for (const [node, count] of hops) {
      for (const next of neighbours[node]) if (!hops.has(next)) hops.set(next, count + 1);
    }
    const island = Math.max(...hops.values()) + 2;
    return neighbours.map((_, node) => hops.get(node) ?? island);
  });
}

// Stress majorisation on hop counts. A dense or huge network is clearer left on a circle.
function layout(graph) {
  const count = graph.nodes.length;
  const points = graph.nodes.map((_, i) => [Math.cos, Math.sin].map((f) => f((2 * Math.PI * i) / count)));
  const passes = Math.min(300, Math.floor(LAYOUT_WORK / count ** 2));
  if (passes < 20 || graph.src.length > 0.6 * count * (count - 1)) return points;
  const hops = hopCounts(graph);
  for (let pass = 0; pass < passes; pass++) {
    points.forEach((point, i) => {
      let [x, y, total] = [0, 0, 0];
      points.forEach((other, j) => {
        if (i === j) return;
        const weight = hops[i][j] ** -(pass < passes / 3 ? 0 : 2);
        const stretch = hops[i][j] / (Math.hypot(point[0] - other[0], point[1] - other[1]) || 1);
        x += weight * (other[0] + stretch * (point[0] - other[0]));
        y += weight * (other[1] + stretch * (point[1] - other[1]));
        total += weight;
      });
      points[i] = [x / total, y / total];
    });
  }
  return lyingFlat(points);
}

function lyingFlat(points) {
  const mean = (f) => points.reduce((sum, point) => sum + f(point), 0) / points.length;
  const [cx, cy] = [mean(([x]) => x), mean(([, y]) => y)];
  const angle = Math.atan2(2 * mean(([x, y]) => (x - cx) * (y - cy)), mean(([x, y]) => (x - cx) ** 2 - (y - cy) ** 2)) / 2;
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  return points.map(([x, y]) => [x * cos + y * sin, y * cos - x * sin]);
}

function fitted(points, { width, height }) {
  const axis = (k, size, margin) => {
    const values = points.map((point) => point[k]);
    const [least, span] = [Math.min(...values), Math.max(...values) - Math.min(...values)];
    return values.map((v) => (span < 0.1 ? size / 2 : margin + ((v - least) / span) * (size - 2 * margin)));
  };
  const ys = axis(1, height, MARGIN.y);
  return axis(0, width, MARGIN.x).map((x, i) => [Math.round(x), Math.round(ys[i])]);
}

const wireKey = (a, b, id) => `${Math.min(a, b)} ${Math.max(a, b)} ${id ?? ""}`;

// One wire for both directions of a link, in the worse state of the two. Parallel wires bow apart.
function wiresOf(graph, at) {
  const wires = new Map();
  const bundles = new Map();
  graph.src.forEach((src, arc) => {
    const [dst, state, delay] = [graph.dst[arc], graph.state[arc], graph.delay_ms[arc]];
    const known = wires.get(wireKey(src, dst, graph.id[arc]));
    if (known) return void (known.state = Math.max(known.state, state));
    const wire = { a: at[Math.min(src, dst)], b: at[Math.max(src, dst)], state, delay };
    wires.set(wireKey(src, dst, graph.id[arc]), wire);
    bundles.set(wireKey(src, dst), [...(bundles.get(wireKey(src, dst)) ?? []), wire]);
  });
  for (const bundle of bundles.values()) {
    bundle.forEach((wire, index) => {
      const [[ax, ay], [bx, by]] = [wire.a, wire.b];
      const bow = (30 * (index - (bundle.length - 1) / 2)) / (Math.hypot(bx - ax, by - ay) || 1);
      const [dx, dy, mx, my] = [bow * (ay - by), bow * (bx - ax), (ax + bx) / 2, (ay + by) / 2];
      wire.middle = [mx + dx, my + dy];
      wire.d = `M${ax},${ay}Q${mx + 2 * dx},${my + 2 * dy} ${bx},${by}`;
    });
  }
  return wires;
}

export function drawMap(element, graph, route) {
  const signature = JSON.stringify([graph.nodes, graph.src.length]);
  if (signature !== laidOut.signature) laidOut = { signature, points: layout(graph) };
  const at = fitted(laidOut.points, element.getBoundingClientRect());
  const wires = wiresOf(graph, at);
  const index = new Map(graph.nodes.map((name, node) => [name, node]));
  const along = ({ path, links }) =>
    links.map((id, hop) => wires.get(wireKey(index.get(path[hop]), index.get(path[hop + 1]), id))).filter(Boolean);
  const outline = (list) => list.map((wire) => wire.d).join("");

  const weights = new Map();
  for (const part of route?.paths ?? []) {
    for (const wire of along(part)) weights.set(wire, (weights.get(wire) ?? 0) + part.weight);
  }
  const used = new Set((route?.paths ?? []).flatMap((part) => part.path));
  const named = new Set([...used, ...(route?.backup?.path ?? [])]);
  const ends = [route?.path[0], route?.path.at(-1)];
  const all = [...wires.values()];
  const isSmall = graph.nodes.length <= LABELLED_NODES;

  element.classList.toggle("crowded", wires.size > CROWDED_LINKS);
  element.replaceChildren(
    ...graph.state_names.map((name, state) =>
      svg("path", { class: `wire ${name}`, d: outline(all.filter((wire) => wire.state === state)) })),
    svg("path", { class: "route backup", "stroke-width": 3, d: route?.backup ? outline(along(route.backup)) : "" }),
    ...[...weights].map(([wire, weight]) =>
      svg("path", { class: "route", d: wire.d, "stroke-width": 1.5 + 5 * weight, opacity: 0.45 + 0.55 * weight })),
    ...(wires.size <= LABELLED_LINKS ? all : [...weights.keys()])
      .filter((wire) => graph.state_names[wire.state] === "up")
      .map(({ middle: [x, y], delay }) => svg("text", { class: "faint", x, y: y + 3 }, String(Number(delay.toPrecision(2))))),
    ...graph.nodes.map((name, node) => {
      const tone = graph.drained_nodes.includes(node) ? "drained" : used.has(name) ? "primary" : "";
      const [cx, cy] = at[node];
      const r = isSmall || named.has(name) ? 6 : 3;
      return svg("circle", { class: `${tone} ${ends.includes(name) ? "end" : ""}`, cx, cy, r }, svg("title", {}, name));
    }),
    ...graph.nodes
      .filter((name) => isSmall || named.has(name))
      .map((name) => svg("text", { x: at[index.get(name)][0], y: at[index.get(name)][1] - 12 }, name)),
  );
}
