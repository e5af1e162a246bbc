// Inputs, buttons and dialogs.

import { h } from "../lib/dom.js";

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

export function dialog(title, ...content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", title), content);
  addEventListener("hashchange", () => element.close(), { once: true });
  document.body.append(element);
  element.showModal();
  return element;
}

export const closeButton = (text) => button(text, ({ target }) => target.closest("dialog").close());
