// Line icons on a grid of 16. Each status has a shape of its own, so none rests on colour alone.

import { svg } from "../lib/dom.js";

const RING = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2";
const TICK = `${RING}M5.5 8.2l1.8 1.8 3.2-3.6`;
const CROSS = `${RING}M6 6l4 4M10 6l-4 4`;
const WARNING = "M8 2.5l6 10.5H2zM8 6.5v3M8 11.3v.1";
const CLOCK = `${RING}M8 5v3l2 1.5`;

const PATHS = {
  runs: "M2.5 4h7M5 8h8.5M3.5 12h6",
  inbox: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 1.5h3l1-1.5H14",
  start: "M4.5 2.8v10.4L13 8z",
  chat: "M2.5 3h11v8H7l-3 2.5V11H2.5z",
  memory: "M4 2.5h8v11l-4-3-4 3z",
  charts: "M2.5 2.5v11h11M5 10l2.5-3.5 2 2L13 4",
  tools: "M5.5 2v3M10.5 2v3M3.5 5h9v2a4.5 4.5 0 0 1-9 0zM8 11.5V14",
  evals: "M6 2h4M6.5 2v4L3 13.5h10L9.5 6V2M4.6 10h6.8",
  rollouts: "M2 8h4l3-4h5M6 8l3 4h5M12 2l2 2-2 2M12 10l2 2-2 2",
  theme: "M13.5 9.5A6 6 0 0 1 6.5 2.5a6 6 0 1 0 7 7",
  leave: "M6 2.5H3v11h3M10 5l3 3-3 3M13 8H6.5",
  keys: "M1.5 4h13v8h-13zM4.5 7h.1M8 7h.1M11.5 7h.1M5 9.5h6",
  previous: "M10 3.5L5.5 8l4.5 4.5",
  next: "M6 3.5L10.5 8 6 12.5",
  succeeded: TICK,
  healthy: TICK,
  promoted: TICK,
  failed: CROSS,
  down: CROSS,
  rolled_back: CROSS,
  blocked: WARNING,
  degraded: WARNING,
  waiting: CLOCK,
  held: CLOCK,
  running: "M8 2a6 6 0 1 1-6 6",
  cancelled: `${RING}M4 12l8-8`,
  skipped: `${RING}M5.5 8h5`,
};

export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: PATHS[name] ?? RING }));
}
