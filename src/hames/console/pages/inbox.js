// All that runs need from people. What this user may answer comes first, and of that what blocks a run.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { button } from "../parts/controls.js";
import { empty, page } from "../parts/layout.js";
import { createList, searchFilter } from "../parts/list.js";
import { createWaitList } from "../parts/waits.js";

const BLOCKING = ["in_doubt", "undo_failed", "diverged", "crashing"];
const TABS = { "": "All", approval: "Approvals", question: "Questions", signal: "Signals", blocked: "Blocked" };

const kindsOf = (tab) => (tab === "blocked" ? BLOCKING : tab ? [tab] : []);

export async function inboxPage(route) {
  const { kind = "" } = route.query;
  const tabs = createTabs(kind);
  const cards = createWaitList(() => list.refreshSoon());
  const none = empty("Nothing waits for you", "Approvals, questions, signals and effects in doubt appear here.");
  const noMatch = empty("No open wait matches the search");
  const partial = h("p.muted", "So many runs wait that only the newest are counted and searched.");

  async function load({ q }, wanted) {
    const found = await api.list("inbox", { kind: kindsOf(kind), q }, route.signal, wanted);
    tabs.show(found.counts, q);
    none.hidden = found.total > 0 || Boolean(q);
    noMatch.hidden = found.total > 0 || !q;
    partial.hidden = !found.is_partial;
    return found;
  }

  const view = { ...cards, element: h(".stack", cards.element, none, noMatch, partial) };
  const filters = [searchFilter("Tool, user, run or argument"), button("Clear what is answered", () => list.reload())];
  const list = await createList(route, { load, view, filters, pageSize: 25 });
  const element = page("Inbox", tabs.element, list.element);
  element.classList.add("reading");
  return element;
}

function createTabs(chosen) {
  const tabs = Object.entries(TABS).map(([kind, title]) => {
    const number = h("small");
    return { kind, number, element: h("a", { "aria-current": kind === chosen && "true" }, title, " ", number) };
  });
  function show(counts, q) {
    for (const { kind, number, element } of tabs) {
      const kinds = kind ? kindsOf(kind) : Object.keys(counts);
      fill(number, count(kinds.reduce((sum, each) => sum + (counts[each] ?? 0), 0)));
      element.href = link("inbox", null, { kind, q });
    }
  }
  return {
    element: h(
      "nav.tabs",
      { "aria-label": "Kinds" },
      tabs.map((tab) => tab.element),
    ),
    show,
  };
}
