// Evals, and one eval's variants side by side, case by case.

import { api } from "../lib/api.js";
import { h, redrawn } from "../lib/dom.js";
import { count, duration, NONE, percent, plural, time } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { link } from "../lib/routes.js";
import { meanCost, rateBar, warningNotice } from "../parts/figures.js";
import { icon } from "../parts/icons.js";
import { card, empty, facts, meter, notice, page, rowLink, table } from "../parts/layout.js";
import { choiceFilter, createList, searchFilter } from "../parts/list.js";

const MOST_IN_A_PAGE = 500;
const STATES = {
  running: ["running", "Running"],
  interrupted: ["blocked", "Interrupted"],
  ended: ["succeeded", "Ended"],
};

export const evalsPage = (route) => (route.name ? comparison(route) : overview(route));

function progress({ state, done, total }) {
  const [tone, text] = STATES[state];
  return [
    h("span.status", { "data-status": tone }, icon(tone), text),
    done < total && h("small", `${count(done)} of ${plural(total, "run")}`),
  ];
}

async function overview(route) {
  const rate = ({ label, pass_rate }) => h(".variant", h("span.text", label), rateBar(pass_rate));
  const columns = [
    ["Eval", (each) => [rowLink(link("evals", each.id), each.name), h("small.text", each.dataset)]],
    ["Passed", (each) => each.variants.map(rate)],
    ["State", progress],
    ["Cases", (each) => count(each.cases), "number wide"],
    ["Started", (each) => time(each.created_at), "number wide"],
  ];
  const list = await createList(route, {
    filters: [searchFilter("Name or dataset")],
    view: table(
      columns,
      empty("No evals here", [h("code", "hames eval"), " runs a dataset, and its results appear here."]),
    ),
    load: ({ q }, wanted) => api.list("evals", { q }, route.signal, wanted),
    pageSize: 20,
    everyMs: 5000,
  });
  return page("Evals", null, h(".evals", list.element));
}

async function comparison(route) {
  const path = `evals/${encodeURIComponent(route.name)}`;
  const summary = h(".stack");
  const showSummary = redrawn(summary, summaryOf);
  let evaluation;
  await keepFresh(route.signal, 3000, async () => {
    if (evaluation?.state !== "ended")
      showSummary((evaluation = await api.get(path, { results: false }, route.signal)));
  });

  // Each page has the server read all results, so the cases are asked for again only when something has changed.
  let loaded;
  async function load({ q, only }, wanted) {
    const key = JSON.stringify([q, only, wanted, evaluation.done]);
    const query = { q, only, limit: Math.min(wanted, MOST_IN_A_PAGE) };
    if (loaded?.key !== key) loaded = { key, ...(await api.list(`${path}/cases`, query, route.signal, wanted)) };
    return { ...loaded, items: loaded.items.slice(0, wanted).map((each) => ({ ...each, id: each.case })) };
  }

  const { variants } = evaluation;
  const choices = [["failed", "Failed"], variants.length > 1 && ["differing", "Variants differ"]].filter(Boolean);
  const columns = [
    ["Case", (row) => [h("strong.text", row.case), row.input && h("small.text", row.input)]],
    ...variants.map(({ label }) => [label, (row) => outcomes(label, row.results)]),
  ];
  const cases = await createList(route, {
    filters: [searchFilter("Case, input, reason"), choiceFilter("Cases", "only", choices, "All")],
    view: table(columns, empty("No such cases")),
    load,
  });
  return page(`Eval of ${evaluation.name}`, null, summary, h(".cases", cases.element));
}

function summaryOf(evaluation) {
  const { state, dataset, cases, repeats, created_at, warnings, variants } = evaluation;
  return [
    facts({
      State: progress(evaluation),
      Dataset: h("span.text", dataset),
      Cases: count(cases),
      Repeats: repeats,
      Started: time(created_at),
    }),
    warnings.map(warningNotice),
    state === "interrupted" &&
      notice("blocked", "Nothing is running this eval. The same command goes on from here, if nothing has changed."),
    h(
      ".charts.variants",
      variants.map((variant) => variantCard(variant, variants[0])),
    ),
  ];
}

function variantCard(variant, first) {
  const { label, pass_rate, interval, against_first: against } = variant;
  const score = ([name, rate]) => [name === "judge" ? "judge (model-labelled)" : name, percent(rate)];
  return card(
    label,
    h(
      "p",
      h("strong.figure", percent(pass_rate)),
      ` ${count(variant.passed)} of ${plural(variant.runs, "run")} passed`,
    ),
    meter(pass_rate, interval),
    h("p.muted", `95% interval: ${interval.map(percent).join(" to ")}`),
    facts({
      "Pass every time": variant.pass_all_rate !== null && percent(variant.pass_all_rate),
      "Stable cases": variant.stability !== null && percent(variant.stability),
      "Tokens a run": count(variant.tokens),
      "Cost a run": meanCost(variant),
      p50: duration(variant.p50_s),
      p95: duration(variant.p95_s),
    }),
    facts(Object.fromEntries(Object.entries(variant.scores).map(score))),
    against &&
      h(
        "p",
        `Against ${first.label}: ${plural(against.better, "case")} better, ${against.worse} worse (p = ${against.p_value.toPrecision(2)})`,
      ),
  );
}

function outcomes(label, all) {
  const results = all.filter((result) => result.variant === label);
  const mark = ({ run, turns, passed, repeat }) => {
    const [state, text] = passed ? ["succeeded", "Passed"] : ["failed", "Failed"];
    const attributes = { href: link("runs", run), "data-status": state, title: `Open the run of repeat ${repeat}` };
    const later = (turns ?? []).slice(1).map((id, at) => h("a", { href: link("runs", id) }, `turn ${at + 2}`));
    return [h("a.status", attributes, icon(state), text), later];
  };
  const reasons = new Set(results.flatMap((result) => result.reasons));
  return [
    h("small.label", label),
    results.length ? h(".row", results.map(mark)) : NONE,
    [...reasons].map((reason) => h("small.text", reason)),
  ];
}
