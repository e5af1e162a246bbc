// A run's timeline, folded into a tree of spans. No DOM and no I/O.
//
// A span is all that happened at one path. A task that is one step shows as one row, with the step as its `inner`.
// A step that is taken again after it succeeded, as in the retry of a saga, gets a new span at the same path.
// A frame is a moment at which a row ended or began to wait.
// The journal has a read, such as a model call, only once it has ended. Until then its span has a stand-in event,
// whose `seq` is `PRESENT`, so that no earlier frame shows it.

export const PRESENT = Infinity;

const INTERNAL = new Set(["choice", "memory", "poll", "check", "workspace", "undoable", "saga", "recall"]);
const OUTCOMES = new Set(["step.done", "step.failed", "scope.done", "scope.failed", "scope.retried"]);
const BOUNDARIES = new Set("/[:");
const TRY = /^:call(#\d+)?$/; // A task makes its call again only when its assert has rejected the result.

export class Trace {
  spans = new Map(); // The latest at each path.
  allSpans = [];
  roots = [];
  runEvents = [];
  mail = new Map();
  undos = [];
  types = new Set(); // Of its steps.
  last = { seq: -1, offset: 0 };
  lastFileChange = null;
  #reading = [];

  /** `reads` are those in flight. They must have been listed before `events` were, since some have ended since. */
  add(events, reads = []) {
    for (const span of this.#reading.splice(0).reverse()) this.#dropStandIn(span);
    for (const event of events) this.#add(event);
    for (const read of reads) {
      const newest = this.spans.get(read.path)?.events.at(-1);
      if (newest && newest.offset >= read.offset) continue;
      const span = this.#spanFor(read);
      span.add({ ...read, kind: "step.begun", seq: PRESENT });
      this.#reading.push(span);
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

  get isReading() {
    return this.#reading.length > 0;
  }

  /** The path of the step that ended the run, if one did. */
  get failedAt() {
    return this.runEvents.findLast((event) => event.kind === "run.ended")?.origin;
  }

  /** The run's own status at a frame. Something happens at each, so a run that had not ended was running. */
  statusAt(seq) {
    const isChange = ({ kind }) => ["run.started", "run.ended", "scope.retried"].includes(kind);
    return this.runEvents.findLast((event) => event.seq <= seq && isChange(event))?.status ?? "running";
  }

  /** The span that was the latest at this path by then. */
  spanAt(path, seq) {
    let span = this.spans.get(path);
    while (span && !span.lastAt(seq)) span = span.earlier;
    return span;
  }

  /** Whether a saga had undone this span by then. */
  wasUndone(span, seq) {
    const isOfSpan = (undo) => undo.of.includes(span.path) && this.spanAt(span.path, undo.events[0].seq) === span;
    return this.undos.some((undo) => undo.lastAt(seq)?.kind === "scope.done" && isOfSpan(undo));
  }

  #add(event) {
    this.last = event;
    if (event.type) this.types.add(event.type);
    if (event.kind.startsWith("mail.")) this.mail.set(event.seq, event);
    if (event.note === "workspace" || event.path === this.lastFileChange?.path) this.lastFileChange = event;
    if (event.kind === "note") {
      const scope = event.agent && (this.spans.get(event.path) ?? this.#around(event.path));
      if (scope) scope.agentNote = event;
    } else if (event.path) {
      const span = this.#spanFor(event);
      span.add(event);
      if (event.of) this.undos.push(span);
    } else this.runEvents.push(event);
  }

  #spanFor({ path, kind, type }) {
    const earlier = this.spans.get(path);
    const isTakenAgain = type && (kind === "scope.started" || earlier?.parent?.later || earlier?.hasSucceeded);
    if (earlier && !isTakenAgain) return earlier;
    const parent = earlier ? this.spans.get(earlier.parent?.path) : this.#around(path);
    const span = new Span(path, parent, earlier);
    if (earlier) earlier.later = span;
    this.spans.set(path, span);
    this.allSpans.push(span);
    (parent?.children ?? this.roots).push(span);
    return span;
  }

  #dropStandIn(span) {
    span.events.pop();
    if (span.events.length) return;
    for (const list of [span.parent?.children ?? this.roots, this.allSpans]) list.splice(list.lastIndexOf(span), 1);
    this.spans.delete(span.path);
    if (!span.earlier) return;
    span.earlier.later = null;
    this.spans.set(span.path, span.earlier);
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

  constructor(path, parent, earlier) {
    Object.assign(this, { path, parent, earlier });
  }

  /** What the address calls it. A path alone means the latest span there. */
  get id() {
    return this.later ? `${this.path}]${this.events[0].seq}` : this.path;
  }

  get hasSucceeded() {
    return this.events.some((event) => event.kind.endsWith(".done"));
  }

  add(event) {
    this.events.push(event);
    this.type ??= event.type;
    this.tool ??= event.tool;
    this.of ??= event.of;
    this.isInternal = !event.code && Boolean(this.isInternal || event.hidden || INTERNAL.has(event.type));
  }

  get name() {
    return this.path.slice(this.parent?.path.length).replace(/^\//, "");
  }

  /** The agent or the tool that it calls, if that is known. */
  get target() {
    return this.agentNote?.agent ?? this.tool ?? this.parent?.events.at(-1).calls?.[this.callIndex];
  }

  /** If a model asked for this call: its position among the calls in that reply, which is the parent's. */
  get callIndex() {
    const number = this.parent?.type === "model" && this.name.match(/^tool#(\d+)(:approval)?$/)?.[1];
    return number ? number - 1 : undefined;
  }

  get isScope() {
    return this.events[0].kind === "scope.started";
  }

  isPartOf(parent) {
    return parent.isScope && !this.children.length && this.path[parent.path.length] === ":";
  }

  eventsUpTo(seq) {
    return this.events.filter((event) => event.seq <= seq);
  }

  lastAt(seq) {
    return this.events.findLast((event) => event.seq <= seq);
  }

  /** The calls that this task had made by then. */
  triesAt(seq) {
    return this.children.filter((span) => TRY.test(span.name) && span.lastAt(seq));
  }

  /** Whether this call succeeded, and its task's assert had rejected the result by then. */
  wasRejected(seq) {
    if (!this.parent || !TRY.test(this.name) || this.lastAt(seq)?.kind !== "step.done") return false;
    const isVerdict = (event) => event.code === "assert_failed" && event.origin === this.parent.path;
    const verdict = this.parent.events.findLast((event) => event.seq <= seq && isVerdict(event));
    return this.parent.triesAt(seq).at(-1) !== this || verdict?.seq > this.lastAt(seq).seq;
  }

  /** As it stood after the event `seq`. What an ended run left open was cancelled, unless it is in doubt. */
  statusAt(seq, hasEnded) {
    const event = this.lastAt(seq);
    if (!event) return "pending";
    if (event.kind.endsWith(".failed") || this.wasRejected(seq)) return "failed";
    if (event.kind.endsWith(".done")) return event.status ?? "succeeded";
    if (event.kind === "wait.closed") return "cancelled";
    if (["in_doubt", "diverged", "undo_failed"].includes(event.wait)) return "blocked";
    const inside = new Set(
      this.children.filter((span) => !span.isInternal).map((span) => span.statusAt(seq, hasEnded)),
    );
    if (inside.has("blocked")) return "blocked";
    if (hasEnded) return "cancelled";
    return event.wait || (inside.has("waiting") && !inside.has("running")) ? "waiting" : "running";
  }

  /**
   * Of its latest try, in seconds since the run began. A read has one event, at its end. `to` is null for a span that
   * is still open.
   */
  extentAt(seq) {
    const events = this.eventsUpTo(seq);
    const [last, failure] = [events.at(-1), events.slice(0, -1).findLast((event) => event.kind.endsWith(".failed"))];
    const firstSinceFailure = (span) => span.events.filter((event) => event.seq > failure.seq).slice(0, 1);
    const starts = failure ? [this, ...this.children].flatMap(firstSinceFailure) : this.events.slice(0, 1);
    const from = starts.reduce((least, event) => Math.min(least, event.offset - (event.took ?? 0)), Infinity);
    const isOver = last && /\.(done|failed|closed)$/.test(last.kind);
    return { from: Math.max(from, 0), to: isOver ? last.offset : null };
  }

  /** Each time that it was in doubt by then, as the event that opened the wait and the one that resolved it. */
  doubtsAt(seq) {
    const events = this.eventsUpTo(seq);
    const resolving = (opened) => events.find((event) => event.seq > opened.seq && event.mail);
    return events.filter((event) => event.wait === "in_doubt").map((opened) => ({ opened, end: resolving(opened) }));
  }

  tokensAt(seq) {
    const own = this.eventsUpTo(seq).reduce((sum, event) => sum + (event.tokens ?? 0), 0);
    return this.children.reduce((sum, span) => sum + span.tokensAt(seq), own);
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

/** The row with this id, or else the first part of it, or else the nearest around it. */
export function findRow(rows, path) {
  return (
    rows.find((row) => row.span.id === path) ??
    rows.findLast((row) => row.span.path.startsWith(`${path}:`)) ??
    rows.findLast(({ span }) => path.startsWith(span.path) && BOUNDARIES.has(path[span.path.length]))
  );
}
