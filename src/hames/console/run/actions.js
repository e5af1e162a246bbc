// Retry, cancel and fork.

import { api, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { isEnded } from "../lib/live.js";
import { go } from "../lib/routes.js";
import { button, checkbox, confirm, field, form, submit } from "../parts/controls.js";
import { schemaInput } from "../parts/schema-form.js";

export function runActions(run, onChanged) {
  const post = (action) => api.post(runPath(run.id, action)).then(onChanged);
  const askToCancel = () => {
    const warning = h("p", "An effect that is under way finishes first, and what has been done stays done.");
    confirm(`Cancel this run of ${run.name}?`, warning, submit("Cancel the run", "danger"), () => post("cancel"));
  };
  if (!isEnded(run)) return button("Cancel", askToCancel, "danger");
  return run.status === "failed" && form(() => post("retry"), submit("Retry"));
}

export function forkButton(run, at) {
  return button("Fork from here", () => askToFork(run, at), "fork");
}

function askToFork(run, at) {
  const [model, version] = [h("input"), h("input", { placeholder: run.version })];
  const output = schemaInput({ description: "The step is not run, and gives this." }, "Another output");
  const redo = checkbox("Do side effects again");
  const content = [
    h("p", "A new run keeps all that happened before this step, and goes on from there. This run stays as it is."),
    field("Another model", model, "The name of an entry in hames.toml."),
    field("Another version", version),
    output.element,
    redo,
  ];
  confirm(`Fork at ${at}`, content, submit("Fork"), async () => {
    const changes = { model: model.value || undefined, version: version.value || undefined, output: output.read() };
    const fork = await api.post(runPath(run.id, "fork"), { at, ...changes, redo_effects: redo.control.checked });
    go("runs", fork.id);
  });
}
