// Each canary beside the version that it would replace.

import { api } from "../lib/api.js";
import { fill, h, keyed } from "../lib/dom.js";
import { count, duration, percent, time, words } from "../lib/format.js";
import { meanCost, rateBar, warningNotice } from "../parts/figures.js";
import { empty, facts, page, status, table, tag } from "../parts/layout.js";
import { choiceFilter, createList, firstMatches, searchFilter } from "../parts/list.js";

const STATES = ["running", "held", "promoted", "rolled_back"];
const MOST_CHANGES_SHOWN = 8;

const failures = ({ runs, failed, failure_rate, interval }) =>
  h(
    "div",
    { "data-status": "failed" },
    rateBar(failure_rate, runs ? interval : null),
    h("small", `${count(failed)} of ${count(runs)}`),
  );

const COLUMNS = [
  ["Version", (arm) => [h("strong.text", arm.version), " ", tag(arm.role)], "main"],
  ["Ended runs", (arm) => count(arm.runs), "number wide"],
  ["Failed", failures],
  ["Tokens a run", (arm) => count(arm.tokens), "number wide"],
  ["Cost a run", meanCost, "number"],
  ["Mean time", (arm) => duration(arm.mean_s), "number wide"],
];

export async function rolloutsPage(route) {
  async function load({ q, state }, wanted) {
    const { items } = await api.get("rollouts", {}, route.signal);
    const inState = items.filter((each) => !state || each.state === state);
    return firstMatches(inState, q, wanted, (each) => each.name);
  }

  const filters = [
    searchFilter("Name"),
    choiceFilter(
      "State",
      "state",
      STATES.map((state) => [state, words(state)]),
    ),
  ];
  const list = await createList(route, { filters, view: cards(), load, pageSize: 20, everyMs: 5000 });
  return page("Rollouts", h("span.muted", "Rollouts are steered from the command line"), list.element);
}

function cards() {
  const [stack, rest] = [h(".stack"), h("div")];
  const showCards = keyed(stack, rolloutCard);
  const none = empty("No rollouts here", [h("code", "hames rollout"), " gives a new version a share of the runs."]);
  function show(items) {
    showCards(items);
    fill(rest, !items.length && none);
  }
  return { element: h("div", stack, rest), show };
}

function rolloutCard({ name, kind, state, serving, sticky, reason, warnings, changed_at, history, stable, canary }) {
  const arms = canary && [
    { ...stable, role: "stable" },
    { ...canary, role: "canary" },
  ];
  const shares = Object.entries(serving).map(([version, share]) => `${percent(share)} get version ${version}`);
  const isOver = state === "promoted" || state === "rolled_back";
  return h(
    "section.card.rollout",
    { "aria-label": name },
    h("header.row", h("h2.text", name), tag(kind), status(state)),
    warnings.map(warningNotice),
    facts({
      "New runs": shares.join(", "),
      "Split by": state === "running" && sticky,
      [`${words(state)} since`]: changed_at && time(changed_at),
      Why: reason,
    }),
    arms && table(COLUMNS).show(arms),
    isOver && h("p.muted", "The figures are of the time in which the canary was running."),
    history.length > 1 &&
      h("ol.changes", { "aria-label": "Changes" }, history.slice(-MOST_CHANGES_SHOWN).reverse().map(change)),
  );
}

function change({ at, state, share, reason }) {
  const what = state === "running" ? `Canary at ${percent(share)}` : words(state);
  return h("li", time(at), h("span.text", what, reason && `: ${reason}`));
}
