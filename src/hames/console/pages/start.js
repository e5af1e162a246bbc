// What the caller may start, and the form that starts one of them.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { go, link } from "../lib/routes.js";
import { isDescribed } from "../lib/schema.js";
import { action } from "../parts/action.js";
import { field, submit } from "../parts/controls.js";
import { card, empty, fold, notice, page, rowLink, table, tag } from "../parts/layout.js";
import { createList, firstMatches, searchFilter } from "../parts/list.js";
import { schemaInput } from "../parts/schema-form.js";
import { createOnce, startedEarlier } from "../run/actions.js";
import { createGraph } from "../run/graph.js";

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

async function startForm({ name, signal }) {
  const path = `definitions/${encodeURIComponent(name)}`;
  const definition = await api.get(path, {}, signal);
  const graph = definition.kind === "workflow" && createGraph(await api.get(`${path}/graph`, {}, signal));
  const params = schemaInput({ type: "object", ...definition.params }, "Params", isDescribed(definition.params));
  const message = definition.kind === "agent" && h("textarea", { rows: 1 });
  const tags = h("textarea", { rows: 1, placeholder: "order=A17" });
  async function act({ id }) {
    const given = { params: await params.read(), message: message.value || undefined, tags: readTags(tags.value) };
    const run = await createOnce("runs", { id, name, ...given });
    if (run.isEarlier) return startedEarlier(run);
    if (!signal.aborted) go("runs", run.id);
    return "Started";
  }
  const takesParams = isDescribed(definition.params) || definition.params?.additionalProperties !== false;
  const fields = [
    message && field("Message", message),
    takesParams && params.element,
    fold("Tags", () => field("Tags, to find the run by", tags, "One KEY=VALUE on each line.")),
  ];
  const content = [definition.description && h("p.muted", definition.description), graph && graph.element];
  const form = card(null, action({ act, fields, buttons: submit("Start") }));
  return page(`Start ${name}`, message && h("a.button", { href: link("chat", name) }, "Chat with it"), content, form);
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
