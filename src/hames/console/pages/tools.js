// Each tool's health, the unwell first.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, percent } from "../lib/format.js";
import { keepFresh } from "../lib/live.js";
import { empty, page, status, table, tag } from "../parts/layout.js";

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

export async function toolsPage({ signal }) {
  const list = table(COLUMNS, empty("No tools", "They are defined in the project's tools folder."));
  await keepFresh(signal, 5000, async () => {
    const { items } = await api.get("tools", {}, signal);
    list.show(items.sort((one, other) => ORDER.indexOf(one.state) - ORDER.indexOf(other.state)));
  });
  return page("Tools", h("span.muted", "Figures are of each tool's last 100 calls"), list.element);
}
