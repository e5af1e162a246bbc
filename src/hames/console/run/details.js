// What the journal holds about one row, or about the run as a whole.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, usd, words } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { facts, fold, notice, status, tag } from "../parts/layout.js";
import { text, valueBox } from "../parts/values.js";
import { modelSections } from "./model-call.js";
import { isOutcome } from "./trace.js";

const NEWEST_EVENTS = 100;

export async function runDetails({ run, trace }, signal) {
  const { request, fork } = (await api.event(run.id, 0, signal)).data;
  return [
    h("header", h("h2", run.name), tag(run.kind), status(run.status)),
    fork && h("p", `A fork at ${fork.at} of `, h("a", { href: link("runs", fork.run, { step: fork.at }) }, fork.run)),
    sections([
      ["Error", run.error && failure(run.error)],
      ["Output", run.output !== null && valueBox(run.output)],
      ["Input", valueBox(request)],
    ]),
    journal(run, trace.runEvents),
  ];
}

export async function rowDetails({ run, selected, seq, hasEnded }, action, signal) {
  const { span, inner } = selected;
  const [step, task] = await Promise.all(
    [inner ?? span, inner && span].map((each) => each && load(run, each, seq, signal)),
  );
  const { detail = {}, usage } = step;
  const error = task?.error ?? step.error;
  const isModel = step.type === "model" && step.request?.messages;
  const hasOwnOutput =
    task && "output" in task && !isModel && JSON.stringify(task.output) !== JSON.stringify(step.output);
  const events = [...span.eventsUpTo(seq), ...(inner?.eventsUpTo(seq) ?? [])].sort((one, other) => one.seq - other.seq);
  return [
    h("header", h("h2", span.path), tag(span.type), status(span.statusAt(seq, hasEnded)), action),
    facts({
      Tool: step.request?.tool,
      Model: isModel && (step.output?.model ?? step.request.model),
      Effect: step.effect,
      Took: step.took && duration(step.took),
      "Tokens in": usage && count(usage.input_tokens),
      "Tokens out": usage && count(usage.output_tokens),
      Cost: usage?.usd != null && usd(usage.usd),
      "Idempotency key": step.key,
    }),
    sections([
      ["Error", error && failure(error)],
      ["Error that was handled", !error && step.error && failure(step.error)],
      ...(isModel ? modelSections(step) : stepSections(step)),
      ["Task output", hasOwnOutput && valueBox(task.output)],
      ["Traceback", detail.traceback && valueBox(detail.traceback)],
    ]),
    journal(run, events),
  ];
}

/** The span's latest outcome, with the request that led to it, which an earlier event may hold. */
async function load(run, span, seq, signal) {
  const events = span.eventsUpTo(seq);
  const asked = events.findLast((event) => event.type && !isOutcome(event));
  const wanted = [asked, events.slice(-1).find(isOutcome)].filter(Boolean);
  const loaded = await Promise.all(wanted.map((event) => api.event(run.id, event.seq, signal)));
  return Object.assign({}, ...loaded.map((event) => event.data), { type: span.type });
}

function stepSections(step) {
  const { request = {}, detail = {} } = step;
  const { attempts, rejected_output, traceback, display, ...rest } = detail;
  const given = request.tool ? request.args : request;
  return [
    [request.tool ? "Arguments" : "Request", (request.tool || Object.keys(given).length > 0) && valueBox(given)],
    ["Raw reply", rejected_output !== undefined && valueBox(rejected_output)],
    ["Output", "output" in step && [display && text(display), valueBox(step.output)]],
    ["Failed attempts", attempts?.filter((each) => each.code).map(failure)],
    ["More", Object.keys(rest).length > 0 && valueBox(rest)],
  ];
}

function failure({ code, message, details }) {
  const violations = details?.violations?.map?.((each) => h("li", Object.values(each).filter(Boolean).join(": ")));
  return notice(
    "failed",
    h("code", code),
    text(message),
    violations && [h("strong", "Validation errors"), h("ul", violations)],
  );
}

function sections(entries) {
  const given = entries.filter(([, content]) => content && content.length !== 0);
  return given.map(([title, content]) => h("section", { "aria-label": title }, h("h3", title), content));
}

/** The events themselves. Earlier tries of a step that was retried are here, and who answered or cancelled. */
function journal(run, events) {
  const entry = (event) => {
    const summary = [words(event.kind.replace(".", " ")), tag(event.code), h("span.muted", duration(event.offset))];
    return fold(summary, () => {
      const place = h("div", "Loading…");
      const shown = api.event(run.id, event.seq).then(({ data }) => valueBox(data), failure);
      shown.then((element) => place.replaceWith(element));
      return place;
    });
  };
  const newest = events.slice(-NEWEST_EVENTS);
  const size = newest.length < events.length ? `the last ${newest.length} of ${count(events.length)}` : events.length;
  return fold(`Journal (${size})`, () => newest.map(entry));
}
