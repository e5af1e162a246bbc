// What the caller may start, and the form that starts one of them.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { go, link } from "../lib/routes.js";
import { form, submit } from "../parts/controls.js";
import { card, empty, notice, page, rowLink, table, tag } from "../parts/layout.js";
import { schemaInput } from "../parts/schema-form.js";
import { createGraph } from "../run/graph.js";

export const startPage = ({ name, signal }) => (name ? startForm(name, signal) : catalogue(signal));

/** Each links to its page in `section`. */
export function definitionTable(definitions, section, whenEmpty) {
  const name = (each) => [
    rowLink(link(section, each.name), each.name),
    " ",
    tag(each.version),
    h("small", each.description),
  ];
  return table(
    [
      ["Name", name, "main"],
      ["Kind", (each) => each.kind, "number"],
    ],
    whenEmpty,
  ).show(definitions);
}

async function catalogue(signal) {
  const { items, problems } = await api.get("definitions", {}, signal);
  const broken = problems.length > 0 && [
    h("strong", "The files have problems, so the last good ones are in use"),
    h(
      "ul",
      problems.map((each) => h("li", each)),
    ),
  ];
  const none = empty("Nothing to start", "The project has no workflow or agent that your key may start.");
  return page("Start a run", null, broken && notice("failed", broken), definitionTable(items, "start", none));
}

async function startForm(name, signal) {
  const path = `definitions/${encodeURIComponent(name)}`;
  const definition = await api.get(path, {}, signal);
  const graph = definition.kind === "workflow" && createGraph(await api.get(`${path}/graph`, {}, signal));
  const params = schemaInput({ type: "object", ...definition.params }, "Params", isDescribed(definition.params));
  const message = definition.kind === "agent" ? schemaInput({ type: "string" }, "Message") : null;
  async function start() {
    const run = await api.post("runs", { name, params: await params.read(), message: message?.read() });
    go("runs", run.id);
  }
  const content = [definition.description && h("p.muted", definition.description), graph && graph.element];
  const fields = card(null, form(start, message?.element, params.element, h(".row", submit("Start"))));
  return page(`Start ${name}`, message && h("a.button", { href: link("chat", name) }, "Chat with it"), content, fields);
}

export const isDescribed = (schema) =>
  Boolean(Object.keys(schema?.properties ?? {}).length || schema?.required?.length);
