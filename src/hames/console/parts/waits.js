// What runs need from people, as a list of cards. Its rules:
//
// - A card answers its own wait, by id, and the server takes one answer for each.
// - A card never leaves or changes its place. Once its wait is over, it says how that ended, as the server tells it.
// - A new card goes last, and appears only when it is complete.

import { api, runPath, session } from "../lib/api.js";
import { h, redrawn, steadily } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { action, outcome } from "./action.js";
import { answerFor } from "./answers.js";
import { icon } from "./icons.js";
import { fold, notice } from "./layout.js";
import { text, valueBox } from "./values.js";

const LOOKS_AFTER_ANSWER_MS = [700, 2000, 5000, 15_000, 40_000];
const SHOWN_CHARS = 160;
// A signal that was sent by name may be ahead in the run's mail. Only a worker can tell which of the two counts.
const UNTIL_READ = { wait: 2 };

const KINDS = {
  approval: ["waiting", (wait) => `Approve ${wait.tool ?? wait.path}`],
  question: ["waiting", () => "The agent asks"],
  signal: ["waiting", (wait) => `Waiting for the signal ${wait.signal}`],
  timer: ["waiting", (wait) => (wait.path ? "Sleeping" : "Queued")],
  child: ["waiting", () => "Waiting for a child run"],
  undo_failed: ["blocked", () => "An undo has failed"],
  in_doubt: ["blocked", (wait) => `Did ${wait.tool ?? wait.path} happen?`],
  diverged: ["blocked", () => "The code no longer fits this run's record"],
  crashing: ["blocked", () => "This run keeps stopping its worker"],
};
const RESOLVED = { done: "marked as done", retry: "tried again", fail: "marked as failed" };

const needsNobody = ({ kind }) => kind === "timer" || kind === "child";
const isOver = ({ state = "open" }) => state !== "open";
const keyOf = (wait) => (needsNobody(wait) ? JSON.stringify(wait) : `${wait.run} ${wait.id}`);
const pathOf = (wait) => runPath(wait.run, "waits", wait.id);

// Open cards that someone has typed in. Such a card comes back as it was, on any page that shows its wait.
const drafts = new Map();

/** Gives `{ element, show(waits), reset }`. Each wait's `run` is its run's id. `onAnswered` follows each answer. */
export function createWaitList(onAnswered, { withContext = true } = {}) {
  const element = h(".stack", { onanswered: onAnswered });
  const cards = new Map();
  let showing = Promise.resolve();

  async function showNow(waits) {
    const listed = new Map(waits.map((wait) => [keyOf(wait), wait]));
    const added = await Promise.all(waits.filter((wait) => !cards.has(keyOf(wait))).map(completed));
    steadily(() => {
      for (const wait of added) {
        const card = drafts.get(keyOf(wait)) ?? createCard(wait, withContext);
        cards.set(keyOf(wait), card);
        element.append(card.element);
      }
      for (const [key, card] of cards) {
        if (listed.has(key)) card.update(listed.get(key));
        else if (!needsNobody(card.wait)) card.findEnding();
        else if (cards.delete(key)) card.element.remove();
      }
    });
  }

  function reset() {
    cards.clear();
    element.replaceChildren();
  }

  const inTurn = (work) => (showing = showing.then(work, work));
  return { element, show: (waits) => inTurn(() => showNow(waits)), reset: () => inTurn(reset) };
}

/** Adds why it is asked, and whether this user may answer. A card can do without these. */
async function completed(wait) {
  const lacksNothing = needsNobody(wait) || isOver(wait) || (wait.kind !== "approval" && "may_answer" in wait);
  return lacksNothing ? wait : { ...wait, ...(await api.get(pathOf(wait)).catch(() => ({}))) };
}

function createCard(wait, withContext) {
  const [state, title] = KINDS[wait.kind];
  const [keyNote, later] = [h("p.key-note"), h(".stack")];
  const showKey = redrawn(keyNote, (use) => describeKey(wait.key, use));
  const showLater = redrawn(later, describeLater);
  const form = !needsNobody(wait) && answerForm();
  const oninput = () => drafts.set(keyOf(wait), card);
  const element = h(
    "article.card.wait",
    { "data-status": state, "data-row": true, tabindex: -1, "aria-label": title(wait), oninput },
    h("header", h("h2", icon(state), title(wait)), h(".row.muted", origin(wait))),
    details(wait, withContext),
    withContext && later,
    wait.kind === "approval" && wait.key && keyNote,
    form,
  );
  const card = { wait, element, update, findEnding };
  let [hasEnded, isAsking] = [false, false];

  function answerForm() {
    if (isOver(wait)) return action({});
    if (wait.may_answer === false) return action({ buttons: h("p.muted", "Your key may not answer this.") });
    const { fields, buttons, read } = answerFor(wait);
    return action({ fields, buttons, act: async ({ choice }) => send(await read(choice)) });
  }

  async function send(answer) {
    const reply = await api.post(pathOf(wait), answer, wait.kind === "signal" ? UNTIL_READ : {}).catch((error) => {
      if (error.status !== 409) throw error;
      return { conflict: error };
    });
    const ended = await api.get(pathOf(wait));
    if (!isOver(ended)) throw reply.conflict ?? new Error("The wait is still open.");
    element.dispatchEvent(new Event("answered", { bubbles: true }));
    const shown = end(ended, { sent: answer, warnings: reply.warnings });
    if (wait.name) reportTrouble(wait.run, shown.lastChild); // Only a list of many runs has no status in sight.
    return shown;
  }

  function end(ended, attempt) {
    hasEnded = true;
    element.classList.add("over");
    return describeEnding(ended, { ...attempt, hasTyped: drafts.delete(keyOf(wait)) });
  }

  /** A wait that is no longer listed may only have been pushed off the page, so the server is asked. */
  async function findEnding() {
    if (hasEnded || isAsking) return;
    isAsking = true;
    const ended = await api.get(pathOf(wait)).catch((error) => (error.status === 404 ? { state: "withdrawn" } : wait));
    isAsking = false;
    if (isOver(ended) && !hasEnded) form.conclude(end(ended));
  }

  function update(now) {
    if (hasEnded) return;
    if (isOver(now)) return form.conclude(end(now));
    showKey(now.key_use ?? null);
    showLater(now.later_messages ?? wait.later_messages ?? []);
  }

  return card;
}

/** An approval is not yet a payment. For a while, the outcome is told if the run then fails or is blocked. */
async function reportTrouble(id, words) {
  for (const ms of LOOKS_AFTER_ANSWER_MS) {
    await new Promise((resolve) => setTimeout(resolve, ms));
    const run = words.isConnected && (await api.get(runPath(id)).catch(() => null));
    if (!run || ["queued", "running"].includes(run.status)) continue;
    const trouble = { failed: "The run then failed", blocked: "The run is now blocked" }[run.status];
    if (trouble) steadily(() => words.append(h("div", h("a.problem", { href: link("runs", id) }, trouble))));
    return;
  }
}

function describeLater(messages) {
  const title = h("strong", "The user has written since, and the agent has not read it");
  return messages.length > 0 && notice("blocked", title, messages.map(text));
}

function origin({ run, name, user, thread, path, since, until }) {
  return [
    name && h("a", { href: link("runs", run, { step: path }) }, `${name} · ${run}`),
    path && h("code", path),
    user && h("span", `for ${user}`),
    thread && h("a", { href: link("threads", thread) }, `thread ${thread}`),
    h("span", time(since)),
    until && h("span", "ends ", time(until)),
  ];
}

function details(wait, withContext) {
  return [
    wait.message && h("p.text", wait.message),
    wait.item && h("p.text", h("span.muted", "For the item "), h("strong", wait.item)),
    wait.kind === "approval" && !isOver(wait) && reason(wait),
    wait.blocked_by && h("p", h("a", { href: link("runs", wait.blocked_by) }, `See run ${wait.blocked_by}`)),
    withContext && wait.kind === "approval" && context(wait),
    wait.args != null && valueBox(wait.args),
    wait.kind === "in_doubt" && fold("All that is known, with the idempotency key", () => valueBox(wait)),
    wait.recorded && valueBox({ recorded: wait.recorded, current: wait.current }),
  ];
}

function reason({ when, message, tool, permission }) {
  const why = when ? ["Asked because ", h("code", when), "."] : !message && `${tool ?? "This step"} needs an approval.`;
  const who = permission && [" Holders of ", h("code", permission), " may answer."];
  return (why || who) && h("p.muted", why, who);
}

/** What was said since the user last spoke is in sight, and what came before is one click away. */
function context({ conversation = [], request = {} }) {
  const lines = (messages) =>
    messages.map(({ role, content }) => h(".said", h("b", role === "user" ? "User" : "Agent"), text(content)));
  const from = Math.max(
    conversation.findLastIndex(({ role }) => role === "user"),
    0,
  );
  const said = conversation.length || !request.message ? conversation : [{ role: "user", content: request.message }];
  return [
    Object.keys(request.params ?? {}).length > 0 &&
      fold("What the run was started with", () => valueBox(request.params)),
    from > 0 && fold("Earlier in the conversation", () => lines(said.slice(0, from))),
    lines(said.slice(from)),
  ];
}

function describeKey(key, use) {
  if (!use) return h("span.muted", "Nothing has been sent under its key ", h("code", key), " so far.");
  const by = use.run ? h("a", { href: link("runs", use.run) }, `run ${use.run}`) : "an earlier run";
  const did = use.has_ended ? " is already done, by " : " is already being sent, by ";
  return h("strong", "Its key ", h("code", key), did, by, ". Approving it as it is sends nothing more.");
}

/** `sent` is what this user tried to answer, if they did. */
function describeEnding({ kind, state, answer }, { sent, hasTyped, warnings = [] }) {
  const isSame = ([name, value]) => JSON.stringify(answer[name] ?? null) === JSON.stringify(value ?? null);
  const isOwn = answer?.by === session.me.user && Object.entries(sent ?? {}).every(isSame);
  const unused = !isOwn && (sent ? ". Your answer was not used" : hasTyped && ". What you typed was not used");
  if (state === "expired") return outcome("cancelled", "It timed out", unused);
  if (!answer) return outcome("cancelled", "The run no longer waits for this", unused);
  const { approved, resolution, args, comment, by } = answer;
  const isUnsent = kind === "in_doubt" && resolution === "retry";
  const did =
    (isUnsent ? "marked as not done" : RESOLVED[resolution]) ??
    (approved === undefined ? "answered" : approved ? "approved" : "rejected");
  const said = answer.text ?? comment ?? (answer.data == null ? null : JSON.stringify(answer.data));
  const words = [
    h("strong", isOwn ? `${did[0].toUpperCase()}${did.slice(1)} by ${by}` : `Already ${did} by ${by}`),
    args && `, with the arguments ${clip(JSON.stringify(args))}`,
    said && `: ${clip(said)}`,
    unused,
    warnings.map((each) => `; ${each}`),
  ];
  return outcome(unused ? "blocked" : approved === false || resolution === "fail" ? "failed" : "succeeded", words);
}

const clip = (whole) => (whole.length > SHOWN_CHARS ? `${whole.slice(0, SHOWN_CHARS)}…` : whole);
