// The details of the run as a whole, as it was at the frame that is shown.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { fold, status, tag } from "../parts/layout.js";
import { text, valueBox } from "../parts/values.js";
import { workspaceFile } from "../parts/workspace.js";
import { historySection } from "./history.js";
import { failure, journalSection, numbered, runLink, stepButton, todoSection } from "./pieces.js";
import { saveCaseButton } from "./save-case.js";
import { listSection, section } from "./sections.js";
import { PRESENT } from "./trace.js";

const MOST_CHILDREN = 100; // The server lists no more.
const MOST_FILES = 200;

export async function runDetails(view) {
  const { run, trace, records, seq } = view;
  const begun = trace.runEvents.findLast(({ kind, seq: at }) => kind === "run.continued" && at <= seq);
  const [{ request, fork }, history, todos, present] = await Promise.all([
    records.event(begun?.seq ?? 0),
    historySection(view),
    latestTodos(view),
    seq === PRESENT ? presentSections(view) : {},
  ]);
  return {
    title: run.name,
    kind: run.kind,
    state: seq === PRESENT ? run.status : trace.statusAt(seq),
    buttons: [
      view.hasEnded &&
        ["workflow", "agent", "python"].includes(run.kind) && ["case", () => saveCaseButton(run, trace.types)],
    ],
    figures: {},
    sections: [
      section("Fork", fork, forkView),
      present.error,
      present.output,
      present.citations,
      todoSection(todos),
      history,
      present.children,
      present.files,
      section("Input", request, valueBox),
      journalSection(
        view,
        trace.runEvents.filter((event) => event.seq <= seq),
      ),
    ],
  };
}

/** What is known only as it is now. */
async function presentSections(view) {
  const { run, trace, records } = view;
  const files = Object.entries(trace.lastFileChange ? await records.files(trace.lastFileChange) : {});
  const moreFiles =
    files.length > MOST_FILES ? [`${count(files.length - MOST_FILES)} more. hames files lists all.`] : [];
  const moreChildren = run.children.length >= MOST_CHILDREN ? ["Any later ones are in the timeline."] : [];
  const orRemark = (render) => (item) => (typeof item === "string" ? h("p.muted", item) : render(item));
  return {
    error: section("Error", run.error ?? undefined, (error) =>
      failure(error, error.path && stepButton(view, error.path)),
    ),
    output: section("Output", run.output ?? undefined, valueBox),
    citations: listSection("Citations", numbered(run.citations), citation),
    children: listSection("Children", [...run.children, ...moreChildren], orRemark(child)),
    files: listSection("Files", [...files.slice(0, MOST_FILES), ...moreFiles], orRemark(workspaceFile)),
  };
}

/** The list of the run's own agent. A sub-agent's is at its own step. */
async function latestTodos({ trace, records, seq }) {
  const isOwn = (span) => span.parent && !span.parent.parent;
  const isWritten = (span) => span.tool === "write_todos" && span.statusAt(seq) === "succeeded";
  const span = trace.allSpans.findLast((each) => isWritten(each) && isOwn(each));
  return span && (await records.step(span, seq)).request.args.todos;
}

function forkView({ run, at, by }) {
  const counted = "Its tokens and cost include the steps that it copied, which were paid for only once.";
  return [h("p", `${by} forked it at ${at} from `, runLink(run, { step: at })), h("p.muted", counted)];
}

function child({ id, name, status: state, detached }) {
  return h(
    ".row",
    status(state),
    h("a", { href: link("runs", id) }, name, " ", h("code", id)),
    detached && tag("detached"),
  );
}

function citation({ id, verified, page, heading, text: passage }) {
  const where = [heading, page && `page ${page}`].filter(Boolean).join(", ");
  if (verified) return fold([h("code", id), h("span.muted", where)], () => text(passage));
  return h(".row", h("code", id), h("span.problem", "No search gave this passage"));
}
