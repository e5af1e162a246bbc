// What agents remember about a user. A fact that is forgotten keeps its place, so the next never slides under a click.

import { api, session } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { may } from "../lib/permissions.js";
import { go } from "../lib/routes.js";
import { action, outcome } from "../parts/action.js";
import { field, submit } from "../parts/controls.js";
import { empty, page } from "../parts/layout.js";
import { createList, firstMatches, searchFilter } from "../parts/list.js";
import { text } from "../parts/values.js";

export async function memoryPage(route) {
  const user = route.name ?? session.me.user;
  const path = `memory/${encodeURIComponent(user)}`;
  const view = createFactList(path, user === session.me.user || may("runs:manage"));
  async function load({ q }, wanted) {
    const { items } = await api.get(path, {}, route.signal);
    view.markAllBut(items);
    return firstMatches(items, q, wanted, (fact) => fact.text);
  }
  const list = await createList(route, { load, view, filters: [searchFilter("Words in a fact")] });
  const about = h("p.muted", "Agents with a memory of their user begin each turn with these facts.");
  return page(`Memory of ${user}`, userForm(), about, list.element);
}

function userForm() {
  const name = h("input", { required: true, maxlength: 200 });
  const onsubmit = (event) => {
    event.preventDefault();
    go("memory", name.value);
  };
  return h("form.row.other-user", { onsubmit }, field("Another user", name), submit("Show", ""));
}

function createFactList(path, mayForget) {
  const [facts, rest] = [h(".stack"), h("div")];
  const shown = new Map();
  const keyOf = ({ id, at }) => `${id} ${at}`; // A fact that is remembered again has the same id.
  return {
    element: h("div", facts, rest),
    show(items) {
      for (const fact of items.filter((each) => !shown.has(keyOf(each)))) {
        shown.set(keyOf(fact), factCard(path, fact, mayForget));
        facts.append(shown.get(keyOf(fact)).element);
      }
      fill(rest, !shown.size && empty("No facts"));
    },
    markAllBut(remembered) {
      const keys = new Set(remembered.map(keyOf));
      for (const [key, card] of shown) if (!keys.has(key)) card.markGone();
    },
    reset() {
      shown.clear();
      fill(facts);
    },
  };
}

function factCard(path, fact, mayForget) {
  let isGone = false;
  async function act() {
    const { forgotten } = await api.delete(`${path}/${encodeURIComponent(fact.id)}`);
    isGone = true;
    return forgotten ? "Forgotten" : outcome("skipped", "Already forgotten");
  }
  const form = action({ act, buttons: mayForget && submit("Forget", "danger") });
  return {
    element: h("article.card.fact", h("div", text(fact.text), h("small", time(fact.at))), form),
    markGone() {
      if (!isGone) form.conclude(outcome("skipped", "Already forgotten"));
      isGone = true;
    },
  };
}
