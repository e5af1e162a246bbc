// Inputs, forms and dialogs.

import { fill, h } from "../lib/dom.js";

export function field(label, control, hint) {
  return h(".field", h("label", h("span", label), control), hint && h("small", hint));
}

export function checkbox(label, attributes) {
  return h("label.check", h("input", { type: "checkbox", ...attributes }), label);
}

/** `options` are [value, text] pairs. */
export function select(options, chosen, attributes = {}) {
  return h(
    "select",
    attributes,
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );
}

export const button = (text, onclick, kind) => h("button", { type: "button", class: kind, onclick }, text);

export const submit = (text, kind = "primary", value) => h("button", { class: kind, value }, text);

/** `act` gets the value of the button that was pressed. If it fails, the form says why and keeps what was typed. */
export function form(act, ...content) {
  const fields = h("fieldset", content);
  const problem = h("p.problem", { role: "alert" });
  let busy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    fields.ariaBusy = busy = true;
    fill(problem);
    await act(event.submitter?.value).catch((error) => fill(problem, error.message));
    fields.ariaBusy = busy = false;
  }
  return h("form", { onsubmit }, fields, problem);
}

export function dialog(title, ...content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", title), content);
  addEventListener("hashchange", () => element.close(), { once: true });
  document.body.append(element);
  element.showModal();
  return element;
}

export const closeButton = (text) => button(text, ({ target }) => target.closest("dialog").close());

/** Asks before doing `act`. */
export function confirm(title, content, actButton, act) {
  const buttons = h(".row.end", closeButton("Back"), actButton);
  const element = dialog(
    title,
    form(() => act().then(() => element.close()), content, buttons),
  );
}
