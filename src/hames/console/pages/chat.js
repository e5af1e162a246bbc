// A conversation with an agent. Each turn is a run on one thread, so it can be left and taken up again.

import { api } from "../lib/api.js";
import { h, keyed } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { asText } from "../lib/json.js";
import { follow, isEnded, keepFresh } from "../lib/live.js";
import { link, remember } from "../lib/routes.js";
import { form, submit } from "../parts/controls.js";
import { empty, fold, notice, page, rowLink, status, table } from "../parts/layout.js";
import { schemaInput } from "../parts/schema-form.js";
import { text, valueBox } from "../parts/values.js";
import { waitCard } from "../parts/waits.js";
import { runActions } from "../run/actions.js";
import { createLiveOutput } from "../run/live-output.js";
import { definitionTable, isDescribed } from "./start.js";

export const chatPage = (route) => (route.name ? conversation(route) : overview(route));

async function overview({ signal }) {
  const [definitions, runs] = await Promise.all([
    api.get("definitions", {}, signal),
    api.get("runs", { limit: 200 }, signal),
  ]);
  const agents = definitions.items.filter((each) => each.kind === "agent");
  const turns = runs.items.filter((run) => run.thread && run.kind === "agent");
  const latest = [...Map.groupBy(turns, (run) => run.thread).values()].map(([run]) => run).slice(0, 20);
  const about = (run) => [
    rowLink(link("chat", run.name, { thread: run.thread }), run.name),
    h("small.clipped", h("code", run.thread), asText(run.output ?? "").slice(0, 300)),
  ];
  const columns = [
    ["Recent conversations", about, "main"],
    ["User", (run) => run.user, "wide"],
    ["Last turn", (run) => time(run.created_at), "number"],
  ];
  const none = empty("No agents", "The project has no agent that your key may start.");
  return page("Chat", null, definitionTable(agents, "chat", none), latest.length > 0 && table(columns).show(latest));
}

async function conversation({ name, query, signal }) {
  const definition = await api.get(`definitions/${encodeURIComponent(name)}`, {}, signal);
  const thread = query.thread ?? `chat-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  const log = h(".stack.turns", { role: "log" });
  const toEnd = () => scrollTo(0, document.body.scrollHeight);
  const live = createLiveOutput(toEnd);
  const showTurns = keyed(log, (run) => turn(run, () => refreshSoon()));
  const requests = new Map();
  let turns = [];

  async function meet(run) {
    requests.set(run.id, (await api.event(run.id, 0, signal)).data.request);
    const isActive = () => !isEnded(turns.find(({ id }) => id === run.id) ?? run);
    if (!isActive()) return;
    follow(run.id, 0, signal, isActive, (event) => {
      // The reply stays until its turn shows it.
      if (event.kind === "step.intent") live.clear();
      else if (event.kind !== "step.done") live.handle(event);
      if (event.kind.startsWith("run.")) refreshSoon();
    });
  }

  const refreshSoon = await keepFresh(signal, 2000, async () => {
    const before = JSON.stringify(turns);
    const { items } = await api.get("runs", { thread, limit: 100 }, signal);
    await Promise.all(items.filter((run) => !requests.has(run.id)).map(meet));
    turns = items.reverse().map((run) => ({ ...run, request: requests.get(run.id) }));
    if (!turns.some((run) => run.status === "running")) live.clear();
    showTurns(turns);
    if (before !== JSON.stringify(turns)) requestAnimationFrame(toEnd);
  });

  const composer = createComposer(definition, turns.at(-1)?.request.params, async (message, params) => {
    await api.post("runs", { name, message, params, thread });
    remember({ thread });
    refreshSoon();
  });
  const intro = definition.description && h("p.muted", definition.description);
  const element = page(
    name,
    h("a.button", { href: link("chat", name) }, "New chat"),
    intro,
    log,
    live.element,
    composer,
  );
  element.classList.add("reading", "chat");
  return element;
}

function createComposer({ params: schema }, earlierParams, send) {
  const params = isDescribed(schema) ? schemaInput({ ...schema, default: earlierParams }, "Params", true) : null;
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    message.form.requestSubmit();
  };
  const message = h("textarea", {
    rows: 1,
    required: true,
    "data-focus": true,
    "aria-label": "Message",
    placeholder: "Message",
    onkeydown,
  });
  async function act() {
    await send(message.value, await params?.read());
    message.value = "";
  }
  const settings = params && fold("Params", () => params.element, true);
  return h(".composer", form(act, settings, h(".send", message, submit("Send"))));
}

function turn(run, onChanged) {
  const { output, error, request } = run;
  const footer = [
    status(run.status),
    h("a", { href: link("runs", run.id) }, "See its steps"),
    runActions(run, onChanged),
  ];
  return h(
    ".turn",
    h(".bubble.mine", text(asText(request.message ?? request.params))),
    output !== null && h(".bubble", typeof output === "string" ? text(output) : valueBox(output)),
    error && notice("failed", text(error.message)),
    run.waits.map((wait) => waitCard({ ...wait, run: run.id }, onChanged)),
    h("footer.row", footer),
  );
}
