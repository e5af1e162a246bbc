// Asks for a key.

import { session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { action } from "../parts/action.js";
import { field, submit } from "../parts/controls.js";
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
    await session.begin(key.value.trim()).catch(({ message }) => Promise.reject(new Error(message)));
    location.reload();
  }
  const content = [
    problem && notice("failed", problem),
    action({ act: signIn, fields: field("API key", key, h("span", hint)), buttons: submit("Sign in") }),
  ];
  return h("main.sign-in", h(".card", brand(), h("h1", "Sign in"), content));
}
