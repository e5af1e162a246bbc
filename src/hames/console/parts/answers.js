// The fields and buttons that answer each kind of wait. `read(choice)` gives the body of the answer.

import { fill, h } from "../lib/dom.js";
import { isEnded } from "../lib/live.js";
import { button, field, submit } from "./controls.js";
import { fold } from "./layout.js";
import { schemaInput } from "./schema-form.js";

const FORMS = { approval, question, signal, in_doubt: doubt, undo_failed: undo, diverged: block, crashing: block };

export const answerFor = (wait) => FORMS[wait.kind](wait);

function approval(wait) {
  const comment = h("textarea", { rows: 1 });
  const approve = submit("Approve", "primary", "yes");
  let changed; // The arguments' form, once the user has typed in it.
  const editor = fold("Change the arguments", argumentsForm);
  // What would be sent must stay in sight, so the changes cannot be folded away.
  editor.firstChild.addEventListener("click", (event) => changed && event.preventDefault());

  function argumentsForm() {
    const args = schemaInput({ type: "object", ...wait.schema }, "Arguments", true, wait.args ?? {});
    const element = h(".fields", args.element, h(".row", button("Drop the changes", drop)));
    function drop() {
      note(null);
      element.replaceWith(argumentsForm());
      editor.firstChild.focus();
    }
    args.element.addEventListener("input", () => note(args));
    return element;
  }

  function note(form) {
    changed = form;
    fill(approve, changed ? "Approve with changes" : "Approve");
  }

  async function read(choice) {
    const answer = { approved: choice === "yes", comment: comment.value || null };
    const edited = answer.approved && (await changed?.read());
    return edited && JSON.stringify(edited) !== JSON.stringify(wait.args) ? { ...answer, args: edited } : answer;
  }
  const fields = [wait.tool && editor, field("Comment", comment)];
  return { fields, buttons: [approve, submit("Reject", "danger", "no")], read };
}

function question() {
  const answer = schemaInput({ type: "string" }, "Answer", true);
  return { fields: answer.element, buttons: submit("Send answer"), read: async () => ({ text: await answer.read() }) };
}

function signal({ schema }) {
  const data = schemaInput(schema, "Data", Boolean(schema));
  const read = async () => ({ data: (await data.read()) ?? null });
  return { fields: data.element, buttons: submit("Send signal"), read };
}

function doubt({ schema, run_status }) {
  const output = schemaInput(schema, "What it returned", Boolean(schema));
  const fields = [h("p.muted", "If it happened, later steps get this as its result."), output.element];
  const buttons = [
    submit("It happened", "primary", "done"),
    submit(isEnded({ status: run_status }) ? "It did not happen" : "It did not: send again", "", "retry"),
    submit("Fail the step", "danger", "fail"),
  ];
  const read = async (resolution) => ({ resolution, output: resolution === "done" ? await output.read() : null });
  return { fields, buttons, read };
}

function undo() {
  const buttons = [
    submit("Try again", "primary", "retry"),
    submit("I have undone it", "", "done"),
    submit("Leave it as it is", "danger", "fail"),
  ];
  return { buttons, read: (resolution) => ({ resolution }) };
}

function block() {
  const buttons = [submit("Try again", "primary", "retry"), submit("Fail the run", "danger", "fail")];
  return { buttons, read: (resolution) => ({ resolution }) };
}
