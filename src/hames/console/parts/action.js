// The one way to change something. Its rules:
//
// - One intent has one id, however often it is sent. The server does what an id asks only once.
// - While a request is under way, and once it has succeeded, a press does nothing.
// - The outcome stays on the page, in the place of the buttons, so nothing around it moves.
// - The second click of a double click presses nothing, not even a button that the first click brought there.

import { fill, h, steadily } from "../lib/dom.js";
import { closeButton, dialog } from "./controls.js";
import { notice } from "./layout.js";

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PX = 8;
const UNSURE = "This may or may not have been done. Press again to find out: it is not done twice.";

let lastClick;

/**
 * A form that changes something.
 *
 * `act({ id, choice })` sends the request. `id` names the intent, and `choice` is the pressed button's value. It
 * gives the outcome to show, as text or from `outcome`. If it throws, the form says why and keeps what was typed.
 * With `repeats`, the form can be used again after a success, under a new id.
 *
 * The form has a method `conclude(outcome)`, for when the page learns of the outcome in another way.
 */
export function action({ act, buttons, fields, repeats = false }) {
  const inputs = h("fieldset", fields);
  const choices = h(".row", buttons);
  const result = h(".outcome", { role: "status", tabindex: -1 });
  const problem = h("p.problem", { role: "alert" });
  const element = h("form.action", { onsubmit, onkeydown, novalidate: true });
  let id = newId();
  let state = "ready";
  fill(element, inputs, h(".choices", choices, result), problem);

  async function onsubmit(event) {
    event.preventDefault();
    if (state !== "ready") return;
    const intent = { id, choice: event.submitter?.value };
    state = "sending";
    choices.ariaBusy = true;
    try {
      conclude(await act(intent));
    } catch (error) {
      if (state === "sending" && id === intent.id) fail(error);
    }
    if (state === "sending") state = "ready";
    choices.ariaBusy = false;
  }

  /** Enter in a field would press the first button, which must not decide between several. */
  function onkeydown(event) {
    const hasChoices = choices.querySelectorAll("button:not([type=button])").length > 1;
    if (event.key === "Enter" && hasChoices && event.target.matches("input:not([type=file])")) event.preventDefault();
  }

  function fail(error) {
    lastClick = null;
    // A schema's fields take the errors that are theirs, and cancel the event if none is left.
    const tell = (each) => !each.dispatchEvent(new CustomEvent("refused", { detail: error, cancelable: true }));
    const isShown = [...inputs.querySelectorAll("[data-schema]")].map(tell).includes(true);
    fill(problem, !isShown && [error.message, error.isUnsure && ` ${UNSURE}`]);
  }

  function conclude(shown) {
    const hadFocus = element.contains(document.activeElement);
    steadily(() => {
      element.classList.toggle("done", !repeats);
      fill(result, asOutcome(shown));
      fill(problem);
    });
    if (repeats) {
      id = newId();
      return;
    }
    state = "done";
    if (hadFocus) result.focus({ preventScroll: true });
    inputs.disabled = choices.inert = true;
  }

  return Object.assign(element, { conclude });
}

/** An outcome that is not a plain success. `state` is a status, such as "cancelled". */
export const outcome = (state, ...content) => notice(state, content);

/** An action in a dialog. It closes if `act` gives no outcome, so `act` must then show one on the page behind it. */
export function confirm(title, { act, buttons, fields }) {
  const actAndClose = async (intent) => (await act(intent)) ?? element.close();
  const form = action({ act: actAndClose, fields, buttons: [closeButton("Back"), buttons] });
  const element = dialog(title, form, h(".row.end.afterwards", closeButton("Close")));
}

/** `crypto.randomUUID` is missing from pages that are served over plain HTTP. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

const asOutcome = (shown) => shown && (shown.matches?.(".notice") ? shown : outcome("succeeded", shown));

function ignoreSecondClick(event) {
  if (!event.detail) return; // The keyboard made it.
  const isSecond =
    lastClick &&
    event.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS &&
    Math.hypot(event.x - lastClick.x, event.y - lastClick.y) < DOUBLE_CLICK_PX;
  if (isSecond && event.target.closest(":is(.choices, .run-actions) button")) {
    event.preventDefault();
    event.stopPropagation();
  } else lastClick = event;
}

addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("input", () => (lastClick = null), { capture: true });
