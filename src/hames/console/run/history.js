// What people did to a run, and the turns that it took: questions, approvals, doubts, handoffs, undos, cancels and retries.

import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { approvalOf, approvalState, approvalView, questionOf, questionView, resolutionOf } from "./answers.js";
import { entry, stepButton } from "./pieces.js";
import { listSection } from "./sections.js";

const NEWEST = 30;
const HANDOFF = "transfer_to_";
const UNDO_WORDS = {
  succeeded: "Undid",
  failed: "Could not undo",
  blocked: "Could not undo",
  skipped: "Skipped undoing",
};
const MAIL = { "mail.cancel": "cancelled the run", "mail.retry": "retried the run", "mail.signal": "sent a signal" };

export async function historySection(view) {
  const all = happenings(view).sort((one, other) => one.seq - other.seq);
  const items = await Promise.all(all.slice(-NEWEST).map((each) => describe(view, each)));
  const left = all.length - items.length;
  const when = ({ offset, endOffset }) =>
    `At ${duration(offset)} into the run${endOffset === undefined ? "" : `, answered at ${duration(endOffset)}`}`;
  const render = (item) =>
    item.left
      ? h("p.muted", `${item.left} earlier ones are in the timeline.`)
      : entry(
          item.state,
          content(item),
          h(".row.muted", when(item), item.path && stepButton(view, item.id ?? item.path, item.path)),
        );
  return listSection("What happened", [...(left ? [{ left }] : []), ...items], render);
}

/** Each is an event, with either its `words` or the `span` that has more to say. */
function happenings({ trace, seq }) {
  const spans = trace.allSpans.filter((span) => span.lastAt(seq));
  const asked = spans.filter((span) => span.of || ["approval", "question"].includes(span.type));
  const mail = [...trace.mail.values()].filter((event) => event.kind in MAIL && event.seq <= seq);
  return [
    ...asked.map((span) => ({ ...span.events[0], span })),
    ...mail.map((event) => ({ ...event, state: "skipped", words: `${event.by} ${MAIL[event.kind]}` })),
    ...handoffs(spans, seq),
    ...spans.flatMap((span) => doubts(trace, span, seq)),
  ];
}

function doubts(trace, span, seq) {
  return span.doubtsAt(seq).map(({ opened, end }) => ({
    ...opened,
    id: span.id,
    state: "blocked",
    words: [`It was unknown whether ${span.target ?? span.name} had happened.`, end && ` ${resolutionOf(trace, end)}`],
    endOffset: end?.offset,
  }));
}

/** Another framework makes its handoffs with no step. They show as a call in a reply, which a later reply follows. */
function handoffs(spans, seq) {
  const replies = spans.filter((span) => span.type === "model").slice(0, -1);
  const stepless = replies.filter((span) => span.children.every((child) => !child.tool?.startsWith(HANDOFF)));
  const made = [
    ...spans.filter((span) => span.lastAt(seq).kind === "step.done" && span.tool).map((span) => [span, span.tool]),
    ...stepless.map((span) => [span, span.lastAt(seq).calls?.find((name) => name.startsWith(HANDOFF))]),
  ];
  return made
    .filter(([, tool]) => tool?.startsWith(HANDOFF))
    .map(([span, tool]) => ({
      ...span.lastAt(seq),
      state: "succeeded",
      words: `Handed over to ${tool.slice(HANDOFF.length)}`,
    }));
}

async function describe({ records, seq, hasEnded }, { span, ...event }) {
  if (!span) return event;
  const item = { offset: event.offset, id: span.id, path: span.path, state: span.statusAt(seq, hasEnded) };
  if (!span.of && span.lastAt(seq).mail) item.endOffset = span.lastAt(seq).offset;
  if (span.type === "question") return { ...item, question: questionOf(await records.step(span, seq)) };
  if (span.type === "approval") {
    const approval = approvalOf(await records.step(span, seq));
    return { ...item, state: approvalState(approval, item.state), approval };
  }
  return { ...item, words: `${UNDO_WORDS[item.state] ?? "Undoing"} ${span.name.replace(/^.*?undo /, "")}` };
}

function content({ words, question, approval }) {
  if (question) return questionView(question);
  return approval ? approvalView(approval) : h("strong", words);
}
