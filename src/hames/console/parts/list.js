// A live list that pages and searches. Its filters and its length are in the address, so Back and a link bring it back.
// While someone points at a table's rows, picks some or has scrolled into them, they stay in their places.

import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { currentRoute, remember } from "../lib/routes.js";
import { button, field, select } from "./controls.js";

const MOST_SHOWN = 5000;

/**
 * `load(filters, wanted)` gives `{ items, hasMore, total }` for the first `wanted` items, as `api.list` and
 * `firstMatches` do. `total` is optional. `view` shows them: it is a `table`, or any `{ element, show(items) }`.
 * A view with `reset()` is told when the filters change. `filters` are made by `searchFilter` and `choiceFilter`, or
 * are other controls whose `name` is their name in the address.
 *
 * Gives `{ element, refreshSoon, reload }`. `reload` also lets rows move that were held still.
 */
export async function createList({ query, signal }, { load, view, filters = [], pageSize = 50, everyMs = 3000 }) {
  const { shown, ...chosen } = query;
  let wanted = Math.min(Math.max(Number(shown) || 0, pageSize), MOST_SHOWN);
  let [edition, drawnEdition, drawn, heldBack] = [0, -1, [], 0];
  const summary = h("span.muted");
  const more = button("Show more", () => change({}, wanted + pageSize));
  const news = button("Show the latest", reload, "news");
  const oninput = ({ target }) => target.name && change({ [target.name]: target.value });
  const bar = h("search.filters", { oninput }, filters);
  for (const control of bar.querySelectorAll("[name]")) control.value = chosen[control.name] ?? control.value;

  function change(changes, length = pageSize) {
    Object.assign(chosen, changes);
    wanted = length;
    remember({ ...currentRoute().query, ...changes, shown: wanted > pageSize ? wanted : null });
    if (Object.keys(changes).length) reload();
    else refreshSoon();
  }

  function reload() {
    [edition, heldBack] = [edition + 1, 0];
    refreshSoon();
  }

  const refreshSoon = await keepFresh(signal, everyMs, async () => {
    const asked = edition;
    const { items, hasMore, total } = await load({ ...chosen }, Math.min(wanted + heldBack, MOST_SHOWN));
    if (asked !== edition) return; // The filters have changed since, and the next refresh is due.
    const isSameList = drawnEdition === edition;
    if (!isSameList) view.reset?.();
    const mustHold = isSameList && view.identify && isInUse(view.element);
    [drawn, heldBack] = mustHold ? heldStill(drawn, items, view.identify) : [items, 0];
    drawnEdition = edition;
    await view.show(drawn);
    news.hidden = !heldBack && !drawn.some((item) => item.hasLeft);
    more.hidden = !hasMore;
    fill(summary, total > 0 && `${count(items.length)} of ${count(total)}`);
  });

  const element = h(
    ".list",
    filters.length > 0 && bar,
    h(".rows", news, view.element),
    h(".row.center", { "data-gives-way": true }, summary, more),
  );
  return { element, refreshSoon, reload };
}

function isInUse(element) {
  const isScrolled = element.getBoundingClientRect().top < 0;
  return isScrolled || Boolean(element.querySelector("tbody :is(:hover, :focus-visible, :checked)"));
}

/** The rows as they stand, up to date, and then any further page. Also gives how many new rows must wait. */
function heldStill(drawn, items, identify) {
  const fresh = new Map(items.map((item) => [identify(item), item]));
  const known = new Set(drawn.map(identify));
  if (!drawn.every((item) => "id" in item)) return [items, 0]; // Without ids, a changed row looks like a new one.
  const kept = drawn.map((item) => fresh.get(identify(item)) ?? { ...item, hasLeft: true });
  const end = items.findLastIndex((item) => known.has(identify(item))) + 1 || items.length;
  return [[...kept, ...items.slice(end)], items.slice(0, end).filter((item) => !known.has(identify(item))).length];
}

export function searchFilter(placeholder, name = "q") {
  return field("Search", h("input", { type: "search", name, placeholder, maxlength: 200, "data-key": "/" }));
}

/** `options` are [value, text] pairs. */
export const choiceFilter = (label, name, options, any = "Any") =>
  field(label, select([["", any], ...options], "", { name }));

/** Pages and searches a list that the server gives whole. Every word must be in the item's text, in any case. */
export function firstMatches(items, search, wanted, textOf) {
  const terms = (search ?? "").toLowerCase().split(/\s+/);
  const found = items.filter((item) => terms.every((term) => textOf(item).toLowerCase().includes(term)));
  return { items: found.slice(0, wanted), hasMore: found.length > wanted, total: found.length };
}
