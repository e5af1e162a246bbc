// One run. The page holds what is selected and at which frame; its parts draw that.

import { api, runPath } from "../lib/api.js";
import { h, keyed, redrawn } from "../lib/dom.js";
import { count, duration, time, tokensOf, tookSeconds, usd } from "../lib/format.js";
import { asText } from "../lib/json.js";
import { follow, isEnded, keepFresh } from "../lib/live.js";
import { link, remember } from "../lib/routes.js";
import { checkbox } from "../parts/controls.js";
import { facts, status, tag } from "../parts/layout.js";
import { waitCard } from "../parts/waits.js";
import { runActions } from "./actions.js";
import { createSlider } from "./frames.js";
import { createGraph } from "./graph.js";
import { createInspector } from "./inspector.js";
import { createLiveOutput } from "./live-output.js";
import { createTimeline } from "./timeline.js";
import { findRow, framesOf, Trace } from "./trace.js";

const MOST_WAITS = 20;
const SHOWN_CHILDREN = 10;

export async function runPage({ name: id, query, signal }) {
  const page = new RunPage(id, query, signal);
  await page.open();
  return page.element;
}

class RunPage {
  trace = new Trace();
  withInternal = false;

  constructor(id, query, signal) {
    this.id = id;
    this.signal = signal;
    this.step = query.step; // undefined until the user picks one, and null for the run itself
    this.seq = Number(query.at) || Infinity;
    this.timeline = createTimeline((row) => this.select(row?.span.path ?? null));
    this.slider = createSlider((frame) => this.select(frame?.row.span.path ?? this.step, frame?.event.seq ?? Infinity));
    this.inspector = createInspector(signal);
    this.live = createLiveOutput(() => this.live.element.scrollTo(0, this.live.element.scrollHeight));
  }

  async open() {
    const [head, waits] = [h("header.run-head"), h(".stack")];
    this.showHead = redrawn(head, (run) => header(run, () => this.refreshSoon()));
    this.showWaits = keyed(waits, (wait) => waitCard({ ...wait, run: this.id }, () => this.refreshSoon()));
    this.refreshSoon = await keepFresh(this.signal, 2000, () => this.refresh());
    if (this.run.kind === "workflow") {
      // A run whose definitions no longer load still has its timeline.
      const drawing = await api.get(runPath(this.id, "graph"), {}, this.signal).catch(() => null);
      this.graph = drawing && createGraph(drawing, (name) => this.select(name));
    }
    const steps = h("section.steps", this.toolbar(), this.timeline.element, this.live.element);
    const workbench = h(".workbench", steps, this.inspector.element);
    this.element = h(".page.run", head, waits, this.graph?.element, workbench);
    this.draw();
    requestAnimationFrame(() => this.reveal());
    follow(
      this.id,
      this.trace.last.seq,
      this.signal,
      () => !isEnded(this.run),
      (event) => {
        this.live.handle(event);
        if (event.seq) this.refreshSoon();
      },
    );
  }

  toolbar() {
    const onchange = ({ target }) => {
      this.withInternal = target.checked;
      this.arrange();
    };
    const mover = (key, by) => h("button", { hidden: true, "data-key": key, onclick: () => this.timeline.move(by) });
    return h(".toolbar", this.slider.element, checkbox("Internal steps", { onchange }), mover("j", 1), mover("k", -1));
  }

  async refresh() {
    const news = await api.list(runPath(this.id, "timeline"), { cursor: this.trace.last.seq }, this.signal);
    if (this.run && isEnded(this.run) && !news.items.length) return;
    this.run = await api.get(runPath(this.id), {}, this.signal);
    this.trace.add(news.items);
    if (this.run.status !== "running") this.live.clear();
    this.arrange();
  }

  arrange() {
    this.rows = this.trace.rows(this.withInternal);
    this.frames = framesOf(this.rows);
    if (this.element) this.draw();
  }

  select(step, seq = this.seq) {
    Object.assign(this, { step, seq });
    remember({ step, at: seq === Infinity ? null : seq });
    this.draw();
    this.reveal();
  }

  /** Until the user picks one, it is the step that failed. */
  get selected() {
    const path = this.step === undefined && this.run.status === "failed" ? this.trace.failedAt : this.step;
    return (path && findRow(this.rows, path)) || null;
  }

  get selectedTask() {
    return (this.selected?.span.path ?? this.step)?.split(/[/[:]/)[0];
  }

  draw() {
    const { run, trace, rows, seq } = this;
    const isPresent = seq === Infinity;
    const sinceStartS = (Date.now() - Date.parse(run.created_at)) / 1000;
    const totalS = Math.max(trace.last.offset, run.status === "running" ? sinceStartS : 0, 0.001);
    const frame = this.frames.find(({ event }) => event.seq === seq);
    const nowS = frame?.event.offset ?? (isEnded(run) ? totalS : Math.max(sinceStartS, totalS));
    const view = { run, trace, rows, seq, totalS, nowS, selected: this.selected, hasEnded: isPresent && isEnded(run) };
    const statusOf = (task) => (isPresent ? run.tasks[task] : trace.spans.get(task)?.statusAt(seq)) ?? "pending";
    this.showHead({ ...run, tasks: null, output: null });
    this.showWaits(run.waits.slice(0, MOST_WAITS));
    this.graph?.show(statusOf, this.selectedTask);
    this.slider.show(this.frames, seq);
    this.timeline.show(view);
    this.inspector.show(view);
  }

  reveal() {
    this.timeline.reveal();
    this.graph?.reveal(this.selectedTask);
  }
}

function header(run, onChanged) {
  const filter = (name) => run[name] && h("a", { href: link("runs", null, { [name]: run[name] }) }, run[name]);
  const runLink = (id) => h("a", { href: link("runs", id) }, h("code", id));
  const children = run.children.slice(0, SHOWN_CHILDREN).map(({ id }) => runLink(id));
  const title = [
    h("a.muted", { href: link("runs") }, "Runs /"),
    h("h1", run.name),
    tag(run.version),
    status(run.status),
  ];
  return [
    h(".page-head", h(".row", title), runActions(run, onChanged)),
    facts({
      Run: h("code", run.id),
      User: filter("user"),
      Thread: filter("thread"),
      Parent: run.parent && runLink(run.parent),
      Children: children.length > 0 && h(".row", children, run.children.length > SHOWN_CHILDREN && "…"),
      Progress: run.progress != null && h("span.clipped", asText(run.progress).slice(0, 200)),
      Priority: Boolean(run.priority) && String(run.priority),
      Generation: run.generation > 1 && String(run.generation),
      Started: time(run.created_at),
      Took: run.ended_at && duration(tookSeconds(run)),
      Tokens: tokensOf(run.usage) && count(tokensOf(run.usage)),
      Cost: run.usage.usd !== null && usd(run.usage.usd),
      "Stop reason": run.stop_reason,
    }),
  ];
}
