// Saving a run as a case for evals: in a dataset of the project, or as a file to download.

import { api, runPath } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { asText, parseJson } from "../lib/json.js";
import { action } from "../parts/action.js";
import { button, checkbox, closeButton, dialog, field, submit } from "../parts/controls.js";
import { fold, notice } from "../parts/layout.js";
import { valueBox } from "../parts/values.js";

const NOT_IN_A_CASE = {
  recall: "The case does not hold the user's memory. An eval reads what is remembered of that user at the time.",
  workspace: "The case does not hold the workspace's files. An eval begins with none.",
};

/** `types` are those of the run's steps. Until the case is saved, what was typed is still there on opening again. */
export function saveCaseButton(run, types) {
  let form;
  async function open() {
    if (document.querySelector("dialog[open]")) return;
    const place = h("div", "Loading…");
    const element = dialog(`Save this run of ${run.name} as an eval case`, place, h(".row.end", closeButton("Close")));
    element.classList.add("anchored");
    try {
      if (!form || form.matches(".done")) form = caseForm(run, types, await api.get(runPath(run.id, "case")));
      fill(place, form);
    } catch (error) {
      fill(place, notice("failed", error.message));
    }
  }
  return button("Save as an eval case", open);
}

function caseForm(run, types, { case: recorded, datasets }) {
  const dataset = h("input", { required: true, value: run.name, list: "datasets", autocomplete: "off" });
  const id = h("input", { required: true, value: recorded.id, maxlength: 200 });
  const expected = createExpectedInput(recorded.expected);
  const expect = h("input.code", { placeholder: "'refund' in output", autocomplete: "off" });
  const changes = () => ({
    id: id.value || recorded.id,
    ...expected.read(),
    ...(expect.value.trim() && { expect: expect.value }),
  });

  async function save() {
    const { file, added } = await api.post(runPath(run.id, "case"), { dataset: dataset.value.trim(), ...changes() });
    return [added ? "Saved in " : "It is already in ", h("code", file)];
  }

  function download() {
    const entries = Object.entries({ ...recorded, ...changes() }).filter(([, value]) => value !== null);
    const name = `${dataset.value.trim() || run.name}.jsonl`;
    const href = URL.createObjectURL(new Blob([`${JSON.stringify(Object.fromEntries(entries))}\n`]));
    h("a", { href, download: name }).click();
    addEventListener("hashchange", () => URL.revokeObjectURL(href), { once: true });
    return ["Downloaded as ", h("code", name)];
  }

  const answers = plural(recorded.answers?.length ?? 0, "recorded answer");
  const fields = [
    h("p", `The case has this run's input, and ${answers} of tools and people. It may hold personal data.`),
    Object.entries(NOT_IN_A_CASE).map(([type, words]) => types.has(type) && notice("degraded", words)),
    field("Dataset", dataset, datasets ? "A file in the project's evals folder." : "Your key may only download it."),
    h(
      "datalist",
      { id: "datasets" },
      datasets?.map((value) => h("option", { value })),
    ),
    field("Case id", id),
    expected.element,
    field("Expression that must hold", expect),
    fold("The case as it was recorded", () => valueBox(recorded)),
  ];
  const buttons = [datasets && submit("Save", "primary"), submit("Download", datasets ? "" : "primary", "download")];
  return action({ fields, buttons, act: async ({ choice }) => (choice === "download" ? download() : save()) });
}

/** `read` gives no change unless the user has made one, so that the recorded value stays exactly as it was. */
function createExpectedInput(recorded) {
  const wasJson = recorded != null && typeof recorded !== "string";
  const input = h("textarea.code", { rows: 2, spellcheck: "false" });
  const isJson = checkbox("It is JSON", { checked: wasJson });
  input.value = recorded == null ? "" : asText(recorded);
  const initial = input.value;
  function read() {
    if (input.value === initial && isJson.control.checked === wasJson) return {};
    try {
      return { expected: input.value === "" ? null : isJson.control.checked ? parseJson(input.value) : input.value };
    } catch (error) {
      throw new Error(`The expected output is not JSON: ${error.message}`);
    }
  }
  return { element: [field("Expected output", input, "Leave it empty to accept any."), isJson], read };
}
