// Runs, success rate, latency, tokens, cost and refusals over time.

import { api } from "../lib/api.js";
import { h, redrawn } from "../lib/dom.js";
import { count, duration, percent, plural, short, tokensOf, usd } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { currentRoute, link, remember } from "../lib/routes.js";
import { createChart } from "../parts/chart.js";
import { select } from "../parts/controls.js";
import { exactUsd } from "../parts/figures.js";
import { empty, notice, page, rowLink, table } from "../parts/layout.js";
import { createList, firstMatches, searchFilter } from "../parts/list.js";

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const MOMENT = new Intl.DateTimeFormat([], { ...DAY, ...CLOCK });
const PERIODS = new Map([
  ["1h", { text: "Last hour", step: 120, buckets: 30, ticks: CLOCK }],
  ["24h", { text: "Last 24 hours", step: 3600, buckets: 24, ticks: CLOCK }],
  ["7d", { text: "Last 7 days", step: 21_600, buckets: 28, ticks: DAY }],
  ["30d", { text: "Last 30 days", step: 86_400, buckets: 30, ticks: DAY }],
]);

const of = (name, field, colour) => ({ name, field, colour: `var(--${colour})` });
const ended = ({ succeeded, failed }) => `${count(succeeded)} of ${count(succeeded + failed)} that succeeded or failed`;

const CHARTS = [
  {
    title: "Runs",
    headline: (total) => count(total.runs),
    series: [
      of("Succeeded", "succeeded", "good"),
      of("Failed", "failed", "bad"),
      of("Waiting or blocked", "waiting", "series-2"),
      of("Queued or running", "running", "busy"),
      of("Cancelled", "cancelled", "series-5"),
    ],
    format: short,
    exact: count,
  },
  {
    title: "Success rate",
    headline: (total) => [percent(total.success_rate), h("small", ended(total))],
    series: [of("Succeeded", "success_rate", "good")],
    format: percent,
    lines: true,
    top: 1,
  },
  {
    title: "Latency",
    headline: (total) => [duration(total.p95_s), h("small", "p95")],
    series: [of("p50", "p50_s", "series-0"), of("p95", "p95_s", "series-2")],
    format: duration,
    lines: true,
  },
  {
    title: "Tokens",
    headline: (total) => [
      short(tokensOf(total) ?? 0),
      total.cache_read_tokens > 0 &&
        h("small", `${percent(total.cache_read_tokens / total.input_tokens)} of input cached`),
    ],
    series: [
      of("In, not cached", "uncached_tokens", "series-0"),
      of("Read from cache", "cache_read_tokens", "series-3"),
      of("Written to cache", "cache_write_tokens", "series-2"),
      of("Out", "output_tokens", "series-1"),
    ],
    format: short,
    exact: count,
  },
  {
    title: "Cost",
    headline: (total) => [
      usd(total.usd),
      total.unpriced > 0 && h("small", `without the unpriced calls of ${plural(total.unpriced, "run")}`),
    ],
    series: [of("US dollars", "usd", "series-3")],
    format: usd,
    exact: exactUsd,
  },
  {
    title: "Refusals",
    headline: (total) => count(total.refusals),
    series: [of("Content filter", "refusals", "bad")],
    format: short,
    exact: count,
  },
];

const COLUMNS = [
  ["Name", ({ name, period }) => rowLink(link("charts", null, { period, name }), name), "main"],
  ["Runs", (row) => count(row.runs), "number"],
  ["Success", (row) => percent(row.success_rate), "number"],
  ["p50", (row) => duration(row.p50_s), "number wide"],
  ["p95", (row) => duration(row.p95_s), "number wide"],
  ["Tokens", (row) => count(tokensOf(row)), "number wide"],
  ["Cached", (row) => count(row.cache_read_tokens), "number wide"],
  ["Cost", (row) => [exactUsd(row.usd), row.unpriced > 0 && h("small", `${count(row.unpriced)} unpriced`)], "number"],
  ["Refusals", (row) => count(row.refusals), "number wide"],
];

export async function chartsPage(route) {
  const { name } = route.query;
  let period = PERIODS.has(route.query.period) ? route.query.period : "24h";
  let [names, list] = [[], null];
  const charts = CHARTS.map(createChart);
  const remarks = h(".stack.remarks");
  const showRemarks = redrawn(remarks, (texts) => texts.map((text) => notice("waiting", text)));
  const all = name && h("a", "Show all");

  const refreshSoon = await keepFresh(route.signal, 15_000, async () => {
    const [asked, { step, buckets }] = [period, PERIODS.get(period)];
    const stats = await api.get("stats", { step, buckets, name }, route.signal);
    for (const chart of charts) chart.show(...labelled(stats, PERIODS.get(asked)));
    showRemarks(remarksOn(stats));
    names = stats.names.map((row) => ({ ...row, id: row.name, period: asked }));
    if (all) all.href = link("charts", null, { period: asked });
    list?.refreshSoon();
  });

  list = await createList(route, {
    filters: name ? [] : [searchFilter("Name")],
    view: table(COLUMNS, empty("No such runs in this time")),
    load: async ({ q }, wanted) => firstMatches(names, q, wanted, (row) => row.name),
  });

  function onchange({ target }) {
    period = target.value;
    remember({ ...currentRoute().query, period });
    refreshSoon();
  }

  const options = [...PERIODS].map(([value, { text }]) => [value, text]);
  return page(
    name ? `Charts of ${name}` : "Charts",
    [all, select(options, period, { "aria-label": "Time", onchange })],
    remarks,
    h(
      ".charts",
      charts.map((chart) => chart.element),
    ),
    list.element,
    h("p.muted", "A run counts at the time of its creation. A fork counts only its own calls, and evals are left out."),
  );
}

function labelled({ total, buckets }, { text, step, ticks }) {
  const complete = (figures) => ({
    ...figures,
    uncached_tokens: figures.input_tokens - figures.cache_read_tokens - figures.cache_write_tokens,
  });
  const timed = (bucket) => {
    const start = new Date(bucket.start);
    const label = MOMENT.formatRange(start, new Date(start.getTime() + step * 1000));
    return { ...complete(bucket), label, tick: start.toLocaleString([], ticks) };
  };
  return [{ ...complete(total), label: text }, buckets.map(timed)];
}

const remarksOn = (stats) =>
  [
    stats.only_own && "These are only your own runs. To count everyone's, a key needs the permission runs:read.",
    !stats.complete && `Only the newest ${count(stats.total.runs)} runs are counted.`,
  ].filter(Boolean);
