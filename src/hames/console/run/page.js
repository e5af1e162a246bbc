// One run. The page holds what is selected and at which frame; its parts draw that.

import { api, runPath } from "../lib/api.js";
import { h, steadily } from "../lib/dom.js";
import { follow, isEnded, keepFresh } from "../lib/live.js";
import { remember } from "../lib/routes.js";
import { checkbox } from "../parts/controls.js";
import { createWaitList } from "../parts/waits.js";
import { createRunActions } from "./actions.js";
import { createSlider } from "./frames.js";
import { createGraph } from "./graph.js";
import { createHeader, isQueueWait } from "./header.js";
import { createInspector } from "./inspector.js";
import { createLiveOutput } from "./live-output.js";
import { createRecords } from "./records.js";
import { createTimeline } from "./timeline.js";
import { findRow, framesOf, PRESENT, Trace } from "./trace.js";

const MOST_WAITS = 20;
const THE_RUN = "/"; // In place of a step's path, when the run itself is selected.
const AT_END_PX = 4;

export async function runPage({ name: id, query, signal }) {
  const page = new RunPage(id, query, signal);
  await page.open();
  return page.element;
}

class RunPage {
  trace = new Trace();

  constructor(id, query, signal) {
    this.id = id;
    this.signal = signal;
    this.step = query.step;
    this.seq = Number(query.at) || PRESENT;
    this.withInternal = "internal" in query;
    this.records = createRecords(id, signal);
    this.timeline = createTimeline((row) => this.select(row?.span.id ?? THE_RUN));
    this.slider = createSlider((frame) => this.select(frame?.row.span.id ?? this.step, frame?.event.seq ?? PRESENT));
    this.inspector = createInspector();
    this.live = createLiveOutput();
  }

  async open() {
    this.actions = createRunActions(() => this.refreshSoon());
    this.waits = createWaitList(() => this.refreshSoon());
    this.header = createHeader(this.actions.element);
    this.refreshSoon = await keepFresh(this.signal, 2000, () => this.refresh());
    this.step ??= this.firstStep();
    if (this.run.kind === "workflow") {
      // A run whose definitions no longer load still has its timeline.
      const drawing = await api.get(runPath(this.id, "graph"), {}, this.signal).catch(() => null);
      this.graph = drawing && createGraph(drawing, (name) => this.select(name));
    }
    const steps = h("section.steps", this.toolbar(), this.timeline.element, this.live.element);
    const workbench = h(".workbench", steps, this.inspector.element);
    this.element = h(".page.run", this.header.element, this.waits.element, this.graph?.element, workbench);
    this.draw();
    requestAnimationFrame(() => this.reveal());
    follow(
      this.id,
      this.trace.last.seq,
      this.signal,
      () => !isEnded(this.run),
      (event) => this.hear(event),
    );
  }

  /** It is chosen once, when the page opens, so that a run that fails later does not take over the details. */
  firstStep() {
    if (this.seq !== PRESENT) return this.frames.findLast(({ event }) => event.seq <= this.seq)?.row.span.id;
    return this.run.status === "failed" ? this.trace.failedAt : undefined;
  }

  toolbar() {
    const onchange = ({ target }) => {
      this.withInternal = target.checked;
      this.rememberView();
      this.arrange();
    };
    const internal = checkbox("Internal steps", { checked: this.withInternal, onchange });
    const mover = (key, by) => h("button", { hidden: true, "data-key": key, onclick: () => this.timeline.move(by) });
    return h(".toolbar", this.slider.element, internal, mover("j", 1), mover("k", -1));
  }

  /** The live output follows its end, unless the user has scrolled away from there. */
  hear(event) {
    const box = this.live.element;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < AT_END_PX;
    this.live.handle(event);
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
    if (event.seq || !this.trace.spans.has(event.path)) this.refreshSoon();
  }

  async refresh() {
    const get = (...path) => api.get(runPath(this.id, ...path), {}, this.signal);
    const isOver = this.run && isEnded(this.run);
    const reads = isOver ? [] : (await get("in-flight")).items;
    const news = await api.list(runPath(this.id, "timeline"), { cursor: this.trace.last.seq }, this.signal);
    if (isOver && !news.items.length && !this.trace.isReading && this.run.children.every(isEnded)) return;
    const run = await get();
    this.turn = run.thread && (await get("turn"));
    this.run = run;
    // If the run has just ended, the next refresh brings its last events.
    this.trace.add(news.items, reads);
    if (run.status !== "running") this.live.clear();
    this.arrange();
  }

  arrange() {
    this.rows = this.trace.rows(this.withInternal);
    this.frames = framesOf(this.rows);
    if (this.element) this.draw();
  }

  select(step, seq = this.seq) {
    Object.assign(this, { step, seq });
    this.rememberView();
    this.draw();
    this.reveal();
  }

  rememberView() {
    remember({ step: this.step, at: this.seq === PRESENT ? null : this.seq, internal: this.withInternal ? 1 : null });
  }

  get selected() {
    return (this.step && findRow(this.rows, this.step)) || null;
  }

  get selectedTask() {
    return (this.selected?.span.path ?? this.step)?.split(/[/[:]/)[0];
  }

  draw() {
    const { run, trace, records, rows, seq, selected } = this;
    const isPresent = seq === PRESENT;
    const sinceStartS = (Date.now() - Date.parse(run.created_at)) / 1000;
    const totalS = Math.max(trace.last.offset, run.status === "running" ? sinceStartS : 0, 0.001);
    const frame = !isPresent && this.frames.findLast(({ event }) => event.seq <= seq);
    const nowS = frame ? frame.event.offset : isEnded(run) ? totalS : Math.max(sinceStartS, totalS);
    const hasEnded = isPresent && isEnded(run);
    const select = (step) => this.select(step);
    const view = { run, trace, records, rows, seq, totalS, nowS, selected, hasEnded, select };
    const statusOf = (task) => (isPresent ? run.tasks[task] : trace.spanAt(task, seq)?.statusAt(seq)) ?? "pending";
    const waits = run.waits.filter((wait) => !isQueueWait(wait)).slice(0, MOST_WAITS);
    steadily(() => {
      this.header.show(run, this.turn, trace.types.has("recall"));
      this.actions.show(run);
    });
    this.waits.show(waits.map((wait) => ({ ...wait, run: this.id })));
    this.graph?.show(statusOf, this.selectedTask);
    this.slider.show(this.frames, seq, selected);
    this.timeline.show(view);
    this.inspector.show(view);
  }

  reveal() {
    this.timeline.reveal();
    this.graph?.reveal(this.selectedTask);
  }
}
