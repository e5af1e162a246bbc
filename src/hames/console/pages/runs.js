// The runs, newest first, with filters that live in the address.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { duration, short, time, tokensOf, tookSeconds, usd, words } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { link, remember } from "../lib/routes.js";
import { button, field, select } from "../parts/controls.js";
import { empty, page, rowLink, status, table } from "../parts/layout.js";

const PAGE = 50;
const STATUSES = ["running", "queued", "waiting", "blocked", "succeeded", "failed", "cancelled"];
const PERIODS = {
  "15m": ["Last 15 minutes", 900],
  "1h": ["Last hour", 3600],
  "24h": ["Last 24 hours", 86_400],
  "7d": ["Last 7 days", 604_800],
};

const COLUMNS = [
  ["Status", (run) => status(run.status), "narrow"],
  [
    "Run",
    (run) => [rowLink(link("runs", run.id), run.name), h("small.clipped", h("code", run.id), remark(run))],
    "main",
  ],
  ["User", (run) => run.user, "wide"],
  ["Started", (run) => time(run.created_at), "number"],
  ["Took", (run) => duration(tookSeconds(run)), "number wide"],
  ["Tokens", (run) => short(tokensOf(run.usage)), "number wide"],
  ["Cost", (run) => usd(run.usage.usd), "number wide"],
];

export async function runsPage({ query, signal }) {
  const filters = { ...query };
  let wanted = PAGE;
  const list = table(COLUMNS, empty("No runs here", "Runs that fit the filters appear as they start."));
  const more = h(".row.center");
  const showMore = () => {
    wanted += PAGE;
    refreshSoon();
  };
  const older = button("Show older runs", showMore);
  const refreshSoon = await keepFresh(signal, 2000, async () => {
    const { items, hasMore } = await api.list(
      "runs",
      { ...asked(filters), limit: Math.min(wanted, 500) },
      signal,
      wanted,
    );
    list.show(items.map((run) => ({ ...run, output: null, tasks: null })));
    if (hasMore !== older.isConnected) fill(more, hasMore && older);
  });
  const bar = filterBar(filters, (await api.get("definitions", {}, signal)).items, () => {
    wanted = PAGE;
    remember(filters);
    refreshSoon();
  });
  return page("Runs", h("a.button.primary", { href: link("start") }, "Start a run"), bar, list.element, more);
}

function asked({ status, name, user, thread, period, since, until }) {
  const [from, to] = [since, until].map((local) => (period === "custom" && Date.parse(local) ? new Date(local) : null));
  const start = Object.hasOwn(PERIODS, period) ? new Date(Date.now() - PERIODS[period][1] * 1000) : from;
  return {
    status,
    name: name?.trim(),
    user: user?.trim(),
    thread,
    since: start?.toISOString(),
    until: to?.toISOString(),
  };
}

function filterBar(filters, definitions, onChanged) {
  const input = (name, attributes) => h("input", { name, value: filters[name], maxlength: 200, ...attributes });
  const choice = (name, any, options) => select([["", any], ...options], filters[name], { name });
  const periods = [...Object.entries(PERIODS).map(([value, [text]]) => [value, text]), ["custom", "Between…"]];
  const bounds = [
    ["From", "since"],
    ["To", "until"],
  ].map(([label, name]) => field(label, input(name, { type: "datetime-local" })));
  const showBounds = () => bounds.forEach((bound) => (bound.hidden = filters.period !== "custom"));
  function oninput({ target }) {
    filters[target.name] = target.value;
    showBounds();
    onChanged();
  }
  showBounds();
  return h(
    "search.filters",
    { oninput },
    field(
      "Status",
      choice(
        "status",
        "Any",
        STATUSES.map((name) => [name, words(name)]),
      ),
    ),
    field("Name", input("name", { list: "names", placeholder: "Any", "data-key": "/" })),
    field("User", input("user", { placeholder: "Any" })),
    filters.thread && field("Thread", input("thread")),
    field("Time", choice("period", "Any", periods)),
    bounds,
    h(
      "datalist",
      { id: "names" },
      definitions.map(({ name }) => h("option", { value: name })),
    ),
  );
}

function remark({ error, waits: [wait] }) {
  if (error) return h("span.problem", error.message.slice(0, 300));
  return wait && h("span", `${words(wait.kind)}${wait.path && ` at ${wait.path}`}`);
}
