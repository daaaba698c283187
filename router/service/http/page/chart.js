// A line chart of a few series in milliseconds. A null is a gap.

import { byId, show, svg } from "./dom.js";
import { clock, duration, key } from "./words.js";

const MARGIN = { left: 56, right: 6, top: 8, bottom: 20 };
// Labels have three figures, so on a narrower range they would all read the same.
const LEAST_RANGE_SHARE = 0.04;

function ticks(least, most) {
  const rough = (Math.max(most - least, LEAST_RANGE_SHARE * Math.abs(most)) || 1) / 3;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((multiple) => multiple * decade >= rough);
  const first = Math.floor(least / step);
  const count = Math.max(2, Math.ceil(most / step) - first + 1);
  return Array.from({ length: count }, (_, index) => (first + index) * step);
}

export function drawChart(name, times, allSeries) {
  const series = allSeries.filter(({ values }) => values?.some((value) => value !== null));
  show(
    `${name}-key`,
    series.map(({ tone, label }) => key(tone, label)),
  );
  if (times.length < 2 || !series.length) return show(`${name}-chart`);

  const { width, height } = byId(`${name}-chart`).getBoundingClientRect();
  const known = series.flatMap(({ values }) => values).filter((value) => value !== null);
  const levels = ticks(Math.min(...known), Math.max(...known));
  const scale = (from, to, start, end) => (v) => start + ((v - from) / (to - from)) * (end - start);
  const x = scale(times[0], times.at(-1), MARGIN.left, width - MARGIN.right);
  const y = scale(levels[0], levels.at(-1), height - MARGIN.bottom, MARGIN.top);
  const line = (values) =>
    values
      .map((v, i) =>
        v === null ? "" : `${(values[i - 1] ?? null) === null ? "M" : "L"}${x(times[i])},${y(v)}`,
      )
      .join("");

  show(
    `${name}-chart`,
    levels.map((level) => [
      svg("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y(level), y2: y(level) }),
      svg("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, duration(level)),
    ]),
    svg("text", { x: MARGIN.left, y: height - 3 }, clock(times[0])),
    svg(
      "text",
      { x: width - MARGIN.right, y: height - 3, "text-anchor": "end" },
      clock(times.at(-1)),
    ),
    series.toReversed().map(({ tone, values }) => svg("path", { class: tone, d: line(values) })),
  );
}
