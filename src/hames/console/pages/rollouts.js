// Each canary beside the version that it would replace.

import { api } from "../lib/api.js";
import { h, redrawn } from "../lib/dom.js";
import { count, duration, percent, short, time, usd } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { empty, facts, meter, page, status, table, tag } from "../parts/layout.js";

const failures = (arm) =>
  h(".rate", { "data-status": "failed" }, meter(arm.failure_rate, arm.interval), h("b", percent(arm.failure_rate)));

const COLUMNS = [
  ["Version", (arm) => [h("strong", arm.version), " ", tag(arm.role)], "main"],
  ["Runs", (arm) => count(arm.runs), "number"],
  ["Failed", failures],
  ["Tokens a run", (arm) => short(arm.tokens), "number wide"],
  ["Cost a run", (arm) => usd(arm.usd), "number wide"],
  ["Mean time", (arm) => duration(arm.mean_s), "number wide"],
];

export async function rolloutsPage({ signal }) {
  const content = h(".stack");
  const none = () => empty("No rollouts", [h("code", "hames rollout"), " gives a new version a share of the runs."]);
  const show = redrawn(content, (items) => (items.length ? items.map(rolloutCard) : none()));
  await keepFresh(signal, 5000, async () => show((await api.get("rollouts", {}, signal)).items));
  return page("Rollouts", h("span.muted", "Rollouts are steered from the command line"), content);
}

function rolloutCard({ name, state, serves, share, sticky, reason, started_at, stable, canary }) {
  const arms = [{ ...stable, role: "stable" }, canary && { ...canary, role: "canary" }].filter(Boolean);
  return h(
    "section.card",
    h("header.row", h("h2", name), status(state)),
    reason && h("p", reason),
    facts({
      Serves: serves,
      "Canary's share": canary && percent(share),
      Sticky: sticky,
      Started: time(started_at),
    }),
    table(COLUMNS).show(arms),
  );
}
