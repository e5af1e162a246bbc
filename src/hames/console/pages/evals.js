// Evals, and one eval's variants side by side, case by case.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, NONE, percent, plural, short, time, usd } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { link } from "../lib/routes.js";
import { checkbox } from "../parts/controls.js";
import { icon } from "../parts/icons.js";
import { card, empty, facts, meter, page, rowLink, status, table } from "../parts/layout.js";

const MOST_CASES = 500;

export const evalsPage = ({ name, signal }) => (name ? comparison(name, signal) : overview(signal));

const state = (evaluation) => (evaluation.ended_at ? time(evaluation.created_at) : status("running"));

async function overview(signal) {
  const rate = ({ label, pass_rate }) =>
    h(".rate", h("span.clipped", label), meter(pass_rate), h("b", percent(pass_rate)));
  const columns = [
    ["Eval", (each) => [rowLink(link("evals", each.id), each.name), h("small.clipped", each.dataset)], "main"],
    ["Passed", (each) => each.variants.map(rate)],
    ["Cases", (each) => count(each.cases), "number wide"],
    ["Started", state, "number wide"],
  ];
  const list = table(
    columns,
    empty("No evals yet", [h("code", "hames eval"), " runs a dataset, and its results appear here."]),
  );
  await keepFresh(signal, 5000, async () => list.show((await api.get("evals", { limit: 100 }, signal)).items));
  return page("Evals", null, list.element);
}

async function comparison(id, signal) {
  const [summary, cases] = [h(".stack"), h(".cases")];
  const differing = checkbox("Only cases where the variants differ", { onchange: () => showCases() });
  let evaluation;
  const showCases = () => cases.replaceChildren(caseTable(evaluation, differing.control.checked));
  await keepFresh(signal, 5000, async () => {
    if (evaluation?.ended_at) return;
    evaluation = await api.get(`evals/${encodeURIComponent(id)}`, {}, signal);
    const { dataset, repeats, variants } = evaluation;
    summary.replaceChildren(
      facts({ Dataset: dataset, Cases: count(evaluation.cases), Repeats: repeats, Started: state(evaluation) }),
      h(
        ".charts",
        variants.map((variant) => variantCard(variant, variants[0])),
      ),
    );
    showCases();
  });
  return page(`Eval of ${evaluation.name}`, null, summary, evaluation.variants.length > 1 && differing, cases);
}

function variantCard(variant, first) {
  const { label, pass_rate, interval, against_first: against } = variant;
  const score = ([name, rate]) => [name === "judge" ? "judge (model-labelled)" : name, percent(rate)];
  return card(
    label,
    h("p", h("strong.figure", percent(pass_rate)), ` ${variant.passed} of ${plural(variant.runs, "run")} passed`),
    meter(pass_rate, interval),
    h("p.muted", `95% interval: ${interval.map(percent).join(" to ")}`),
    facts({
      ...Object.fromEntries(Object.entries(variant.scores).map(score)),
      Stability: variant.stability !== null && percent(variant.stability),
      "Tokens a run": short(variant.tokens),
      "Cost a run": usd(variant.usd),
      p50: duration(variant.p50_s),
      p95: duration(variant.p95_s),
    }),
    against &&
      h(
        "p",
        `Against ${first.label}: ${plural(against.better, "case")} better, ${against.worse} worse (p = ${against.p_value.toPrecision(2)})`,
      ),
  );
}

function caseTable({ variants, results }, onlyDiffering) {
  const rows = [...Map.groupBy(results, (result) => result.case)].map(([name, all]) => ({
    name,
    byVariant: variants.map(({ label }) => all.filter((result) => result.variant === label)),
  }));
  const passes = (own) => own.filter((result) => result.passed).length;
  const shown = rows.filter(({ byVariant }) => !onlyDiffering || new Set(byVariant.map(passes)).size > 1);
  const columns = variants.map(({ label }, index) => [label, (row) => outcomes(row.byVariant[index])]);
  const list = table([["Case", (row) => h("strong", row.name)], ...columns], empty("No such cases"));
  const left = shown.length - MOST_CASES;
  return h(
    ".stack",
    list.show(shown.slice(0, MOST_CASES)),
    left > 0 && h("p.muted", `${plural(left, "more case")} not shown.`),
  );
}

function outcomes(results) {
  const mark = ({ run, passed, repeat }) => {
    const [state, label] = passed ? ["succeeded", "Passed"] : ["failed", "Failed"];
    const attributes = { href: link("runs", run), "data-status": state, title: `Open the run of repeat ${repeat}` };
    return h("a.status", attributes, icon(state), label);
  };
  const reasons = new Set(results.flatMap((result) => result.reasons));
  return results.length ? [h(".row", results.map(mark)), [...reasons].map((reason) => h("small", reason))] : NONE;
}
