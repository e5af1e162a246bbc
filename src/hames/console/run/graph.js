// A workflow's tasks in columns, each with its state.

import { fill, h, svg } from "../lib/dom.js";
import { icon } from "../parts/icons.js";

const WIDTH = 156;
const HEIGHT = 48;
const COLUMN = WIDTH + 40;
const ROW = HEIGHT + 18;

/** `show(statusOf, selected)` paints the tasks. Without `onSelect`, the graph is only a picture. */
export function createGraph({ nodes, edges }, onSelect) {
  const places = layOut(nodes, edges);
  const extent = (axis, size) => Math.max(0, ...[...places.values()].map((place) => place[axis])) + size;
  const [width, height] = [extent("x", WIDTH), extent("y", HEIGHT + 12)];
  const tasks = new Map(nodes.map((node) => [node.name, task(node, places.get(node.name), onSelect)]));
  const lines = edges.map((edge) =>
    svg("path", { d: curve(places.get(edge.from), places.get(edge.to)), class: edge.kind }),
  );
  const style = { width: `${width}px`, height: `${height}px` };
  const element = h(
    ".graph",
    { role: "group", "aria-label": "Graph", tabindex: onSelect ? null : 0 },
    h(".canvas", { style }, svg("svg.edges", { width, height, "aria-hidden": "true" }, lines), [...tasks.values()]),
  );
  function show(statusOf, selected) {
    for (const [name, each] of tasks) {
      const status = statusOf(name);
      each.ariaPressed = name === selected;
      if (each.dataset.status === status) continue;
      each.dataset.status = status;
      each.ariaLabel = `${name}, ${status}`;
      fill(each.firstChild, icon(status));
    }
  }
  function reveal(name) {
    const place = places.get(name);
    if (!place) return;
    element.scrollTo(place.x + WIDTH / 2 - element.clientWidth / 2, place.y + HEIGHT - element.clientHeight / 2);
  }
  return { element, show, reveal };
}

function task(node, { x, y }, onSelect) {
  const notes = [
    node.for_each != null && "each",
    node.condition != null && "if",
    node.approval && "approval",
    node.role,
  ];
  const about = [node.target ?? node.type, ...notes].filter(Boolean).join(" · ");
  return h(
    onSelect ? "button.task" : ".task",
    {
      title: [node.name, about, node.description].filter(Boolean).join("\n"),
      style: { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` },
      onclick: onSelect && (() => onSelect(node.name)),
    },
    h("span.task-state"),
    h("span.task-text", h("strong", node.name), h("small", about)),
  );
}

/** Each task goes near the mean height of those before it, so that few edges cross. */
function layOut(nodes, edges) {
  const sources = Map.groupBy(edges, (edge) => edge.to);
  const columns = [...Map.groupBy(nodes, (node) => node.level)].sort(([one], [other]) => one - other);
  const places = new Map();
  const pull = ({ name }) => {
    const heights = (sources.get(name) ?? []).map((edge) => places.get(edge.from)?.y ?? 0);
    return heights.reduce((sum, y) => sum + y, 0) / (heights.length || 1);
  };
  const tallest = Math.max(...columns.map(([, column]) => column.length));
  for (const [level, column] of columns) {
    const top = tallest > 4 ? 0 : (tallest - column.length) / 2;
    column.sort((one, other) => pull(one) - pull(other));
    column.forEach((node, row) => places.set(node.name, { x: level * COLUMN, y: (top + row) * ROW }));
  }
  return places;
}

/** An edge that skips columns runs below the tasks between, or it would seem to come from them. */
function curve(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const gap = COLUMN - WIDTH;
  const bend = (x, yFrom, yTo) => `C${x + gap / 2} ${yFrom} ${x + gap / 2} ${yTo} ${x + gap} ${yTo}`;
  const lane = Math.max(y1, y2) + ROW / 2;
  const path = x2 - x1 > gap ? `${bend(x1, y1, lane)}H${x2 - gap}${bend(x2 - gap, lane, y2)}` : bend(x1, y1, y2);
  return `M${x1} ${y1}${path}m-5 -3.5l5 3.5l-5 3.5`;
}
