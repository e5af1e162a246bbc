// What the caller may start, and the form that starts one of them.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { go, link } from "../lib/routes.js";
import { isDescribed } from "../lib/schema.js";
import { action } from "../parts/action.js";
import { field, submit } from "../parts/controls.js";
import { card, empty, fold, notice, page, rowLink, table, tag } from "../parts/layout.js";
import { createList, firstMatches, searchFilter } from "../parts/list.js";
import { schemaInput } from "../parts/schema-form.js";
import { createOnce, startedEarlier } from "../run/actions.js";
import { createGraph } from "../run/graph.js";

// Forms that were begun and have started nothing, by address. Each keeps its values and its intent's id.
const drafts = new Map();

const pathOf = (name) => `definitions/${encodeURIComponent(name)}`;

export const startPage = (route) => (route.name ? startForm(route) : catalogue(route));

async function catalogue(route) {
  const { items, problems } = await api.get("definitions", {}, route.signal);
  const broken = problems.length > 0 && [
    h("strong", "The files have problems, so the last good ones are in use"),
    h(
      "ul",
      problems.map((each) => h("li", each)),
    ),
  ];
  const name = (each) => [
    rowLink(link("start", each.name), each.name),
    " ",
    tag(each.version),
    h("small", each.description),
  ];
  const columns = [
    ["Name", name, "main"],
    ["Kind", (each) => each.kind, "number"],
  ];
  const list = await createList(route, {
    filters: [searchFilter("Name or description")],
    view: table(columns, empty("Nothing to start", "No workflow or agent here is one that your key may start.")),
    load: ({ q }, wanted) => firstMatches(items, q, wanted, (each) => `${each.name} ${each.description}`),
  });
  return page("Start a run", null, broken && notice("failed", broken), list.element);
}

async function startForm({ name, query: { from }, signal }) {
  const definition = await api.get(pathOf(name), {}, signal);
  const graph = definition.kind === "workflow" && createGraph(await api.get(`${pathOf(name)}/graph`, {}, signal));
  const earlier = from ? (await api.event(from, 0, signal)).data.request : {};
  const address = link("start", name, { from });
  const form = drafts.get(address) ?? createForm(name, definition, earlier, () => drafts.delete(address));
  form.addEventListener("input", () => drafts.set(address, form), { signal });
  form.addEventListener("submit", () => form.matches(".done") || drafts.set(address, form), { signal });
  const content = [definition.description && h("p.muted", definition.description), graph && graph.element];
  const chat = definition.kind === "agent" && h("a.button", { href: link("chat", name) }, "Chat with it");
  return page(`Start ${name}`, chat, content, card(null, form));
}

function createForm(name, definition, earlier, onStarted) {
  const message =
    definition.kind === "agent" && Object.assign(h("textarea", { rows: 1 }), { value: earlier.message ?? "" });
  const tags = h("textarea", { rows: 1, placeholder: "order=A17" });
  const holder = h("div");
  let [schema, params] = [];

  function showParams(given, values) {
    schema = given;
    params = schemaInput({ type: "object", ...schema }, "Params", isDescribed(schema), values);
    fill(holder, params.element).hidden = !isDescribed(schema) && schema?.additionalProperties === false;
  }

  async function act({ id }) {
    const given = { params: await params.read(), message: message.value || undefined, tags: readTags(tags.value) };
    const run = await createOnce("runs", { id, name, ...given }).catch((error) => explain(error, given.params));
    onStarted();
    if (run.isEarlier) return startedEarlier(run);
    if (holder.isConnected) go("runs", run.id);
    return "Started";
  }

  async function explain(error, values) {
    const today = error.code === "bad_params" ? (await api.get(pathOf(name))).params : schema;
    if (JSON.stringify(today) === JSON.stringify(schema)) throw error;
    showParams(today, values);
    throw new Error(`The params of ${name} have changed since this page was opened. Check the form, and start again.`);
  }

  showParams(definition.params, earlier.params);
  const fields = [
    message && field("Message", message),
    holder,
    fold("Tags", () => field("Tags, to find the run by", tags, "One KEY=VALUE on each line.")),
  ];
  return action({ act, fields, buttons: submit("Start") });
}

function readTags(text) {
  const pair = (line) => {
    const found = line.match(/^\s*([^=]*?)\s*=\s*(.*?)\s*$/);
    if (!found) throw new Error(`The tag "${line}" is not of the form KEY=VALUE.`);
    return found.slice(1);
  };
  return Object.fromEntries(
    text
      .split("\n")
      .filter((line) => line.trim())
      .map(pair),
  );
}
