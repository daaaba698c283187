// The drawing of the network: links by health, and one flow's paths, now or at a chosen moment.

import { byId, show, svg } from "./dom.js";
import { edgeName, edgesOf } from "./edges.js";
import { GAP, Labels, shortened, widthOf } from "./labels.js";
import { layOut } from "./layout.js";
import { arcsAlong, MOST_TROUBLES_DRAWN, past, present } from "./scene.js";
import { count, key, words } from "./words.js";

export const MOST_NODES_DRAWN = 40;
const CROWDED_LINKS = 120;
const LABELLED_LINKS = 16;
const WIDEST_NAME = 120;
const CAPTION_GAP = 6;
const CAPTION_PLACES = [0.5, 0.4, 0.6, 0.3, 0.7];

const outline = (edges) => edges.map((edge) => edge.outline).join("");

class Drawing {
  constructor(scene, size) {
    Object.assign(this, { scene, size });
    this.names = [...new Set(scene.arcs.flatMap(({ src, dst }) => [src, dst]))];
    this.widestName = Math.min(size.width / 4, WIDEST_NAME, Math.max(...this.names.map(widthOf)));
    const pairs = scene.arcs.map(({ src, dst }) =>
      [src, dst].map((name) => this.names.indexOf(name)),
    );
    const { points, bearings } = layOut(this.names.length, pairs, size, this.widestName + GAP + 2);
    this.bearings = bearings;
    this.at = new Map(this.names.map((name, node) => [name, points[node]]));
    this.byName = edgesOf(scene.arcs, this.at, bearings && [size.width / 2, size.height / 2]);
    this.edges = [...this.byName.values()];
    this.faulty = this.edges.filter((edge) => edge.isFaulty);
    this.isCrowded = this.edges.length > CROWDED_LINKS;
    this.uses = this.#uses();
    this.salient = [
      ...new Set([...this.uses.keys(), ...this.faulty.slice(0, MOST_TROUBLES_DRAWN)]),
    ];
    const ends = this.salient.flatMap(({ worst }) => [worst.src, worst.dst]);
    this.salientNodes = new Set([...ends, ...(scene.other?.path ?? [])]);
  }

  // For each edge that the flow takes, the direction and the share of its weight.
  #uses() {
    const uses = new Map();
    for (const part of this.scene.paths) {
      for (const arc of arcsAlong(part)) {
        const edge = this.byName.get(edgeName(arc));
        if (edge) uses.set(edge, { arc, weight: (uses.get(edge)?.weight ?? 0) + part.weight });
      }
    }
    return uses;
  }

  // A mesh has too many edges for an element each, so those that look alike share one.
  #byState(edges) {
    const toneOf = ({ worst }) => `edge ${worst.state} ${worst.last_resort ? "last-resort" : ""}`;
    const alike = [...Map.groupBy(edges, toneOf)];
    return alike.map(([tone, some]) => svg("path", { class: tone, d: outline(some) }));
  }

  soundEdges() {
    return this.#byState(this.edges.filter((edge) => !edge.isFaulty));
  }

  faultyEdges() {
    const oneSided = this.faulty.filter((edge) => edge.isOneSided);
    const heads = oneSided.map((edge) => edge.arrowhead(edge.worst, edge.worst.state, 0.6));
    return svg("g", { class: "faults" }, this.#byState(this.faulty), heads);
  }

  routes() {
    const other = arcsAlong(this.scene.other).flatMap(
      (arc) => this.byName.get(edgeName(arc)) ?? [],
    );
    const hops = [...this.uses].map(([edge, { arc, weight }]) => {
      const look = { "stroke-width": 1.5 + 4.5 * weight, opacity: 0.45 + 0.55 * weight };
      const line = svg("path", { class: "route", d: edge.outline, ...look });
      return [line, edge.arrowhead(arc, "primary", 0.7)];
    });
    return [svg("path", { class: "route other", d: outline(other) }), hops];
  }

  nodes() {
    const tones = new Map([
      ...this.scene.paths.flatMap(({ path }) => path.map((name) => [name, "primary"])),
      ...this.scene.drained.map((name) => [name, "drained"]),
    ]);
    return [...this.at].map(([name, [cx, cy]]) => {
      const r = this.salientNodes.has(name) ? 6 : 4;
      return svg("circle", { class: tones.get(name) ?? "", cx, cy, r }, svg("title", {}, name));
    });
  }

  // Those that matter most come first, and so have the first choice of room.
  labels() {
    const visible = this.isCrowded ? this.salient : this.edges;
    const samples = visible.flatMap((edge) => edge.samples);
    const labels = new Labels(this.size, [...this.at.values()], samples);
    const names = Map.groupBy(this.names, (name) => this.salientNodes.has(name));
    const others = this.edges.filter((edge) => !this.salient.includes(edge));
    return [
      names.get(true)?.map((name) => this.#nameLabel(labels, name, "")),
      this.salient.map((edge) => this.#caption(labels, edge)),
      names.get(false)?.map((name) => this.#nameLabel(labels, name, "faint")),
      this.edges.length <= LABELLED_LINKS && others.map((edge) => this.#caption(labels, edge)),
    ];
  }

  #nameLabel(labels, name, tone) {
    const [point, text] = [this.at.get(name), shortened(name, this.widestName)];
    const attributes = { class: `name ${tone}` };
    if (!this.bearings) return labels.near([point], text, attributes);
    return labels.outwards(point, this.bearings[this.names.indexOf(name)], text, attributes);
  }

  #caption(labels, edge) {
    const used = this.uses.get(edge)?.arc;
    const text = edge.caption(used, this.scene.hasFigures);
    const tone = edge.isFaulty ? edge.worst.state : used ? "primary" : "faint";
    const places = CAPTION_PLACES.map((share) => edge.point(share));
    return text && labels.near(places, text, { class: `caption ${tone}` }, CAPTION_GAP);
  }

  legend() {
    const states = new Set(this.edges.map(({ worst }) => worst.state));
    states.delete("up");
    return [
      key("primary", "route"),
      key("primary dotted", this.scene.otherIs),
      this.edges.some(({ worst }) => worst.last_resort) && key("dashed", "last resort"),
      [...states].map((state) => key(`${state} dashed`, words(state))),
    ];
  }
}

// `graph` is missing if the network is too large to draw whole.
export function showMap(graph, story, then, status) {
  const whole = graph?.nodes && graph;
  const scene = then ? past(whole, then) : present(whole, story, status);
  const map = new Drawing(scene, byId("map").getBoundingClientRect());
  const excuse = `Of ${count(status.nodes)} nodes, only the flow and the links in trouble are drawn.`;
  byId("map").classList.toggle("crowded", map.isCrowded);
  show("map", map.soundEdges(), map.routes(), map.faultyEdges(), map.nodes(), map.labels());
  show("legend", map.legend());
  show("map-title", scene.title);
  show("map-note", !whole && excuse);
}
