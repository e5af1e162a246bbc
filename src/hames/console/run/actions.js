// Start, cancel, retry and fork.

import { api, runPath, session } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { isEnded } from "../lib/live.js";
import { go, link } from "../lib/routes.js";
import { action, confirm, outcome } from "../parts/action.js";
import { button, checkbox, field, submit } from "../parts/controls.js";
import { schemaInput } from "../parts/schema-form.js";

const STARTABLE = ["workflow", "python", "agent"];
const AS_TEXT = { title: "Text", type: "string" };
const AS_JSON = { title: "JSON", type: ["object", "array", "number", "boolean"] };

/** Everyone who retries one failure has the same intent, so it is retried once however many press the button. */
export const retryIntent = (run) => `after ${run.ended_at}`;

/**
 * Posts a start or a fork under its intent's id. If the user changed the form after a reply was lost, the first
 * request may have made the run already. That run is then given, with `isEarlier`.
 */
export async function createOnce(path, body) {
  try {
    return await api.post(path, body);
  } catch (error) {
    if (error.status !== 409) throw error;
    return { ...(await api.get(runPath(body.id)).catch(() => Promise.reject(error))), isEarlier: true };
  }
}

export function startedEarlier(run) {
  const opened = h("a", { href: link("runs", run.id) }, `run ${run.id}`);
  return outcome("blocked", "Your earlier press did start ", opened, ", with the values that it had then.");
}

/** Gives `{ element, show(run) }`. The outcome of the last action stays beside the button. */
export function createRunActions(onChanged) {
  const note = h(".outcome", { role: "status", tabindex: -1 });
  const cancel = button("Cancel", askToCancel, "danger");
  const retry = action({ act: retryUnlessChanged, buttons: submit("Retry"), repeats: true });
  const again = h("a.button", "Edit and start again");
  let run;
  let unanswered; // The intent of a retry whose reply was lost. The run may have failed again since.

  function say(shown) {
    fill(note, shown);
    onChanged();
  }

  async function steer(verb, intent, query, done) {
    try {
      await api.post(runPath(run.id, verb), undefined, query, intent);
      say(outcome("succeeded", `${done} by ${session.me.user}`));
    } catch (error) {
      if (error.status !== 409) throw error;
      say(outcome("blocked", `Nothing was done: ${error.message}`));
    }
  }

  function askToCancel() {
    const force = checkbox("Do not wait for it, and undo nothing");
    const warning = h(
      "p",
      "An effect that is under way finishes first. What was done stays done, unless it has an undo.",
    );
    confirm(`Cancel this run of ${run.name}?`, {
      fields: [warning, force],
      buttons: submit("Cancel the run", "danger"),
      act: ({ id }) => steer("cancel", id, { force: force.control.checked }, "Cancelled"),
    });
  }

  async function sendRetry(intent) {
    unanswered = null;
    await steer("retry", intent, {}, "Retried").catch((error) => {
      if (error.isUnsure) unanswered = intent;
      throw error;
    });
  }

  async function retryUnlessChanged() {
    const failed = run;
    const changes = !unanswered && (await api.get(runPath(run.id, "changes")));
    if (changes.has_changed) askWhichFiles(failed, changes, () => sendRetry(retryIntent(failed)));
    else await sendRetry(unanswered ?? retryIntent(failed));
  }

  function show(now, { mayRetry = true } = {}) {
    run = now;
    const focused = [cancel, retry].find((each) => each.contains(document.activeElement));
    cancel.hidden = isEnded(run);
    retry.hidden = !mayRetry || run.status !== "failed";
    again.hidden = retry.hidden || Boolean(run.thread || run.parent) || !STARTABLE.includes(run.kind);
    again.href = link("start", run.name, { from: run.id });
    if (unanswered && run.status !== "failed") {
      unanswered = null;
      retry.conclude();
      fill(note, outcome("succeeded", "Retried"));
    }
    if (focused?.hidden) note.focus({ preventScroll: true });
  }

  cancel.hidden = retry.hidden = again.hidden = true;
  return { element: h(".run-actions", note, again, cancel, retry), show };
}

function askWhichFiles(run, { files, revision }, retry) {
  const at = run.error.path;
  const fields = [
    h("p", "A retry goes on with the files that the run started with, so it would not see these changes."),
    files.length > 0 &&
      h(
        "ul",
        files.map((file) => h("li", h("code", file))),
      ),
    h(
      "p",
      at
        ? `A fork keeps all that happened before ${at}, and goes on with today's files.`
        : "Start a new run to use them.",
    ),
  ];
  async function forkWithToday() {
    // The id names the failure and the files, so that two people who see the same make one fork.
    const id = `${run.id.slice(0, 160)}-${Date.parse(run.ended_at).toString(36)}-${revision.slice(0, 6)}`;
    go("runs", (await createOnce(runPath(run.id, "fork"), { id, at })).id);
  }
  confirm("The files have changed since this run started", {
    fields,
    buttons: [submit("Retry with the old files", "", "old"), at && submit("Fork with today's files", "primary", "new")],
    act: ({ choice }) => (choice === "old" ? retry() : forkWithToday()),
  });
}

/** `recorded` is the step's output, if it has one. Another is then read as the same kind: text or JSON. */
export function forkButton(run, at, recorded) {
  return button("Fork from here", () => askToFork(run, at, recorded), "fork");
}

function askToFork(run, at, recorded) {
  const [model, version] = [h("input"), h("input", { placeholder: run.version })];
  const anyOf = recorded === undefined || typeof recorded === "string" ? [AS_TEXT, AS_JSON] : [AS_JSON, AS_TEXT];
  const output = schemaInput({ anyOf, description: "If you give one, the step is not run." }, "Another output");
  const redo = checkbox("Do side effects again");
  const fields = [
    h("p", "A new run keeps all that happened before this step, and goes on from there. This run stays as it is."),
    field("Another model", model, "The name of an entry in hames.toml."),
    field("Another version", version),
    output.element,
    redo,
    h("small", "Without this, an effect that this run has done is not sent again: the fork reuses its result."),
  ];
  async function act({ id }) {
    const changes = { model: model.value.trim() || undefined, version: version.value.trim() || undefined };
    const body = { id, at, ...changes, output: await output.read(), redo_effects: redo.control.checked };
    const fork = await createOnce(runPath(run.id, "fork"), body);
    return fork.isEarlier ? startedEarlier(fork) : go("runs", fork.id);
  }
  confirm(`Fork at ${at}`, { fields, buttons: submit("Fork"), act });
}
