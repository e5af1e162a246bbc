// Conversations with agents. Each turn is a run on one thread, so it can be left and taken up again.

import { api, runPath } from "../lib/api.js";
import { h, keyed, redrawn, steadily } from "../lib/dom.js";
import { plural, time } from "../lib/format.js";
import { asText } from "../lib/json.js";
import { follow, isEnded, keepFresh } from "../lib/live.js";
import { currentRoute, link, remember } from "../lib/routes.js";
import { newId } from "../parts/action.js";
import { createComposer } from "../parts/composer.js";
import { button } from "../parts/controls.js";
import { card, empty, fold, notice, page, rowLink, status, table } from "../parts/layout.js";
import { createList, searchFilter } from "../parts/list.js";
import { text, valueBox } from "../parts/values.js";
import { createWaitList } from "../parts/waits.js";
import { createRunActions } from "../run/actions.js";
import { createLiveOutput } from "../run/live-output.js";

const TURNS_PER_PAGE = 20;
const NEAR_END_PX = 40;
// After one of these, what a model was writing is no longer the reply.
const ENDS_A_DRAFT = ["step.intent", "wait.opened", "run.resumed"];

export const chatPage = (route) => (route.name ? conversation(route) : overview(route));

async function overview(route) {
  const agents = (await api.get("definitions", {}, route.signal)).items.filter((each) => each.kind === "agent");
  const isAgent = (run) => agents.some(({ name }) => name === run.name);
  const about = (run) => [
    rowLink(isAgent(run) ? link("chat", run.name, { thread: run.thread }) : link("threads", run.thread), run.name),
    h("small.clipped", h("code", run.thread), asText(run.output ?? run.waits[0]?.message ?? "").slice(0, 300)),
  ];
  const columns = [
    ["Status", (run) => status(run.status), "narrow"],
    ["Conversation", about, "main"],
    ["User", (run) => run.user, "wide"],
    ["Last turn", (run) => time(run.created_at), "number"],
  ];
  const list = await createList(route, {
    filters: [searchFilter("Agent, user or thread")],
    view: table(columns, empty("No conversations here")),
    load: ({ q }, wanted) => api.list("runs", { last_turn: true, q: q?.trim() }, route.signal, wanted),
    pageSize: 20,
    everyMs: 5000,
  });
  const opener = ({ name, description }) => h("a.button", { href: link("chat", name), title: description }, name);
  const none = h("p.muted", "The project has no agent that your key may start.");
  return page("Chat", null, card("New chat with", agents.length ? h(".row", agents.map(opener)) : none), list.element);
}

async function conversation({ name, query, signal }) {
  const definition = await api.get(`definitions/${encodeURIComponent(name)}`, {}, signal);
  const thread = query.thread ?? `chat-${newId()}`;
  const log = h(".stack.turns", { role: "log" });
  const earlier = button("Show earlier turns", showEarlier);
  const turns = new Map();
  const arrange = keyed(
    log,
    (run) => turns.get(run.id).element,
    (run) => run.id,
  );
  let wanted = Math.max(Number(query.shown) || 0, TURNS_PER_PAGE);
  let runs = [];
  let composer;

  function showEarlier() {
    wanted = runs.length + TURNS_PER_PAGE;
    remember({ thread, shown: wanted });
    refreshSoon();
  }

  async function meet(run) {
    // A browser has few connections, so only the turn that is under way is followed.
    const isCurrent = () => runs.find((each) => !isEnded(each))?.id === run.id;
    turns.set(run.id, await createTurn(run, { signal, isCurrent, onChanged: () => refreshSoon() }));
  }

  const refreshSoon = await keepFresh(signal, 2000, async () => {
    const { items, hasMore } = await api.list("runs", { thread }, signal, wanted);
    await Promise.all(items.filter((run) => !turns.has(run.id)).map(meet));
    await Promise.all(items.map((run) => turns.get(run.id).readPast(run)));
    // A new turn must not push the oldest one off the page.
    runs = [...runs.filter((run) => !items.some(({ id }) => id === run.id)), ...items.reverse()];
    await keepingTheEnd(() => {
      earlier.hidden ||= !hasMore;
      steadily(() => arrange(runs));
      return Promise.all(runs.map((run) => turns.get(run.id).show(run, run === runs.at(-1))));
    });
    composer?.noteTurns(runs);
  });

  function onSend(request) {
    remember({ ...currentRoute().query, thread });
    toEnd();
    request.then(refreshSoon, refreshSoon);
  }

  const earlierParams = turns.get(runs.at(-1)?.id)?.request.params;
  composer = createComposer({ definition, thread, isNew: !query.thread, earlierParams, onSend });
  composer.noteTurns(runs);
  const links = [
    query.thread && h("a.button", { href: link("threads", thread) }, "The whole thread"),
    h("a.button", { href: link("chat", name) }, "New chat"),
  ];
  const intro = definition.description && h("p.muted", definition.description);
  const element = page(name, links, intro, h(".row.center", earlier), log, composer.element);
  element.classList.add("reading", "chat");
  if (!history.state?.place) requestAnimationFrame(toEnd);
  return element;
}

const toEnd = () => scrollTo(0, document.documentElement.scrollHeight);

/** The page follows a growing conversation, unless the user has scrolled up. */
async function keepingTheEnd(change) {
  const { scrollHeight } = document.documentElement;
  const [wasAt, wasAtEnd] = [scrollY, scrollY + innerHeight >= scrollHeight - NEAR_END_PX];
  await change();
  if (wasAtEnd && scrollY >= wasAt && document.documentElement.scrollHeight > scrollHeight) toEnd();
}

async function createTurn({ id }, { signal, isCurrent, onChanged }) {
  const { request } = (await api.event(id, 0, signal)).data;
  const waits = createWaitList(onChanged, { withContext: false });
  const live = createLiveOutput();
  const actions = createRunActions(onChanged);
  const [reply, state] = [h(".reply"), h("span")];
  const [showReply, showState] = [redrawn(reply, replyOf), redrawn(state, status)];
  const behind = h("span.muted", "The agent reads this only after the turn above, which it does not stop.");
  const footer = h("footer.row", state, behind, h("a", { href: link("runs", id) }, "See its steps"), actions.element);
  const mine = h(".bubble.mine", text(asText(request.message ?? request.params)));
  let isFollowed = false;
  let past = { asOf: null, waits: [] };

  /** A wait may have opened and ended between two looks, so they are read again whenever the run has moved on. */
  async function readPast(run) {
    const asOf = JSON.stringify([run.status, run.ended_at, run.waits.map((wait) => wait.id)]);
    if (asOf === past.asOf) return;
    const { items } = await api.list(runPath(id, "waits"), {}, signal);
    past = { asOf, waits: items.filter((wait) => wait.state !== "open") };
  }

  function handle(event) {
    // A finished reply stays until the turn shows it, or until the model begins another.
    if (ENDS_A_DRAFT.includes(event.kind)) live.clear();
    else if (event.kind !== "step.done") keepingTheEnd(() => live.handle(event));
    if (event.kind.startsWith("run.")) onChanged();
  }

  function show(run, isLast) {
    if (!isFollowed && isCurrent()) follow(id, 0, signal, isCurrent, handle);
    isFollowed ||= isCurrent();
    if (isEnded(run)) live.clear();
    showReply({ output: run.output, error: run.error, citations: run.citations });
    showState(run.status);
    behind.hidden = isEnded(run) || isCurrent();
    actions.show(run, { mayRetry: isLast });
    const open = run.waits.filter((wait) => !past.waits.some((each) => each.id === wait.id));
    return waits.show([...past.waits, ...open].map((wait) => ({ ...wait, run: id })));
  }

  return { element: h(".turn", mine, waits.element, live.element, reply, footer), request, readPast, show };
}

function replyOf({ output, error, citations = [] }) {
  const source = ({ id, verified, source, page, text: passage }) =>
    h(
      "div",
      h("strong", `[${id}] `, verified ? source : "No search gave this", page && `, page ${page}`),
      passage && text(passage),
    );
  return [
    output !== null && h(".bubble", typeof output === "string" ? text(output) : valueBox(output)),
    citations.length > 0 && fold(plural(citations.length, "source"), () => citations.map(source)),
    error && notice("failed", text(error.message)),
  ];
}
