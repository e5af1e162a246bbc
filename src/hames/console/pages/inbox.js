// All that runs need from people. What is blocked comes first.

import { api } from "../lib/api.js";
import { fill, h, keyed } from "../lib/dom.js";
import { keepFresh } from "../lib/live.js";
import { link } from "../lib/routes.js";
import { empty, page } from "../parts/layout.js";
import { waitCard } from "../parts/waits.js";

const SHOWN = 100;
const TABS = [
  ["", "All"],
  ["approval", "Approvals"],
  ["question", "Questions"],
  ["signal", "Signals"],
  ["in_doubt", "In doubt"],
];

export async function inboxPage({ query: { kind = "" }, signal }) {
  const [cards, rest] = [h(".stack"), h("div")];
  const show = keyed(cards, (wait) => waitCard(wait, () => refreshSoon()));
  // Cards keep their order, and new ones go below: a button must not move away under a click.
  const order = new Map();
  const refreshSoon = await keepFresh(signal, 3000, async () => {
    const { items, hasMore } = await api.list("waits", { kind }, signal, SHOWN);
    for (const wait of items.sort((one, other) => urgency(other) - urgency(one))) {
      order.set(wait.id, order.get(wait.id) ?? order.size);
    }
    show(items.sort((one, other) => order.get(one.id) - order.get(other.id)).slice(0, SHOWN));
    if (!items.length)
      fill(rest, empty("Nothing waits for you", "Approvals, questions, signals and effects in doubt appear here."));
    else fill(rest, (hasMore || items.length > SHOWN) && h("p.muted", "More appear as these are answered."));
  });
  const tab = ([value, text]) =>
    h("a", { href: link("inbox", null, { kind: value }), "aria-current": value === kind && "true" }, text);
  const element = page("Inbox", h("nav.tabs", { "aria-label": "Kinds" }, TABS.map(tab)), cards, rest);
  element.classList.add("reading");
  return element;
}

const urgency = ({ kind, may_answer }) => (may_answer ? ({ signal: 1, question: 2, approval: 2 }[kind] ?? 3) : 0);
