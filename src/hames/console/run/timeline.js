// The steps as bars over time. Only the rows in sight exist, so a long run draws as fast as a short one.

import { fill, h } from "../lib/dom.js";
import { duration, short } from "../lib/format.js";
import { icon } from "../parts/icons.js";
import { tag } from "../parts/layout.js";
import { PRESENT } from "./trace.js";

const ROW_PX = 30;
const SPARE_ROWS = 10;

/** `onSelect` gets a row, or null for the run itself, which is the first line. */
export function createTimeline(onSelect) {
  const lines = h(".lines", { role: "presentation" });
  const element = h(
    ".timeline",
    {
      role: "listbox",
      "aria-label": "Steps",
      tabindex: 0,
      onscroll: draw,
      onkeydown,
      style: { "--row": `${ROW_PX}px` },
    },
    lines,
  );
  let view = null;
  new ResizeObserver(draw).observe(element);
  // One listener for all lines: a live run replaces them between a press and its release.
  lines.addEventListener("mousedown", ({ target }) => pick(Number(target.closest(".line")?.dataset.index)));

  const selectedIndex = () => view.rows.indexOf(view.selected) + 1;

  function pick(index) {
    if (!Number.isNaN(index)) onSelect(view.rows[Math.min(index, view.rows.length) - 1] ?? null);
  }

  function onkeydown(event) {
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: 15, PageUp: -15, End: Infinity, Home: -Infinity }[event.key];
    if (!by) return;
    event.preventDefault();
    pick(selectedIndex() + by);
  }

  function draw() {
    if (!view) return;
    lines.style.height = `${(view.rows.length + 1) * ROW_PX}px`;
    const first = Math.max(Math.floor(element.scrollTop / ROW_PX) - SPARE_ROWS, 0);
    const end = Math.min(first + Math.ceil(element.clientHeight / ROW_PX) + 2 * SPARE_ROWS, view.rows.length + 1);
    const selected = selectedIndex();
    fill(
      lines,
      Array.from({ length: end - first }, (_, at) => line(view, first + at, first + at === selected)),
    );
    element.setAttribute("aria-activedescendant", `line-${selected}`);
  }

  return {
    element,
    move: (by) => pick(selectedIndex() + by),
    show(next) {
      view = next;
      draw();
    },
    reveal() {
      const top = selectedIndex() * ROW_PX;
      const isInSight = top >= element.scrollTop && top + ROW_PX <= element.scrollTop + element.clientHeight;
      if (!isInSight) element.scrollTop = top - element.clientHeight / 2;
      draw();
    },
  };
}

function line(view, index, isSelected) {
  const { name, depth, kind, mark, status, tokens, from, to } = index
    ? describeRow(view, view.rows[index - 1])
    : describeRun(view);
  const end = to ?? view.nowS;
  const bar = { "--from": from / view.totalS, "--to": Math.min(end / view.totalS, 1) };
  const isBegun = status !== "pending";
  return h(
    ".line",
    {
      id: `line-${index}`,
      role: "option",
      "aria-selected": String(isSelected),
      "aria-label": [name, status, mark].filter(Boolean).join(", "),
      "data-index": index,
      "data-status": status,
      style: { top: `${index * ROW_PX}px`, "--depth": Math.min(depth, 6) },
    },
    h(".line-name", { title: name }, icon(status), h("span", name), tag(mark), h("small", kind)),
    h(".line-track", isBegun && h("span.bar", { style: bar })),
    h(".line-figure.wide", isBegun && tokens > 0 && `${short(tokens)} tok`),
    h(".line-figure", isBegun && duration(Math.max(end - from, 0))),
  );
}

function describeRow({ trace, seq, hasEnded }, { span, inner, depth }) {
  const { name } = span;
  const kind = span.target ?? inner?.target ?? span.type;
  const marks = {
    edited: span.lastAt(seq)?.edited,
    rejected: (inner ?? span).wasRejected(seq),
    undone: trace.wasUndone(span, seq) || (inner && trace.wasUndone(inner, seq)),
  };
  return {
    name,
    depth: depth + 1,
    kind: kind !== name && kind,
    mark: Object.keys(marks).find((each) => marks[each]),
    status: span.statusAt(seq, hasEnded),
    tokens: span.tokensAt(seq),
    ...span.extentAt(seq),
  };
}

function describeRun({ run, trace, seq }) {
  return { name: run.name, depth: 0, status: seq === PRESENT ? run.status : trace.statusAt(seq), from: 0 };
}
