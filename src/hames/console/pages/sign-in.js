// Asks for a key.

import { api, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { field, form, submit } from "../parts/controls.js";
import { notice } from "../parts/layout.js";
import { brand } from "../parts/shell.js";

export function signInPage(problem) {
  const key = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  const hint = [
    h("code", "hames serve"),
    " prints the first key, and ",
    h("code", "hames keys create"),
    " makes more.",
  ];
  async function signIn() {
    session.key = key.value.trim();
    await api.get("me");
    location.reload();
  }
  const content = [
    problem && notice("failed", problem),
    form(signIn, field("API key", key, h("span", hint)), submit("Sign in")),
  ];
  return h("main.sign-in", h(".card", brand(), h("h1", "Sign in"), content));
}
