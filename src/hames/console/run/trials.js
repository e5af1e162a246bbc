// Editing a model call's prompt, and trying it again beside the original. Each trial is a run that calls no tool.

import { api, runPath } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural, time } from "../lib/format.js";
import { isEnded, keepFresh } from "../lib/live.js";
import { action, outcome } from "../parts/action.js";
import { button, closeButton, dialog, field, select, submit } from "../parts/controls.js";
import { facts, fold, notice, status } from "../parts/layout.js";
import { message, rejectedText, rejectedView } from "./model-call.js";
import { failure, runLink, usageFigures } from "./pieces.js";
import { createSections, listSection } from "./sections.js";

const NEWEST_MESSAGES = 4;

/** What was typed is still there when the dialog is opened again. */
export function trialButton(run, path, step) {
  let bench;
  async function open() {
    if (document.querySelector("dialog[open]")) return;
    const place = h("div", "Loading…");
    const element = dialog(`Try ${path} again`, place, h(".row.end", closeButton("Close")));
    const closed = new AbortController();
    element.classList.add("anchored", "bench-dialog");
    element.addEventListener("close", () => closed.abort());
    try {
      bench ??= createBench(run, step, (await listTrials(run, step, closed.signal)).models);
      await bench.follow(closed.signal);
      fill(place, bench.element);
    } catch (error) {
      fill(place, notice("failed", error.message));
    }
  }
  return button("Edit and try again", open);
}

const listTrials = (run, step, signal) => api.get(runPath(run.id, "trials"), { seq: step.endSeq }, signal);

function createBench(run, step, models) {
  const { request, output, error, usage, detail } = step;
  const prompt = createPromptEditor(request.messages);
  const isKnown = models.includes(request.model);
  const options = [...(isKnown ? [] : [["", "Choose one"]]), ...models.map((name) => [name, name])];
  const model = select(options, request.model, { required: true });
  const sent = [];
  const underWay = new Map(); // The id of each trial that has not ended, by its prompt.
  let refreshSoon;

  async function act({ id }) {
    if (!model.value) throw new Error("Choose a model.");
    const trial = { seq: step.endSeq, edits: prompt.edits(), model: model.value };
    // After a lost reply the same prompt keeps its id, and one that has been edited since is a new intent.
    const key = JSON.stringify(trial);
    if (underWay.has(key))
      return outcome("running", "This very prompt is still being tried, so it was not sent again.");
    if (!sent.includes(key)) sent.push(key);
    const started = await api.post(runPath(run.id, "trials"), { ...trial, id: `${id}-${sent.indexOf(key)}` });
    underWay.set(key, started.id);
    refreshSoon();
    return ["Sent. The reply is under Trials.", button("Go there", () => trials.scrollIntoView(), "more stacked-only")];
  }

  const hint = !isKnown && `The original used ${request.model}, which is not an entry of hames.toml.`;
  const terms = h(
    "p.muted",
    "A trial asks the model once more, and is billed to a run of your own. No tool and no hook is run.",
  );
  const fields = [prompt.element, field("Model", model, hint), terms];
  const original = [
    output ? message(output.message) : failure(error),
    !output && rejectedText(detail) !== undefined && rejectedView(rejectedText(detail)),
    facts({ Model: output?.model ?? request.model, ...usageFigures(usage) }),
  ];
  const trials = h(".sections");
  const showTrials = createSections(trials);
  return {
    element: h(
      ".bench",
      h(
        "section",
        { "aria-label": "Edited prompt" },
        h("h3", "Prompt"),
        action({ act, fields, buttons: submit("Try it"), repeats: true }),
      ),
      h("section", { "aria-label": "Original" }, h("h3", "Original"), original),
      trials,
    ),
    async follow(signal) {
      refreshSoon = await keepFresh(signal, 1000, async () => {
        const { items } = await listTrials(run, step, signal);
        const ended = new Set(items.filter(isEnded).map((trial) => trial.id));
        for (const [key, id] of underWay) if (ended.has(id)) underWay.delete(key);
        showTrials([listSection("Trials", items.length ? items : [null], trialView)]);
      });
    },
  };
}

function createPromptEditor(messages) {
  const inputs = new Map();
  const editor = (index) => {
    const { role, name, content, files = [], tool_calls = [] } = messages[index];
    const input = h("textarea", { rows: 2 });
    input.value = content ?? "";
    inputs.set(index, { input, initial: input.value }); // A text area changes the ends of lines.
    const kept = [...files.map((file) => file.name), ...tool_calls.map((call) => `a call of ${call.name}`)];
    const label = `${index + 1}. ${[role, name].filter(Boolean).join(" ")}`;
    return field(label, input, kept.length > 0 && `With ${kept.join(", ")}`);
  };
  const [first, ...rest] = messages.keys();
  const earlier = rest.slice(0, -NEWEST_MESSAGES);
  const element = h(
    ".fields",
    editor(first),
    earlier.length > 0 && fold(plural(earlier.length, "earlier message"), () => earlier.map(editor)),
    rest.slice(-NEWEST_MESSAGES).map(editor),
  );
  const edits = () =>
    [...inputs]
      .filter(([, { input, initial }]) => input.value !== initial)
      .map(([index, { input }]) => ({ index, content: input.value }));
  return { element, edits };
}

function trialView(trial) {
  if (!trial) return h("p.muted", "None yet.");
  const { id, output, error } = trial;
  return h(
    "article.trial",
    h(".row.muted", status(trial.status), trial.user, time(trial.created_at), runLink(id)),
    output && message({ role: "assistant", ...output }),
    output?.tool_calls.length > 0 && h("p.muted", "These calls were not made."),
    error && [failure(error), rejectedReplyOf(id)],
    isEnded(trial) && [facts({ Model: output?.model, ...usageFigures(trial.usage) }), editsOf(id)],
  );
}

/** A run's JSON has only its error, and the reply that caused it is in the journal. */
function rejectedReplyOf(id) {
  const place = h("div");
  async function load() {
    const call = (await api.get(runPath(id, "timeline"))).items.findLast((event) => event.type === "model");
    const content = call && rejectedText((await api.event(id, call.seq)).data.detail);
    return content !== undefined && rejectedView(content);
  }
  load()
    .catch(failure)
    .then((content) => fill(place, content));
  return place;
}

function editsOf(id) {
  const edited = ({ data }) => {
    const { messages, edited: indexes } = data.request.params;
    return indexes.length ? indexes.map((index) => message(messages[index])) : h("p.muted", "Nothing.");
  };
  return fold("What was edited", () => {
    const place = h(".pieces", "Loading…");
    api
      .event(id, 0)
      .then(edited, failure)
      .then((content) => fill(place, content));
    return place;
  });
}
