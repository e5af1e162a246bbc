// Success rate, latency, tokens, cost and refusals over time.

import { api } from "../lib/api.js";
import { h, redrawn } from "../lib/dom.js";
import { count, duration, percent, plural, short, tokensOf, usd } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { go, link } from "../lib/routes.js";
import { chart } from "../parts/chart.js";
import { select } from "../parts/controls.js";
import { empty, notice, page, rowLink, table } from "../parts/layout.js";

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const PERIODS = new Map([
  ["1h", { text: "Last hour", step: 120, buckets: 30, labels: CLOCK }],
  ["24h", { text: "Last 24 hours", step: 3600, buckets: 24, labels: CLOCK }],
  ["7d", { text: "Last 7 days", step: 21_600, buckets: 28, labels: { ...DAY, ...CLOCK } }],
  ["30d", { text: "Last 30 days", step: 86_400, buckets: 30, labels: { ...DAY, timeZone: "UTC" } }],
]);

export async function chartsPage({ query: { period: chosen, name }, signal }) {
  const period = PERIODS.has(chosen) ? chosen : "24h";
  const { step, buckets, labels } = PERIODS.get(period);
  const label = (bucket) => new Date(bucket.start).toLocaleString([], labels);
  const content = h(".stack");
  const show = redrawn(content, (stats) => {
    if (!stats.total.runs) return empty("No runs in this time");
    return [
      !stats.complete && notice("waiting", `Only the newest ${count(stats.total.runs)} runs are counted.`),
      h(
        ".charts",
        chartsOf(stats.total).map((each) => chart(each, stats.buckets, label)),
      ),
      stats.total.unpriced > 0 &&
        h("p.muted", `The cost leaves out ${plural(stats.total.unpriced, "run")} with a model that has no price.`),
      table(columns(period)).show(stats.names),
    ];
  });
  await keepFresh(signal, 15_000, async () => show(await api.get("stats", { step, buckets, name }, signal)));
  const onchange = ({ target }) => go("charts", null, { period: target.value, name });
  const periods = select(
    [...PERIODS].map(([value, { text }]) => [value, text]),
    period,
    { "aria-label": "Time", onchange },
  );
  const all = name && h("a", { href: link("charts", null, { period }) }, "Show all");
  return page(name ? `Charts of ${name}` : "Charts", [all, periods], content);
}

function chartsOf(total) {
  const of = (name, field, colour) => ({ name, field, colour: `var(--${colour})` });
  const outcomes = [of("Succeeded", "succeeded", "good"), of("Failed", "failed", "bad")];
  const rates = [of("Succeeded, of those that ended", "success_rate", "good")];
  const latencies = [of("p50", "p50_s", "series-0"), of("p95", "p95_s", "series-2")];
  const tokens = [of("In", "input_tokens", "series-0"), of("Out", "output_tokens", "series-1")];
  const refusals = [of("Stopped by a content filter", "refusals", "bad")];
  return [
    { title: "Runs", headline: count(total.runs), series: outcomes, format: short },
    {
      title: "Success rate",
      headline: percent(total.success_rate),
      series: rates,
      format: percent,
      lines: true,
      top: 1,
    },
    { title: "Latency", headline: `${duration(total.p95_s)} p95`, series: latencies, format: duration, lines: true },
    { title: "Tokens", headline: short(tokensOf(total) ?? 0), series: tokens, format: short },
    { title: "Cost", headline: usd(total.usd), series: [of("US dollars", "usd", "series-3")], format: usd },
    { title: "Refusals", headline: count(total.refusals), series: refusals, format: short },
  ];
}

const columns = (period) => [
  ["Name", ({ name }) => rowLink(link("charts", null, { period, name }), name), "main"],
  ["Runs", (row) => count(row.runs), "number"],
  ["Success", (row) => percent(row.success_rate), "number"],
  ["p50", (row) => duration(row.p50_s), "number wide"],
  ["p95", (row) => duration(row.p95_s), "number"],
  ["Tokens", (row) => short(tokensOf(row)), "number wide"],
  ["Cost", (row) => usd(row.usd), "number wide"],
  ["Refusals", (row) => count(row.refusals), "number wide"],
];
