// Each tool's health, the unwell first.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, percent, words } from "../lib/format.js";
import { empty, page, status, table, tag } from "../parts/layout.js";
import { choiceFilter, createList, firstMatches, searchFilter } from "../parts/list.js";

const ORDER = ["down", "degraded", "healthy"];

const latency = (ms) => duration(ms == null ? null : ms / 1000);
const about = (tool) => (tool.reason ? h("small.problem", tool.reason) : h("small.clipped", tool.description));

const COLUMNS = [
  ["State", (tool) => status(tool.state), "narrow"],
  ["Tool", (tool) => [h("strong", tool.name), " ", tag(tool.version), about(tool)], "main"],
  ["Kind", (tool) => tool.kind, "wide"],
  ["Effect", (tool) => tool.effect, "wide"],
  ["Calls", (tool) => count(tool.calls), "number wide"],
  ["Available", (tool) => percent(tool.availability), "number"],
  ["p50", (tool) => latency(tool.p50_ms), "number wide"],
  ["p95", (tool) => latency(tool.p95_ms), "number wide"],
];

export async function toolsPage(route) {
  async function load({ q, state }, wanted) {
    const { items } = await api.get("tools", {}, route.signal);
    const tools = items
      .filter((tool) => !state || tool.state === state)
      .map((tool) => ({ ...tool, id: `${tool.name}@${tool.version}` }))
      .sort((one, other) => ORDER.indexOf(one.state) - ORDER.indexOf(other.state));
    return firstMatches(tools, q, wanted, (tool) => [tool.name, tool.kind, tool.description].join(" "));
  }

  const list = await createList(route, {
    filters: [
      searchFilter("Name"),
      choiceFilter(
        "State",
        "state",
        ORDER.map((state) => [state, words(state)]),
      ),
    ],
    view: table(COLUMNS, empty("No tools here", "They are defined in the project's tools folder.")),
    load,
    everyMs: 5000,
  });
  return page("Tools", h("span.muted", "Figures are of each tool's last 100 calls"), list.element);
}
