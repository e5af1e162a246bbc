// The top of a run's page: what the run is, the runs around it, what it has used, and why it has not begun.

import { h, redrawn } from "../lib/dom.js";
import { duration, time, tookSeconds } from "../lib/format.js";
import { asText } from "../lib/json.js";
import { link } from "../lib/routes.js";
import { facts, notice, status, tag } from "../parts/layout.js";
import { runLink, usageFigures } from "./pieces.js";

/** Links and figures are drawn apart, so that a figure that changes never takes the focus from a link. */
export function createHeader(actions) {
  const [state, links, turns, figures, queue] = [h("span"), h("div"), h("div"), h("div"), h(".stack")];
  const title = h(".row");
  const showTitle = redrawn(title, ({ name, version }) => [
    h("a.muted", { href: link("runs") }, "Runs /"),
    h("h1", name),
    tag(version),
    state,
  ]);
  const showState = redrawn(state, status);
  const showLinks = redrawn(links, linkFacts);
  const showTurns = redrawn(turns, turnFacts);
  const showFigures = redrawn(figures, figureFacts);
  const showQueue = redrawn(queue, (reasons) => reasons.map(queueNotice));
  return {
    element: h("header.run-head", h(".page-head", title, actions), h(".run-facts", links, turns, figures), queue),
    /** `turn` is the run's place in its thread, if it has one. */
    show(run, turn, hasMemory) {
      const { id, name, version, kind, user, thread, parent, tags } = run;
      const { usage, progress, priority, generation, created_at, ended_at, stop_reason } = run;
      showTitle({ name, version });
      showState(run.status);
      showLinks({ id, kind, user, thread, parent, tags, hasMemory });
      showTurns({ previous: turn?.previous?.id, next: turn?.next?.id });
      showFigures({ usage, progress, priority, generation, created_at, ended_at, stop_reason });
      showQueue(queueReasons(run, turn));
    },
  };
}

/** A wait that keeps a run from beginning is in no step. */
export const isQueueWait = (wait) => wait.kind === "timer" && !wait.path;

function linkFacts({ id, kind, user, thread, parent, tags, hasMemory }) {
  const { trial_of, trial_at, ...others } = tags;
  const isTrial = kind === "trial" && trial_of;
  const tagLink = ([key, value]) =>
    h("a", { href: link("runs", null, { tag: `${key}:${value}` }) }, tag(`${key}: ${value}`));
  const tagLinks = Object.entries(isTrial ? others : tags).map(tagLink);
  return facts({
    Run: h("code", id),
    User: h("a", { href: link("runs", null, { user }) }, user),
    Memory: hasMemory && h("a", { href: link("memory", user) }, "What is remembered"),
    Thread: thread && h("a", { href: link("threads", thread) }, thread),
    Parent: parent && runLink(parent),
    "Trial of": isTrial && runLink(trial_of, { at: trial_at }),
    Tags: tagLinks.length > 0 && h(".row", tagLinks),
  });
}

function turnFacts({ previous, next }) {
  const turnLink = (id, label) => id && h("a", { href: link("runs", id) }, label);
  return facts({ Turns: (previous || next) && h(".row", turnLink(previous, "Previous"), turnLink(next, "Next")) });
}

function figureFacts(run) {
  return facts({
    Progress: run.progress != null && h("span.clipped", asText(run.progress).slice(0, 200)),
    Priority: Boolean(run.priority) && String(run.priority),
    Generation: run.generation > 1 && String(run.generation),
    Started: time(run.created_at),
    Took: run.ended_at && duration(tookSeconds(run)),
    ...usageFigures(run.usage),
    "Stop reason": run.stop_reason,
  });
}

function queueReasons(run, turn) {
  if (run.status !== "queued") return [];
  const reasons = run.waits
    .filter(isQueueWait)
    .map(({ message, until, blocked_by }) => ({ message, until, run: blocked_by }));
  if (turn?.is_held && !reasons.some((reason) => reason.run)) {
    const state = turn.behind ? `, which is ${turn.behind.status}` : "";
    reasons.push({ message: `it waits for an earlier turn of its thread${state}`, run: turn.behind?.id });
  }
  return reasons.length ? reasons : [{ message: "it waits for a worker with room for it" }];
}

function queueNotice({ message, until, run }) {
  return notice(
    "waiting",
    `Queued: ${message}. `,
    until && ["It is due ", time(until), ". "],
    run && ["See ", runLink(run)],
  );
}
