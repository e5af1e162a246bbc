// What a run needs from a person, with the form that answers it.

import { api, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { parseJson } from "../lib/json.js";
import { link } from "../lib/routes.js";
import { field, form, submit } from "./controls.js";
import { icon } from "./icons.js";
import { fold } from "./layout.js";
import { schemaInput } from "./schema-form.js";
import { valueBox } from "./values.js";

const SETTLE = { wait: 2 }; // so that the next refresh no longer finds the wait

const KINDS = {
  approval: { state: "waiting", title: (wait) => `Approve ${wait.tool ?? wait.path}`, answer: approvalForm },
  question: { state: "waiting", title: () => "The agent asks", answer: questionForm },
  signal: { state: "waiting", title: (wait) => `Waiting for the signal ${wait.signal}`, answer: signalForm },
  timer: { state: "waiting", title: () => "Sleeping" },
  child: { state: "waiting", title: () => "Waiting for a child run" },
  undo_failed: { state: "blocked", title: () => "An undo has failed", answer: undoForm },
  in_doubt: { state: "blocked", title: (wait) => `Did ${wait.tool ?? wait.path} happen?`, answer: doubtForm },
  diverged: { state: "blocked", title: () => "The code no longer fits this run's record", answer: blockForm },
  crashing: { state: "blocked", title: () => "This run keeps stopping its worker", answer: blockForm },
};

/** `wait.run` is the run's id. `onAnswered` is called once the server has the answer. */
export function waitCard(wait, onAnswered) {
  const { state, title, answer } = KINDS[wait.kind];
  async function post(path, body) {
    await api.post(runPath(wait.run, ...path), body, SETTLE);
    dispatchEvent(new Event("answered"));
    onAnswered();
  }
  const about = [
    wait.name && h("a", { href: link("runs", wait.run, { step: wait.path }) }, `${wait.name} · ${wait.run}`),
    wait.user && h("span", `for ${wait.user}`),
    h("span", time(wait.since)),
    wait.until && h("span", "ends ", time(wait.until)),
  ];
  return h(
    "article.card.wait",
    { "data-status": state },
    h("header", h("h2", icon(state), title(wait)), h(".row.muted", about)),
    wait.message && h("p.text", wait.message),
    wait.blocked_by && h("p", h("a", { href: link("runs", wait.blocked_by) }, `See run ${wait.blocked_by}`)),
    wait.args != null && valueBox(wait.args),
    wait.kind === "in_doubt" && fold("All that is known, with the idempotency key", () => valueBox(wait)),
    wait.recorded && valueBox({ recorded: wait.recorded, current: wait.current }),
    wait.may_answer === false ? h("p.muted", "Your key may not answer this.") : answer?.(wait, post),
  );
}

function approvalForm(wait, post) {
  // Enter in a text area sends nothing, so a comment never approves by accident.
  const comment = h("textarea", { rows: 1 });
  const asked = JSON.stringify(wait.args ?? {}, null, 2);
  const args = h("textarea.code", { rows: Math.min(asked.split("\n").length, 12), spellcheck: false });
  args.value = asked;
  async function act(choice) {
    const answer = { approved: choice === "yes", comment: comment.value || null };
    if (answer.approved && args.value !== asked) answer.args = parseArguments(args.value);
    return post(["waits", wait.id], answer);
  }
  const editor = wait.tool && fold("Change the arguments", () => field("Arguments, as JSON", args));
  const buttons = h(".row", submit("Approve", "primary", "yes"), submit("Reject", "danger", "no"));
  return form(act, editor, field("Comment", comment), buttons);
}

function parseArguments(text) {
  try {
    return parseJson(text);
  } catch (error) {
    throw new Error(`The arguments are not JSON: ${error.message}`);
  }
}

function questionForm(wait, post) {
  const answer = h("textarea", { rows: 1, required: true });
  const act = () => post(["waits", wait.id], { text: answer.value });
  return form(act, field("Answer", answer), h(".row", submit("Send answer")));
}

function signalForm(wait, post) {
  const data = schemaInput(wait.schema, "Data", Boolean(wait.schema));
  const act = async () => post(["signals", wait.signal], (await data.read()) ?? null);
  return form(act, data.element, h(".row", submit("Send signal")));
}

function doubtForm(wait, post) {
  const output = schemaInput(
    { description: "Later steps get this as the effect's result." },
    "If it did: what it returned",
  );
  const act = async (resolution) =>
    post(["waits", wait.id], { resolution, output: resolution === "done" ? output.read() : null });
  const choices = [submit("It happened", "primary", "done"), submit("It did not: send again", "", "retry")];
  return form(act, output.element, h(".row", choices, submit("Fail the step", "danger", "fail")));
}

function undoForm(wait, post) {
  const act = (resolution) => post(["waits", wait.id], { resolution });
  const choices = [submit("Try again", "primary", "retry"), submit("I have undone it", "", "done")];
  return form(act, h(".row", choices, submit("Leave it as it is", "danger", "fail")));
}

function blockForm(wait, post) {
  const act = (resolution) => post(["waits", wait.id], { resolution });
  return form(act, h(".row", submit("Try again", "primary", "retry"), submit("Fail the run", "danger", "fail")));
}
