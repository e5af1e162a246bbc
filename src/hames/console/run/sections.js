// The sections of the details. Each is a list of items, and only an item that has changed is drawn again. So a live run
// leaves alone what the user has opened, selected or focused.

import { fill, h, keyed } from "../lib/dom.js";

/** A section of one value. It is left out if that is undefined. `render` must depend on the value alone. */
export const section = (title, value, render) => listSection(title, value === undefined ? [] : [value], render);

export const listSection = (title, items, render) => ({ title, items, render });

/** It starts closed, and `summary` stands for its title. */
export const folded = (summary, content) => ({ ...content, summary });

/** Gives a function that shows sections in `parent`. Those with no items are left out. */
export function createSections(parent) {
  const made = new Map();
  const arrange = keyed(parent, (title) => made.get(title).element);
  return (sections) => {
    const given = sections.filter((each) => each?.items?.length > 0);
    for (const each of given) {
      if (!made.has(each.title)) made.set(each.title, createSection(each));
      made.get(each.title).show(each);
    }
    arrange(given.map(({ title }) => title));
  };
}

function createSection({ title, summary, render }) {
  const heading = summary ? h("summary") : h("h3", title);
  const body = h(summary ? ".fold-body" : ".pieces");
  const showItems = keyed(body, (item) => h(".piece", render(item)));
  return {
    element: h(summary ? "details.fold" : "section", { "aria-label": summary ? null : title }, heading, body),
    show(next) {
      if (summary) fill(heading, next.summary);
      keepingFocus(body, () => showItems(next.items));
    },
  };
}

/** If an item with the focus is replaced, as when its status changes, the same link in the new one gets the focus. */
function keepingFocus(parent, draw) {
  const targetOf = (element) => element.getAttribute("href") ?? element.dataset.step;
  const focused = document.activeElement;
  const target = parent.contains(focused) && targetOf(focused);
  draw();
  if (!target || focused.isConnected) return;
  [...parent.querySelectorAll("a, button")].find((each) => targetOf(each) === target)?.focus({ preventScroll: true });
}
