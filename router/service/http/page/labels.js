// Places a map's labels where they cover no other label or node, and as few edges as can be.

import { svg } from "./dom.js";

const HEIGHT = 13;
export const GAP = 9;
const AROUND = [
  [0, -1],
  [0, 1],
  [1, 0],
  [-1, 0],
  [1, -1],
  [-1, -1],
  [1, 1],
  [-1, 1],
];

const ruler = new OffscreenCanvas(1, 1).getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;

export const widthOf = (text) => ruler.measureText(text).width;

export function shortened(name, width) {
  if (widthOf(name) <= width) return name;
  const letters = [...name];
  while (letters.length > 1 && widthOf(`${letters.join("")}…`) > width) letters.pop();
  return `${letters.join("")}…`;
}

const covers = (box, [x, y], slack) =>
  Math.abs(box.x - x) < box.width / 2 + slack && Math.abs(box.y - y) < HEIGHT / 2 + slack;
const collide = (one, other) =>
  Math.abs(one.x - other.x) < (one.width + other.width) / 2 + 3 &&
  Math.abs(one.y - other.y) < HEIGHT + 2;

export class Labels {
  #placed = [];

  // `onEdges` are points along the edges.
  constructor(size, nodes, onEdges) {
    Object.assign(this, { size, nodes, onEdges });
  }

  // The label by the best of these points. The first to ask has the first choice, and one that
  // finds no room is left out.
  near(points, text, attributes, distance = GAP) {
    const width = widthOf(text);
    const boxes = points
      .flatMap(([x, y]) =>
        AROUND.map(([dx, dy]) => {
          const gap = dx && dy ? 0.7 * distance : distance;
          return { x: x + dx * (width / 2 + gap), y: y + dy * (HEIGHT / 2 + gap), width };
        }),
      )
      .filter((box) => this.#isFree(box));
    if (!boxes.length) return null;
    const hidden = boxes.map((box) => this.onEdges.filter((point) => covers(box, point, 2)).length);
    const box = boxes[hidden.indexOf(Math.min(...hidden))];
    this.#placed.push(box);
    return svg("text", { ...attributes, x: box.x, y: box.y }, text);
  }

  // Along a bearing, and never upside down.
  outwards([x, y], [dx, dy], text, attributes) {
    const degrees = (Math.atan2(dy, dx) * 180) / Math.PI;
    const isLeft = Math.abs(degrees) > 90;
    const transform = `translate(${x} ${y}) rotate(${degrees + 180 * isLeft})`;
    return svg(
      "text",
      { ...attributes, transform, x: (isLeft ? -1 : 1) * (GAP + widthOf(text) / 2) },
      text,
    );
  }

  #isFree(box) {
    const isInside =
      Math.abs(box.x - this.size.width / 2) <= (this.size.width - box.width) / 2 &&
      Math.abs(box.y - this.size.height / 2) <= (this.size.height - HEIGHT) / 2;
    return (
      isInside &&
      !this.#placed.some((other) => collide(box, other)) &&
      !this.nodes.some((node) => covers(box, node, 6))
    );
  }
}
