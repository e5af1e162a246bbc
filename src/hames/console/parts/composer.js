// Where a chat's next message is typed. Its rules:
//
// - A message answers only the question that was on the page when it was begun. Without one, it is a new turn.
// - Text leaves the field only once it is known to have arrived, and what was typed meanwhile stays.

import { api, runPath, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { isDescribed } from "../lib/schema.js";
import { createOnce } from "../run/actions.js";
import { action, outcome } from "./action.js";
import { submit } from "./controls.js";
import { fold } from "./layout.js";
import { schemaInput } from "./schema-form.js";

const NOT_SENT = {
  otherQuestion: "What the agent asks has changed, so your message was not sent. Read it, and send again.",
  answered: "That question was already answered, so your message was not sent.",
  earlier: "Your earlier message did arrive. This one has not been sent.",
};

/** Gives `{ element, noteTurns(runs) }`. `onSend` gets the promise of each request. */
export function createComposer({ definition, thread, isNew, earlierParams, onSend }) {
  const params = isDescribed(definition.params) ? schemaInput(definition.params, "Params", true, earlierParams) : null;
  const attributes = { rows: 1, "data-focus": true, "aria-label": "Message", placeholder: "Message" };
  const message = h("textarea", { ...attributes, onkeydown, onbeforeinput, oninput: keepDraft });
  const settings = params && fold("Params", () => params.element, !earlierParams);
  const form = action({ act, fields: settings, buttons: [message, submit("Send")], repeats: true });
  const answered = new Set(); // A run may list a question for a moment after it has got its answer.
  let open = []; // The addresses of the open questions.
  let aim; // The question that the text in the field is for.
  let unconfirmed; // The last message, until it is known to have arrived.

  const question = () => open.find((each) => !answered.has(each));
  const draftKey = () => `hames.draft.${session.me.user}.${definition.name}.${isNew ? "" : thread}`;
  message.value = sessionStorage.getItem(draftKey()) ?? "";

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  function onbeforeinput() {
    if (message.selectionEnd - message.selectionStart === message.value.length) aim = question();
  }

  /** A message that may have arrived is no draft: after a reload, it would look as if it were still to be sent. */
  function keepDraft() {
    if (message.value && !unconfirmed) sessionStorage.setItem(draftKey(), message.value);
    else sessionStorage.removeItem(draftKey());
  }

  async function act({ id }) {
    message.focus({ preventScroll: true });
    if (!message.value.trim()) return null;
    if (!unconfirmed && aim !== question()) return settle(NOT_SENT.otherQuestion);
    const given = !aim && ((await params?.read()) ?? earlierParams);
    unconfirmed = { id, text: message.value };
    keepDraft();
    isNew = false;
    const request = aim ? answer(aim, unconfirmed.text) : begin(unconfirmed, given);
    onSend(request);
    try {
      return settle(await request);
    } catch (error) {
      if (!error.isUnsure) unconfirmed = null;
      throw error;
    }
  }

  async function begin({ id, text }, given) {
    const body = { id, name: definition.name, thread, message: text, params: given, may_answer: false };
    return (await createOnce("runs", body)).isEarlier && NOT_SENT.earlier;
  }

  async function answer(path, text) {
    const isTaken = await api.post(path, { text }).catch(async (error) => {
      if (error.status !== 409) throw error;
      const { answer: first } = await api.get(path);
      return first?.by === session.me.user && first.text === text;
    });
    answered.add(path);
    return !isTaken && NOT_SENT.answered;
  }

  function settle(whyNotSent) {
    const { text } = unconfirmed ?? {};
    if (!whyNotSent && message.value.startsWith(text)) message.setRangeText("", 0, text.length);
    [unconfirmed, aim] = [null, question()];
    keepDraft();
    return whyNotSent ? outcome("blocked", whyNotSent) : null;
  }

  function noteTurns(runs) {
    const asked = (run) => run.waits.filter(({ kind }) => kind === "question");
    open = runs.flatMap((run) => asked(run).map((wait) => runPath(run.id, "waits", wait.id)));
    const isOnItsWay = form.querySelector("[aria-busy=true]");
    if (!isOnItsWay && runs.some(({ id }) => id === unconfirmed?.id)) form.conclude(settle());
  }

  return { element: h(".composer", form), noteTurns };
}
