// Conversations with agents. Each turn is a run on one thread, so it can be left and taken up again.

import { api, runPath } from "../lib/api.js";
import { h, keyed, redrawn, steadily } from "../lib/dom.js";
import { plural, time } from "../lib/format.js";
import { asText } from "../lib/json.js";
import { follow, isEnded, keepFresh } from "../lib/live.js";
import { currentRoute, link, remember } from "../lib/routes.js";
import { isDescribed } from "../lib/schema.js";
import { action, newId, outcome } from "../parts/action.js";
import { button, submit } from "../parts/controls.js";
import { card, empty, fold, notice, page, rowLink, status, table } from "../parts/layout.js";
import { createList, searchFilter } from "../parts/list.js";
import { schemaInput } from "../parts/schema-form.js";
import { text, valueBox } from "../parts/values.js";
import { createWaitList } from "../parts/waits.js";
import { createOnce, createRunActions } from "../run/actions.js";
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
    rowLink(
      isAgent(run) ? link("chat", run.name, { thread: run.thread }) : link("threads", run.thread),
      run.name,
    ),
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
    // A new turn must not push the oldest one off the page.
    runs = [...runs.filter((run) => !items.some(({ id }) => id === run.id)), ...items.reverse()];
    await keepingTheEnd(() => {
      earlier.hidden ||= !hasMore;
      steadily(() => arrange(runs));
      return Promise.all(runs.map((run) => turns.get(run.id).show(run)));
    });
    composer?.noteTurns(runs);
  });

  composer = createComposer(definition, turns.get(runs.at(-1)?.id)?.request.params, async (body) => {
    remember({ ...currentRoute().query, thread });
    toEnd();
    return createOnce("runs", { ...body, name, thread }).finally(refreshSoon);
  });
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
  const [started, history] = await Promise.all([api.event(id, 0, signal), api.list(runPath(id, "waits"), {}, signal)]);
  const { request } = started.data;
  const past = history.items.filter((wait) => wait.state !== "open");
  const waits = createWaitList(onChanged, { withContext: false });
  const live = createLiveOutput();
  const actions = createRunActions(onChanged);
  const [reply, state] = [h(".reply"), h("span")];
  const [showReply, showState] = [redrawn(reply, replyOf), redrawn(state, status)];
  const footer = h("footer.row", state, h("a", { href: link("runs", id) }, "See its steps"), actions.element);
  const mine = h(".bubble.mine", text(asText(request.message ?? request.params)));
  let isFollowed = false;

  function handle(event) {
    // A finished reply stays until the turn shows it, or until the model begins another.
    if (ENDS_A_DRAFT.includes(event.kind)) live.clear();
    else if (event.kind !== "step.done") keepingTheEnd(() => live.handle(event));
    if (event.kind.startsWith("run.")) onChanged();
  }

  function show(run) {
    if (!isFollowed && isCurrent()) follow(id, 0, signal, isCurrent, handle);
    isFollowed ||= isCurrent();
    if (isEnded(run)) live.clear();
    showReply({ output: run.output, error: run.error, citations: run.citations });
    showState(run.status);
    actions.show(run);
    const open = run.waits.filter((wait) => !past.some((each) => each.id === wait.id));
    return waits.show([...past, ...open].map((wait) => ({ ...wait, run: id })));
  }

  return { element: h(".turn", mine, waits.element, live.element, reply, footer), request, show };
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

/** Gives `{ element, noteTurns(runs) }`. What is typed while a message is on its way stays in the field. */
function createComposer({ params: schema }, earlierParams, send) {
  const params = isDescribed(schema) ? schemaInput(schema, "Params", true, earlierParams) : null;
  const message = h("textarea", {
    rows: 1,
    "data-focus": true,
    "aria-label": "Message",
    placeholder: "Message",
    onkeydown,
  });
  const settings = params && fold("Params", () => params.element, !earlierParams);
  const form = action({ act, fields: settings, buttons: [message, submit("Send")], repeats: true });
  let unconfirmed; // The last message, until it is known to have arrived.
  let isAsked = false;

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  async function act({ id }) {
    if (!message.value.trim()) return null;
    // An answer to a question makes no run of its own, so other words under its id would be taken for a repeat.
    const isAfterAnswer = unconfirmed?.isAnswer && unconfirmed.text !== message.value;
    const sent = { id: isAfterAnswer ? newId() : (unconfirmed?.id ?? id), text: message.value, isAnswer: isAsked };
    const body = { id: sent.id, message: sent.text, params: (await params?.read()) ?? earlierParams };
    unconfirmed = sent;
    const run = await send(body);
    if (!run.isEarlier) return confirmSent(sent);
    unconfirmed = null;
    return outcome("blocked", "Your earlier message did arrive. This one has not been sent.");
  }

  function confirmSent(sent) {
    if (sent !== unconfirmed) return;
    if (message.value.startsWith(sent.text)) message.setRangeText("", 0, sent.text.length);
    unconfirmed = null;
  }

  function noteTurns(runs) {
    isAsked = runs.some((run) => run.waits.some((wait) => wait.kind === "question"));
    const isOnItsWay = form.querySelector("[aria-busy=true]");
    if (!isOnItsWay && runs.some(({ id }) => id === unconfirmed?.id)) form.conclude(confirmSent(unconfirmed));
  }

  return { element: h(".composer", form), noteTurns };
}
