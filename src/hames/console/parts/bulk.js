// Picking runs in a list, and cancelling or retrying them together. It acts on exactly the runs that were picked.

import { api, runPath } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, plural } from "../lib/format.js";
import { isEnded } from "../lib/live.js";
import { retryIntent } from "../run/actions.js";
import { confirm, outcome } from "./action.js";
import { button, submit } from "./controls.js";

const AT_ONCE = 4;
const SHOWN_REFUSALS = 3;

const VERBS = {
  cancel: {
    words: ["Cancel", "Cancelled"],
    fits: (run) => !isEnded(run),
    intent: (_, id) => id,
    warning: "Effects that are under way finish first. What was done stays done, unless it has an undo.",
  },
  retry: {
    words: ["Retry", "Retried"],
    fits: (run) => run.status === "failed",
    intent: retryIntent,
    warning: "Each goes on from its failed steps, with the definition files that it started with.",
  },
};

/** Gives `{ column, element, show(runs), clear }`: the table's first column, and a bar for the foot of the page. */
export function createBulkActions(onChanged) {
  const picked = new Set();
  const boxes = new Map();
  const all = box("Pick all that are shown", ({ target }) => pick(runs, target.checked));
  const [summary, note] = [h("span"), h(".outcome", { role: "status", tabindex: -1 })];
  const buttons = Object.keys(VERBS).map((verb) => [verb, button("", () => ask(verb))]);
  const element = h(
    ".bulk",
    h(
      ".row",
      buttons.map(([, each]) => each),
      summary,
    ),
    note,
  );
  let runs = [];

  const chosenFor = (verb) => runs.filter((run) => picked.has(run.id) && VERBS[verb].fits(run));

  function pick(some, isPicked) {
    for (const { id } of some) picked[isPicked ? "add" : "delete"](id);
    draw();
  }

  function draw() {
    const number = runs.filter(({ id }) => picked.has(id)).length;
    for (const [id, label] of boxes) label.control.checked = picked.has(id);
    all.control.checked = number > 0 && number === runs.length;
    element.hidden = !number && !note.firstChild;
    fill(summary, `${count(number)} picked`);
    for (const [verb, each] of buttons) {
      each.textContent = `${VERBS[verb].words[0]} ${count(chosenFor(verb).length)}`;
      each.disabled = !chosenFor(verb).length;
    }
  }

  function ask(verb) {
    const [chosen, { words, intent, warning }] = [chosenFor(verb), VERBS[verb]];
    async function act({ id }) {
      const refusals = await steerAll(chosen, (run) => api.post(runPath(run.id, verb), undefined, {}, intent(run, id)));
      const done = `${words[1]} ${plural(chosen.length - refusals.length, "run")}.`;
      const refused =
        refusals.length > 0 && ` ${count(refusals.length)} refused: ${refusals.slice(0, SHOWN_REFUSALS).join("; ")}`;
      fill(note, outcome(refused ? "blocked" : "succeeded", done, refused));
      pick(chosen, false);
      requestAnimationFrame(() => note.focus({ preventScroll: true }));
      onChanged();
    }
    const question = `${words[0]} ${plural(chosen.length, "run")}`;
    confirm(`${question}?`, {
      act,
      fields: h("p", warning),
      buttons: submit(question, verb === "cancel" ? "danger" : "primary"),
    });
  }

  function show(now) {
    runs = now;
    const shown = new Set(runs.map(({ id }) => id));
    for (const id of boxes.keys()) if (!shown.has(id)) boxes.delete(id);
    draw();
  }

  function cell(run) {
    const made = box(`Pick run ${run.id}`, ({ target }) => pick([run], target.checked));
    if (!boxes.has(run.id)) boxes.set(run.id, made); // A row keeps its first cell, since that never changes.
    return made;
  }

  return { column: [all, cell, "pick"], element, show, clear: () => picked.clear() };
}

const box = (name, onchange) => h("label", h("input", { type: "checkbox", "aria-label": name, onchange }));

/** Gives the refusals. A lost reply throws once all have been tried, and another press then sends them all again. */
async function steerAll(runs, steer) {
  const [left, errors] = [[...runs].reverse(), []];
  async function work() {
    while (left.length) await steer(left.shift()).catch((error) => errors.push(error));
  }
  await Promise.all(Array.from({ length: AT_ONCE }, work));
  const unsure = errors.find((error) => error.isUnsure);
  if (unsure) throw unsure;
  return errors.map((error) => error.message);
}
