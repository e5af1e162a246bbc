// The details of one row, as it was at the frame that is shown.

import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { may } from "../lib/permissions.js";
import { notice } from "../parts/layout.js";
import { text, valueBox } from "../parts/values.js";
import { forkButton } from "./actions.js";
import { approvalOf, approvalState, approvalView, questionOf, questionView, resolutionOf } from "./answers.js";
import { modelSections, replyView } from "./model-call.js";
import { entry, failure, journalSection, numbered, runLink, stepButton, todoSection, usageFigures } from "./pieces.js";
import { listSection, section } from "./sections.js";
import { PRESENT } from "./trace.js";
import { trialButton } from "./trials.js";

const MOST_CALLS = 200;
const MOST_TRIES = 10;

export async function stepDetails(view) {
  const { run, records, selected, seq, hasEnded } = view;
  const { span } = selected;
  // A task is shown with its step, or with the last of its tries.
  const main = (selected.inner?.lastAt(seq) && selected.inner) ?? span.triesAt(seq).at(-1) ?? span;
  const [step, task] = await Promise.all([records.step(main, seq), main !== span && records.step(span, seq)]);
  const isModel = step.type === "model" && Boolean(step.request?.messages);
  const error = task?.error ?? step.error;
  const hasOwnOutput = task && !isModel && JSON.stringify(task.output) !== JSON.stringify(step.output);
  const output = task ? task.output : recordedOutput(step, isModel);
  const mayTry = isModel && step.endSeq && run.kind !== "trial" && may("prompts:try");
  const [remarks, approval, doubts, tries, content] = await Promise.all([
    remarksOn(view, span, main, step),
    approvalSection(view, main),
    doubtSection(view, main),
    earlierTries(view, span),
    isModel
      ? modelSections(step, main.wasRejected(seq))
      : (SECTIONS_BY_TYPE[step.type] ?? callSections)(step, main, view),
  ]);
  return {
    title: span.path,
    kind: span.type,
    state: span.statusAt(seq, hasEnded),
    buttons: [
      mayTry && [step.endSeq, () => trialButton(run, span.path, step)],
      [["fork", output], () => forkButton(run, span.path, output)],
    ],
    figures: {
      Agent: (span.agentNote ?? main.agentNote)?.agent,
      Tool: step.request?.tool ?? (span.agentNote ? null : span.target),
      Model: isModel && (step.output?.model ?? step.request.model),
      Tries: span.triesAt(seq).length > 1 && `${span.triesAt(seq).length}, of which this is the last`,
      Effect: step.effect,
      Took: step.took && duration(step.took),
      ...usageFigures(step.usage),
      "Idempotency key": step.key,
    },
    sections: [
      listSection("Notes", remarks, ([state, words, other]) => notice(state, words, other && [" ", runLink(other)])),
      section("Error", error, failure),
      section("Error that was handled", error ? undefined : step.error, failure),
      approval,
      doubts,
      ...content,
      tries,
      section("Task output", hasOwnOutput ? task.output : undefined, valueBox),
      section("Traceback", step.detail?.traceback, valueBox),
      journalSection(
        view,
        [...new Set([span, main])].flatMap((each) => each.eventsUpTo(seq)),
      ),
    ],
  };
}

function recordedOutput({ output }, isModel) {
  return isModel && output ? (output.output ?? output.message.content) : output;
}

/** What the step's status alone does not say, as [state, words, a run to link to]. */
async function remarksOn({ trace, records, seq }, span, main, { detail = {}, request }) {
  const { fork } = await records.event(0);
  const last = span.lastAt(seq);
  const isInherited = last?.seq < fork?.inherited;
  return [
    !last && ["pending", "It had not begun at this frame."],
    last?.edited && ["degraded", "This step was not run. Its output was typed in when a run was forked."],
    isInherited &&
      !last.edited && ["skipped", "It was not run again, and cost nothing more. It is copied from", fork.run],
    "answer" in detail && ["skipped", "It was not sent. It got a recorded answer."],
    detail.done_by_run && ["skipped", "It was not sent, since an effect with its key was done by", detail.done_by_run],
    span.wasRejected(seq) && ["failed", "The call succeeded, and the task's assert rejected its result."],
    (trace.wasUndone(span, seq) || trace.wasUndone(main, seq)) && ["cancelled", "It has been undone."],
    main.lastAt(seq)?.seq === PRESENT && [
      "running",
      `It is under way.${request ? "" : " Its request is shown once it has ended."}`,
    ],
  ].filter(Boolean);
}

async function approvalSection({ trace, records, seq, hasEnded }, main) {
  const places = [main.path, main.parent?.path].map((path) => trace.spanAt(`${path}:approval`, main.lastAt(seq)?.seq));
  const span = main.type === "approval" ? main : (places[0] ?? (main.name.startsWith(":") ? places[1] : null));
  if (!span?.lastAt(seq)) return null;
  const approval = approvalOf(await records.step(span, seq));
  const state = approvalState(approval, span.statusAt(seq, hasEnded));
  return section("Approval", { ...approval, state }, (shown) => entry(shown.state, approvalView(shown)));
}

/** The exception of an effect in doubt is in its wait, since the step itself did not fail. */
async function doubtSection({ trace, records, seq }, main) {
  const load = async ({ opened, end }) => {
    const { message, traceback } = (await records.event(opened.seq)).shown;
    return { seq: opened.seq, message, traceback, resolution: end && resolutionOf(trace, end) };
  };
  const render = ({ message, traceback, resolution }) => [
    notice("blocked", text(message), resolution && h("strong", resolution)),
    traceback && valueBox(traceback),
  ];
  return listSection("In doubt", await Promise.all(main.doubtsAt(seq).map(load)), render);
}

async function earlierTries({ records, seq }, span) {
  const earlier = span.triesAt(seq).slice(-MOST_TRIES - 1, -1);
  const steps = await Promise.all(earlier.map((each) => records.step(each, seq)));
  const render = ({ type, output }) => (type === "model" && output?.message ? replyView(output) : valueBox(output));
  return listSection("Earlier results that the assert rejected", numbered(steps), render);
}

/** A scope records no request. If a model asked for it, that model's reply has the arguments. */
async function requestedArguments(span, { records, seq }) {
  if (span.callIndex === undefined) return undefined;
  return (await records.step(span.parent, seq)).output?.message.tool_calls?.[span.callIndex]?.args;
}

const SECTIONS_BY_TYPE = {
  approval: (step) => [section("Arguments that were asked for", step.request?.args, valueBox)],
  question: (step) => [section("Question", step.request && questionOf(step), questionView)],
  code: scriptSections,
};

async function callSections(step, span, view) {
  const { request = {}, detail = {} } = step;
  const { attempts = [], rejected_output, traceback, display, edited, ...rest } = detail;
  const note = span.agentNote?.seq <= view.seq ? (await view.records.event(span.agentNote.seq)).data : null;
  const args = request.tool ? request.args : note ? undefined : await requestedArguments(span, view);
  const child = request.child ?? (step.type === "start" ? step.output?.id : undefined);
  const unlessEmpty = (value) => (Object.keys(value ?? {}).length ? value : undefined);
  const isTodos = request.tool === "write_todos" && "output" in step;
  return [
    section("Child run", child, runLink),
    listSection("Undoes", span.of ?? [], (path) => stepButton(view, path)),
    section("Message", note?.message ?? undefined, text),
    section("Params", unlessEmpty(note?.params), valueBox),
    isTodos ? todoSection(args.todos) : section("Arguments", args, valueBox),
    section("Request", request.tool ? undefined : unlessEmpty(request), valueBox),
    section("Raw reply", rejected_output, valueBox),
    section("Shown as", display, text),
    section("Output", step.output, valueBox),
    listSection("Failed attempts", numbered(attempts.filter((each) => each.code)), failure),
    section("More", unlessEmpty(rest), valueBox),
  ];
}

async function scriptSections({ output: ending }, span, view) {
  const { seq, hasEnded } = view;
  const calls = span.children.filter((each) => !each.isInternal && each.lastAt(seq)).slice(0, MOST_CALLS);
  const describe = (each) => ({
    path: each.id,
    label: [each.name, each.target].filter(Boolean).join(" · "),
    state: each.statusAt(seq, hasEnded),
  });
  return [
    section("Script error", ending?.error, (message) => failure({ code: "script_failed", message })),
    section("Script", (await requestedArguments(span, view))?.code, valueBox),
    listSection("Calls", calls.map(describe), ({ path, label, state }) => entry(state, stepButton(view, path, label))),
    section("Printed", ending?.report?.printed || undefined, valueBox),
    section("Value", ending?.report?.value, valueBox),
    section("Warning", ending?.report?.warning, (words) => h("p", words)),
  ];
}
