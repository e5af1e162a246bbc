// The pieces that pages are made of.

import { fill, h, keyed } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { icon } from "./icons.js";

export function page(title, aside, ...content) {
  return h(".page", h("header.page-head", h("h1", title), h(".row", aside)), content);
}

export const card = (title, ...content) => h("section.card", title && h("h2", title), content);

export const empty = (title, hint) => h(".empty", h("strong", title), hint && h("p", hint));

export const status = (name) => h("span.status", { "data-status": name }, icon(name), words(name));

export const tag = (text) => text && h("span.tag", text);

export const notice = (state, ...content) => h(".notice", { "data-status": state }, icon(state), h("div", content));

/** Labelled values in a row. Those with no value are left out. */
export function facts(entries) {
  const given = Object.entries(entries).filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    given.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

/** Its content is made when it is first opened. */
export function fold(summary, render, open = false) {
  const body = h(".fold-body", open && render());
  const ontoggle = () => body.firstChild || fill(body, render());
  return h("details.fold", { open, ontoggle }, h("summary", summary), body);
}

/**
 * A column is [heading, cell(item), class]: "number" aligns right, and "wide" is left out on a phone.
 * A click on a row follows the row's link, if it has one. An item with an `id` keeps its row as it changes.
 */
export function table(columns, whenEmpty) {
  const body = h("tbody", { onclick: followRowLink });
  const cells = (item) => columns.map(([, cell, kind]) => h("td", { class: kind }, cell(item)));
  const drawn = new WeakMap(); // For each row, its item and its cells as they were made, before any user's change.
  function draw(row, item) {
    const before = drawn.get(row);
    if (before?.item === JSON.stringify(item)) return row;
    const made = cells(item);
    drawn.set(row, { item: JSON.stringify(item), cells: made.map((cell) => cell.cloneNode(true)) });
    if (before) made.forEach((cell, at) => cell.isEqualNode(before.cells[at]) || replace(row.cells[at], cell));
    else fill(row, made);
    row.classList.toggle("left", Boolean(item.hasLeft));
    return row;
  }
  const showRows = keyed(body, (item) => draw(h("tr"), item), identify, draw);
  const head = h(
    "thead",
    h(
      "tr",
      columns.map(([heading, , kind]) => h("th", { class: kind, scope: "col" }, heading)),
    ),
  );
  const rest = h("div", { hidden: true }, whenEmpty);
  const element = h(".table", h("table", head, body), rest);
  const show = (items) => {
    showRows(items);
    rest.hidden = items.length > 0;
    return element;
  };
  return { element, show, identify };
}

const identify = (item) => item.id ?? JSON.stringify(item);

function replace(cell, next) {
  const controls = (parent) => [...parent.querySelectorAll("a, button, input, summary")];
  const focused = controls(cell).indexOf(document.activeElement);
  cell.replaceWith(next);
  controls(next)[focused]?.focus({ preventScroll: true });
}

export const rowLink = (href, ...content) => h("a.row-link", { href }, content);

/** A share from 0 to 1, with the interval that it likely lies in. */
export function meter(share, interval) {
  const [low, high] = interval ?? [];
  const range = interval && h("span.meter-range", { style: { "--from": low, "--to": high } });
  return h("span.meter", { "aria-hidden": "true" }, h("span.meter-fill", { style: { "--to": share ?? 0 } }), range);
}

function followRowLink({ target }) {
  if (!target.closest("a, button, summary, label") && getSelection().isCollapsed) {
    target.closest("tr")?.querySelector(".row-link")?.click();
  }
}
