// The one way to change something. Its rules:
//
// - One intent has one id, however often it is sent. The server does what an id asks only once.
// - While a request is under way, and once it has succeeded, a press does nothing.
// - The outcome stays on the page, in the place of the buttons, so nothing around it moves.
// - The second click of a double click never presses a button that the first click brought there.

import { fill, h } from "../lib/dom.js";
import { closeButton, dialog } from "./controls.js";
import { notice } from "./layout.js";

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PX = 8;
const UNSURE = "This may or may not have been done. Press again to find out: it is not done twice.";

/**
 * A form that changes something.
 *
 * `act({ id, choice })` sends the request. `id` names the intent, and `choice` is the pressed button's value. It
 * gives the outcome to show, as text or from `outcome`. If it throws, the form says why and keeps what was typed.
 * With `repeats`, the form can be used again after a success, under a new id.
 *
 * The form has a method `conclude(outcome)`, for when someone else has settled the matter.
 */
export function action({ act, buttons, fields, repeats = false }) {
  const inputs = h("fieldset", fields);
  const choices = h(".row", buttons);
  const result = h(".outcome", { role: "status", tabindex: -1 });
  const problem = h("p.problem", { role: "alert" });
  const element = h("form.action", { onsubmit }, inputs, h(".choices", choices, result), problem);
  let id = newId();
  let state = "ready";

  async function onsubmit(event) {
    event.preventDefault();
    if (state !== "ready") return;
    state = "sending";
    element.ariaBusy = true;
    fill(problem);
    try {
      succeed(await act({ id, choice: event.submitter?.value }));
    } catch (error) {
      if (state !== "done") fail(error);
    }
    element.ariaBusy = false;
  }

  function succeed(shown) {
    if (!repeats) return conclude(shown);
    [id, state] = [newId(), "ready"];
    fill(result, asOutcome(shown));
  }

  function fail(error) {
    state = "ready";
    // A schema's fields take the errors that are theirs, and cancel the event if none is left.
    const tell = (each) => !each.dispatchEvent(new CustomEvent("refused", { detail: error, cancelable: true }));
    if ([...inputs.querySelectorAll("[data-schema]")].map(tell).includes(true)) return;
    fill(problem, error.message, error.isUnsure && ` ${UNSURE}`);
  }

  function conclude(shown) {
    const hadFocus = element.contains(document.activeElement);
    state = "done";
    element.classList.add("done");
    fill(result, asOutcome(shown));
    if (hadFocus) result.focus({ preventScroll: true });
    inputs.disabled = choices.inert = true;
    fill(problem);
  }

  return Object.assign(element, { conclude });
}

/** An outcome that is not a plain success. `state` is a status, such as "cancelled". */
export const outcome = (state, ...content) => notice(state, content);

/** An action in a dialog, which closes once it has succeeded. `act` shows the outcome on the page behind it. */
export function confirm(title, { act, buttons, fields }) {
  const actAndClose = (intent) => act(intent).then(() => element.close());
  const element = dialog(title, action({ act: actAndClose, fields, buttons: [closeButton("Back"), buttons] }));
}

/** `crypto.randomUUID` is missing from pages that are served over plain HTTP. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

const asOutcome = (shown) => shown && (shown.matches?.(".notice") ? shown : outcome("succeeded", shown));

let lastClick;
addEventListener(
  "click",
  (event) => {
    if (!event.detail) return; // The keyboard made it.
    const pressed = event.target.closest("button") ?? event.target;
    const isSecond =
      lastClick &&
      event.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(event.x - lastClick.x, event.y - lastClick.y) < DOUBLE_CLICK_PX;
    if (isSecond && pressed !== lastClick.pressed && pressed.matches(".action button")) {
      event.preventDefault();
      event.stopPropagation();
    } else lastClick = { pressed, timeStamp: event.timeStamp, x: event.x, y: event.y };
  },
  { capture: true },
);
