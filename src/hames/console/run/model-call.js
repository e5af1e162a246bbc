// A model step: what the model saw, how its context budget was spent, and each attempt with its raw reply.

import { h } from "../lib/dom.js";
import { count, duration, percent, plural, tokensOf, words } from "../lib/format.js";
import { facts, fold, notice, status, tag } from "../parts/layout.js";
import { fileView, text, valueBox } from "../parts/values.js";
import { numbered } from "./pieces.js";
import { listSection, section } from "./sections.js";

const NEWEST_MESSAGES = 8;

export function modelSections({ request, output, detail = {} }, isRejected) {
  const { messages, tools, output_schema } = request;
  const [first, ...rest] = numbered(messages);
  const earlier = rest.slice(0, -NEWEST_MESSAGES);
  const offered = [tools && { tools }, output_schema && { output_schema }];
  const prompt = [first, earlier.length > 0 && { earlier }, ...rest.slice(-NEWEST_MESSAGES), ...offered];
  const attempts = numbered(detail.attempts).map((made, index, all) => ({
    ...made,
    request: made.request && exactRequest(detail, made),
    isRejected,
    isOpen: !output && index === all.length - 1,
  }));
  return [
    section("Context budget", detail.context, budget),
    listSection("Prompt", prompt.filter(Boolean), promptPart),
    section("Reply", output, replyView),
    section("Last reply, which was not usable", output ? undefined : rejectedText(detail), rejectedView),
    listSection("Attempts", attempts, attempt),
  ];
}

/** `reply` is a model step's output. */
export function replyView(reply) {
  const isParsed = "output" in reply && reply.output !== reply.message.content;
  return [message(reply.message), isParsed && valueBox(reply.output)];
}

export const rejectedText = (detail) => detail?.attempts?.findLast((made) => "rejected_text" in made)?.rejected_text;

export const rejectedView = (content) => message({ role: "assistant", content });

function promptPart(part) {
  const { earlier, tools, output_schema } = part;
  if (earlier) return fold(plural(earlier.length, "earlier message"), () => earlier.map(message));
  if (tools) return fold(`Tools offered: ${tools.map((tool) => tool.name).join(", ")}`, () => valueBox(tools));
  return output_schema ? fold("Output schema", () => valueBox(output_schema)) : message(part);
}

export function message({ role, name, content, files = [], tool_calls = [] }) {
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

function attempt(made) {
  const problems = made.problems ?? [];
  const isBad = Boolean(made.code) || problems.length > 0;
  const state = made.isRejected && !isBad ? tag("rejected by the assert") : status(isBad ? "failed" : "succeeded");
  const summary = [`Attempt ${made.index + 1}`, state, h("span.muted", made.model)];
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
    made.rejected_text !== undefined && rejectedView(made.rejected_text),
    facts({
      Entry: made.entry,
      HTTP: made.status,
      "Stop reason": made.stop_reason,
      Tokens: made.usage && count(tokensOf(made.usage)),
      Took: made.took && duration(made.took),
      Queued: made.waited && duration(made.waited),
      "Request id": made.request_id,
    }),
    made.raw_reply != null &&
      fold("Raw reply", () => valueBox(made.raw_reply), isBad && made.rejected_text === undefined),
    made.request && fold("Exact request", () => [h("p.muted", made.url), valueBox(made.request)]),
  ];
  return fold(summary, body, made.isOpen);
}

/** The record keeps the long lists of a request once, in `tools` and `sent`. */
function exactRequest(detail, { request, spans = {} }) {
  const lists = Object.entries(spans).map(([name, [start, stop]]) => [
    name,
    (detail[name] ?? detail.sent).slice(start, stop),
  ]);
  return JSON.stringify({ ...request, ...Object.fromEntries(lists) }, null, 2);
}
