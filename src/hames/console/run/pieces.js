// What the details of a run and of a step share.

import { h } from "../lib/dom.js";
import { count, duration, usd, words } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { icon } from "../parts/icons.js";
import { fold, notice, tag } from "../parts/layout.js";
import { text, valueBox } from "../parts/values.js";
import { folded, listSection } from "./sections.js";
import { PRESENT } from "./trace.js";

const NEWEST_EVENTS = 100;
const TODO_STATES = { completed: "succeeded", in_progress: "waiting" };

export const runLink = (id, query) => h("a", { href: link("runs", id, query) }, h("code", id));

/** Selects a step of the run that is shown. */
export const stepButton = ({ select }, path, label = path) =>
  h("button.more", { type: "button", "data-step": path, onclick: () => select(path) }, label);

/** A line of a list, with an icon for its state. */
export const entry = (state, ...content) =>
  h(
    ".happening",
    { "data-status": state },
    h("span", { role: "img", "aria-label": state }, icon(state)),
    h("div", content),
  );

export function failure({ code, message, details }, ...more) {
  const violations = details?.violations?.map?.((each) => h("li", Object.values(each).filter(Boolean).join(": ")));
  return notice(
    "failed",
    h("code", code),
    text(message),
    violations && [h("strong", "Validation errors"), h("ul", violations)],
    more,
  );
}

/** Cached tokens are a part of those that went in, and reasoning tokens of those that came out. */
export function usageFigures(usage) {
  if (!usage || !(usage.input_tokens + usage.output_tokens)) return {};
  const counted = (tokens, parts) => {
    const named = Object.entries(parts).filter(([, size]) => size > 0);
    return (
      count(tokens) + (named.length ? ` (${named.map(([name, size]) => `${count(size)} ${name}`).join(", ")})` : "")
    );
  };
  const cache = { cached: usage.cache_read_tokens, "written to the cache": usage.cache_write_tokens };
  return {
    "Tokens in": counted(usage.input_tokens, cache),
    "Tokens out": counted(usage.output_tokens, { reasoning: usage.reasoning_tokens }),
    Cost: usage.usd === null ? "No known price" : usd(usage.usd),
  };
}

/** `todos` is what a model gave `write_todos`, in a call that succeeded. */
export function todoSection(todos = []) {
  const todo = ({ content, status = "pending" }) =>
    entry(TODO_STATES[status] ?? "pending", content, status === "in_progress" && [" ", tag("in progress")]);
  return listSection("Todos", numbered(todos), todo);
}

/** Items that are equal would count as one. */
export const numbered = (items = []) => items.map((item, index) => ({ ...item, index }));

/** The events themselves. Earlier tries of a step that was retried are here. */
export function journalSection({ records }, all) {
  const line = (event) => {
    const summary = [words(event.kind.replace(".", " ")), tag(event.code), h("span.muted", duration(event.offset))];
    return fold(summary, () => {
      const place = h("div", "Loading…");
      records
        .event(event.seq)
        .then(valueBox, failure)
        .then((element) => place.replaceWith(element));
      return place;
    });
  };
  const events = all.filter((event) => event.seq !== PRESENT).sort((one, other) => one.seq - other.seq);
  const newest = events.slice(-NEWEST_EVENTS);
  const size = newest.length < events.length ? `the last ${newest.length} of ${count(events.length)}` : events.length;
  return folded(`Journal (${size})`, listSection("Journal", newest, line));
}
