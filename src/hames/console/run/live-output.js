// What models are writing at this moment. It is never stored, and goes once its step has ended.

import { h } from "../lib/dom.js";

export function createLiveOutput(onGrown = () => {}) {
  const element = h(".live-output");
  const texts = new Map();

  function handle({ kind, path, text }) {
    if (kind === "token") {
      if (!texts.has(path)) texts.set(path, element.appendChild(h(".text", { "data-path": path })));
      texts.get(path).append(...h("span", text).childNodes);
      onGrown();
    } else if (["restart", "step.done", "step.failed"].includes(kind)) {
      texts.get(path)?.remove();
      texts.delete(path);
    }
  }

  function clear() {
    texts.clear();
    element.replaceChildren();
  }

  return { element, handle, clear };
}
