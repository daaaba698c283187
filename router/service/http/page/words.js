// How figures, times, links and paths are written.

import { html } from "./dom.js";

const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export const count = (number) => number.toLocaleString("en");
export const total = (figures) => Object.values(figures).reduce((sum, each) => sum + each, 0);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${Number((100 * share).toFixed(1))}%`;
export const words = (name) => name.replaceAll("_", " ");

export function duration(ms) {
  if (ms === null) return "–";
  const [value, unit] = Math.abs(ms) >= 1000 ? [ms / 1000, "s"] : [ms, "ms"];
  return `${Number(value.toPrecision(3)).toLocaleString("en")} ${unit}`;
}

// A load, and the capacity if that is known.
export function rate(...mbps) {
  const known = mbps.filter((each) => each !== null);
  return `${known.map((each) => count(Number(each.toPrecision(3)))).join(" of ")} Mbit/s`;
}

// In the two largest units.
export function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const first = UNITS.findIndex(([, size]) => whole >= size || size === 1);
  const [[unit, size], [smallUnit, smallSize] = []] = UNITS.slice(first);
  const rest = smallUnit && Math.floor((whole % size) / smallSize);
  return `${Math.floor(whole / size)} ${unit}${rest ? ` ${rest} ${smallUnit}` : ""}`;
}

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

// With its date, unless that is today's.
export function moment(seconds) {
  const [date, today] = [new Date(seconds * 1000), new Date()];
  if (date.toDateString() === today.toDateString()) return clock(seconds);
  const year = date.getFullYear() === today.getFullYear() ? undefined : "numeric";
  return `${date.toLocaleDateString("en-GB", { weekday: "short", day: "numeric", month: "short", year })}, ${clock(seconds)}`;
}

export const linkName = ({ src, dst, link, both_ways }) =>
  `${src} ${both_ways ? "↔" : "→"} ${dst}${link ? ` [${link}]` : ""}`;

export const way = ({ path, links }) =>
  path
    .map((node, hop) => (hop && links[hop - 1] ? `${node} [${links[hop - 1]}]` : node))
    .join(" → ");

export const shares = (paths) =>
  paths.map((part) => `${percent(part.weight)} on ${way(part)}`).join(", ");

export const pill = (name, tone = name) => html("span", { class: `pill ${tone}` }, words(name));
export const faint = (...children) => html("span", { class: "faint" }, children);
export const key = (tone, label) => html("span", { class: `key ${tone}` }, label);
export const row = (attributes, ...cells) =>
  html(
    "tr",
    attributes,
    cells.map((cell) => html("td", {}, cell)),
  );
