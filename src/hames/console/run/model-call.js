// A model step: what the model saw, how its context budget was spent, and each attempt with its raw reply.

import { h } from "../lib/dom.js";
import { count, duration, percent, plural, tokensOf, words } from "../lib/format.js";
import { facts, fold, notice, status, tag } from "../parts/layout.js";
import { fileView, text, valueBox } from "../parts/values.js";

const NEWEST_MESSAGES = 8;

export function modelSections({ request, output, detail = {} }) {
  const reply = output?.message;
  return [
    ["Context budget", detail.context && budget(detail.context)],
    ["Prompt", prompt(request)],
    [
      "Reply",
      reply && [message(reply), output.output !== reply.content && "output" in output && valueBox(output.output)],
    ],
    ["Attempts", detail.attempts?.map((each, index) => attempt(detail, each, index, !reply))],
  ];
}

function prompt({ messages, tools, output_schema }) {
  const [first, ...rest] = messages;
  const earlier = rest.slice(0, -NEWEST_MESSAGES);
  return [
    first && message(first),
    earlier.length > 0 && fold(plural(earlier.length, "earlier message"), () => earlier.map(message)),
    rest.slice(-NEWEST_MESSAGES).map(message),
    tools && fold(`Tools offered: ${tools.map((tool) => tool.name).join(", ")}`, () => valueBox(tools)),
    output_schema && fold("Output schema", () => valueBox(output_schema)),
  ];
}

function message({ role, name, content, files = [], tool_calls = [] }) {
  return h(
    ".message",
    { "data-role": role },
    h(".role", role, tag(name)),
    (content || !tool_calls.length) && text(content ?? ""),
    files.map(fileView),
    tool_calls.map((call) => h(".tool-call", h("div", "Calls ", tag(call.name)), valueBox(call.args))),
  );
}

function budget({ budget: limit, used, parts, blocks }) {
  const shares = Object.entries(parts ?? {}).map(([name, tokens], index) => ({
    name,
    tokens,
    colour: `var(--series-${index})`,
  }));
  const segment = ({ tokens, colour }) =>
    h("span", { style: { width: `${(100 * tokens) / limit}%`, background: colour } });
  const entry = ({ name, tokens, colour }) =>
    h("span", { style: { "--colour": colour } }, words(name), h("b", count(tokens)));
  return h(
    ".budget",
    h("p", `${count(used)} of ${count(limit)} tokens (${percent(used / limit)})`),
    h(".budget-bar", shares.map(segment)),
    h(".legend", shares.map(entry)),
    blocks &&
      h("p.muted", `${plural(blocks.shown, "block")} shown, ${blocks.left_out} left out, ${blocks.archived} archived`),
  );
}

function attempt(detail, made, index, hasFailed) {
  const problems = made.problems ?? [];
  const isBad = Boolean(made.code) || problems.length > 0;
  const summary = [`Attempt ${index + 1}`, status(isBad ? "failed" : "succeeded"), h("span.muted", made.model)];
  const body = () => [
    made.code && notice("failed", h("code", made.code), text(made.message)),
    problems.length > 0 &&
      notice(
        "failed",
        h("strong", "Validation errors"),
        h(
          "ul",
          problems.map((each) => h("li", each)),
        ),
      ),
    facts({
      Entry: made.entry,
      HTTP: made.status,
      "Stop reason": made.stop_reason,
      Tokens: made.usage && count(tokensOf(made.usage)),
      Took: made.took && duration(made.took),
      Queued: made.waited && duration(made.waited),
      "Request id": made.request_id,
    }),
    made.raw_reply != null && [h("h4", "Raw reply"), valueBox(made.raw_reply)],
    made.request && fold("Exact request", () => [h("p.muted", made.url), valueBox(exactRequest(detail, made))]),
  ];
  return fold(summary, body, hasFailed && index === detail.attempts.length - 1);
}

/** The record keeps the long lists of a request once, in `sent`. */
function exactRequest({ sent }, { request, spans = {} }) {
  const lists = Object.entries(spans).map(([name, [start, stop]]) => [name, sent.slice(start, stop)]);
  return JSON.stringify({ ...request, ...Object.fromEntries(lists) }, null, 2);
}
