// A live list that pages and searches. Its filters and its length are in the address, so Back and a link bring it back.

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
  let [edition, drawnEdition] = [0, 0];
  const summary = h("span.muted", { role: "status" });
  const more = button("Show more", () => change({}, wanted + pageSize));
  const bar = h("search.filters", { oninput: ({ target }) => change({ [target.name]: target.value }) }, filters);
  for (const control of bar.querySelectorAll("[name]")) control.value = chosen[control.name] ?? control.value;

  function change(changes, length = pageSize) {
    Object.assign(chosen, changes);
    wanted = length;
    remember({ ...currentRoute().query, ...changes, shown: wanted > pageSize ? wanted : null });
    if (Object.keys(changes).length) edition += 1;
    refreshSoon();
  }

  const refreshSoon = await keepFresh(signal, everyMs, async () => {
    const asked = edition;
    const { items, hasMore, total } = await load({ ...chosen }, wanted);
    if (asked !== edition) return; // The filters have changed since, and the next refresh is due.
    if (drawnEdition !== edition) view.reset?.();
    drawnEdition = edition;
    view.show(items);
    more.hidden = !hasMore;
    const text = total > 0 ? `${count(items.length)} of ${count(total)}` : "";
    if (summary.textContent !== text) fill(summary, text);
  });

  function reload() {
    edition += 1;
    refreshSoon();
  }

  const element = h(".list", filters.length > 0 && bar, view.element, h(".row.center", summary, more));
  return { element, refreshSoon, reload };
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
