// A run's timeline, folded into a tree of spans. No DOM and no I/O.
//
// A span is all that happened at one path. A task that is one step shows as one row, with the step as its `inner`.
// A frame is a moment at which a row ended or began to wait.

const INTERNAL = new Set(["choice", "memory", "poll", "check"]);
const OUTCOMES = new Set(["step.done", "step.failed", "scope.done", "scope.failed", "scope.retried"]);
const BOUNDARIES = new Set("/[:");

export class Trace {
  spans = new Map();
  roots = [];
  runEvents = [];
  last = { seq: -1, offset: 0 };

  add(events) {
    for (const event of events) {
      this.last = event;
      if (event.kind === "note") continue;
      if (event.path) this.#spanAt(event.path).add(event);
      else this.runEvents.push(event);
    }
  }

  /** Depth first, as { span, depth, inner }. */
  rows(withInternal) {
    const rows = [];
    const shown = (spans) => (withInternal ? spans : spans.filter((span) => !span.isInternal));
    const visit = (span, depth) => {
      const children = shown(span.children);
      const inner = children.length === 1 && children[0].isPartOf(span) ? children[0] : null;
      rows.push({ span, depth, inner });
      if (!inner) for (const child of children) visit(child, depth + 1);
    };
    for (const span of shown(this.roots)) visit(span, 0);
    return rows;
  }

  /** The path of the step that ended the run, if one did. */
  get failedAt() {
    return this.runEvents.findLast((event) => event.kind === "run.ended")?.origin;
  }

  #spanAt(path) {
    let span = this.spans.get(path);
    if (!span) {
      const parent = this.#around(path);
      span = new Span(path, parent);
      this.spans.set(path, span);
      (parent?.children ?? this.roots).push(span);
    }
    return span;
  }

  #around(path) {
    for (let end = path.length - 1; end > 0; end--) {
      const span = BOUNDARIES.has(path[end]) && this.spans.get(path.slice(0, end));
      if (span) return span;
    }
  }
}

class Span {
  events = [];
  children = [];

  constructor(path, parent) {
    this.path = path;
    this.parent = parent;
  }

  add(event) {
    this.events.push(event);
    this.type ??= event.type;
    this.tool ??= event.tool;
    this.isInternal = !event.code && Boolean(this.isInternal || event.hidden || INTERNAL.has(event.type));
  }

  get name() {
    return this.path.slice(this.parent?.path.length).replace(/^\//, "");
  }

  isPartOf(parent) {
    return !this.children.length && this.path[parent.path.length] === ":";
  }

  eventsUpTo(seq) {
    return this.events.filter((event) => event.seq <= seq);
  }

  /** As it stood after the event `seq`. What an ended run left open was cancelled, unless it is in doubt. */
  statusAt(seq, hasEnded) {
    const event = this.events.findLast((each) => each.seq <= seq);
    if (!event) return "pending";
    if (event.kind.endsWith(".failed")) return "failed";
    if (event.kind.endsWith(".done")) return event.status ?? "succeeded";
    if (event.kind === "wait.closed") return "cancelled";
    if (event.wait === "in_doubt" || event.wait === "diverged") return "blocked";
    const inside = new Set(
      this.children.filter((span) => !span.isInternal).map((span) => span.statusAt(seq, hasEnded)),
    );
    if (inside.has("blocked")) return "blocked";
    if (hasEnded) return "cancelled";
    return event.wait || (inside.has("waiting") && !inside.has("running")) ? "waiting" : "running";
  }

  /** In seconds since the run began. A read has one event, at its end; `to` is null for a span still open. */
  extentAt(seq) {
    const [first] = this.events;
    const last = this.events.findLast((event) => event.seq <= seq);
    const isOver = last && /\.(done|failed|closed)$/.test(last.kind);
    return { from: Math.max(first.offset - (first.took ?? 0), 0), to: isOver ? last.offset : null };
  }

  get tokens() {
    const own = this.events.reduce((sum, event) => sum + (event.tokens ?? 0), 0);
    return this.children.reduce((sum, span) => sum + span.tokens, own);
  }
}

export const isOutcome = (event) => OUTCOMES.has(event.kind);

/** As { event, row }, in order. */
export function framesOf(rows) {
  const frames = [];
  for (const row of rows) {
    for (const event of row.span.events) if (event.wait || isOutcome(event)) frames.push({ event, row });
    for (const event of row.inner?.events ?? []) if (event.wait) frames.push({ event, row });
  }
  return frames.sort((one, other) => one.event.seq - other.event.seq);
}

/** The row at this path, or else the first part of it, or else the nearest around it. */
export function findRow(rows, path) {
  return (
    rows.find((row) => row.span.path === path) ??
    rows.find((row) => row.span.path.startsWith(`${path}:`)) ??
    rows.findLast(({ span }) => path.startsWith(span.path) && BOUNDARIES.has(path[span.path.length]))
  );
}
