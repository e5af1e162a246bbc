// The runs, newest first, with filters that live in the address.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, short, time, tokensOf, tookSeconds, usd, words } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { createBulkActions } from "../parts/bulk.js";
import { field } from "../parts/controls.js";
import { empty, page, rowLink, status, table } from "../parts/layout.js";
import { choiceFilter, createList, searchFilter } from "../parts/list.js";

const STATUSES = ["running", "queued", "waiting", "blocked", "succeeded", "failed", "cancelled"];
const PERIODS = {
  "15m": ["Last 15 minutes", 900],
  "1h": ["Last hour", 3600],
  "24h": ["Last 24 hours", 86_400],
  "7d": ["Last 7 days", 604_800],
};

const COLUMNS = [
  ["Status", (run) => status(run.status), "narrow"],
  ["Run", about, "main"],
  ["User", (run) => run.user, "wide"],
  ["Started", (run) => time(run.created_at), "number"],
  ["Took", (run) => duration(tookSeconds(run)), "number wide"],
  ["Tokens", (run) => short(tokensOf(run.usage)), "number wide"],
  ["Cost", (run) => usd(run.usage.usd), "number wide"],
];

export async function runsPage(route) {
  const bulk = createBulkActions(() => list.refreshSoon());
  const rows = table(
    [bulk.column, ...COLUMNS],
    empty("No runs here", "Runs that fit the filters appear as they start."),
  );
  function show(runs) {
    bulk.show(runs);
    rows.show(runs.map((run) => ({ ...run, output: null, tasks: null })));
  }
  const list = await createList(route, {
    filters: filters(route.query),
    view: { ...rows, show, reset: bulk.clear },
    load: (chosen, wanted) => api.list("runs", asked(chosen), route.signal, wanted),
    everyMs: 2000,
  });
  return page("Runs", h("a.button.primary", { href: link("start") }, "Start a run"), list.element, bulk.element);
}

function asked({ q, status, name, user, thread, tag = "", period, since, until }) {
  const [from, to] = [since, until].map((each) => (period === "custom" && Date.parse(each) ? new Date(each) : null));
  const start = Object.hasOwn(PERIODS, period) ? new Date(Date.now() - PERIODS[period][1] * 1000) : from;
  // A tag that is still being typed has no value yet, and filters nothing.
  const pair = tag.match(/^\s*([^:=]+?)\s*[:=]\s*(.+?)\s*$/);
  return {
    q: q?.trim(),
    status,
    name: name?.trim(),
    user: user?.trim(),
    thread,
    tag: pair && `${pair[1]}:${pair[2]}`,
    since: start?.toISOString(),
    until: to?.toISOString(),
  };
}

/** An exact name or thread comes from a link, so its field is there only then. */
function filters(query) {
  const exact = (label, name, placeholder = "Any") => field(label, h("input", { name, placeholder, maxlength: 200 }));
  const periods = [...Object.entries(PERIODS).map(([value, [text]]) => [value, text]), ["custom", "Between…"]];
  const period = choiceFilter("Time", "period", periods);
  const bounds = [moment("From", "since", query.since), moment("To", "until", query.until)];
  const showBounds = (chosen) => bounds.forEach((bound) => (bound.hidden = chosen !== "custom"));
  period.addEventListener("input", ({ target }) => showBounds(target.value));
  showBounds(query.period);
  return [
    searchFilter("Name, id, user or thread"),
    choiceFilter(
      "Status",
      "status",
      STATUSES.map((name) => [name, words(name)]),
    ),
    query.name && exact("Name", "name"),
    exact("User", "user"),
    query.thread && exact("Thread", "thread"),
    exact("Tag", "tag", "KEY:VALUE"),
    period,
    bounds,
  ];
}

/** It is typed in the user's time zone and kept in UTC, so that a link means the same everywhere. */
function moment(label, name, initial) {
  const utc = h("input", { type: "hidden", name });
  const local = h("input", { type: "datetime-local", oninput });
  const at = new Date(initial);
  if (at.getTime()) local.value = new Date(at - at.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  function oninput() {
    utc.value = Date.parse(local.value) ? new Date(local.value).toISOString() : "";
    utc.dispatchEvent(new Event("input", { bubbles: true }));
  }
  return field(label, [local, utc]);
}

function about(run) {
  const tagLink = (pair) => h("a.tag", { href: link("runs", null, { tag: pair.join(":") }) }, pair.join(": "));
  return [
    h(".clipped", rowLink(link("runs", run.id), run.name), Object.entries(run.tags).map(tagLink)),
    h("small.clipped", h("code", run.id), remark(run)),
  ];
}

function remark({ error, waits: [wait] }) {
  if (error) return h("span.problem", error.message.slice(0, 300));
  return wait && h("span", wait.path ? `${words(wait.kind)} at ${wait.path}` : wait.message);
}
