// The panel beside the timeline. It loads only what is selected, and only when that has changed.

import { fill, h, keyed, redrawn } from "../lib/dom.js";
import { empty, facts, status, tag } from "../parts/layout.js";
import { runDetails } from "./run-details.js";
import { createSections } from "./sections.js";
import { stepDetails } from "./step-details.js";

export function createInspector() {
  const element = h("section.inspector", { "aria-label": "Details", tabindex: 0 });
  let wanted;
  let panel;
  let isLoading = false;

  async function show(view) {
    if (wanted?.key === keyOf(view)) return;
    wanted = { key: keyOf(view), view };
    if (isLoading) return;
    element.ariaBusy = isLoading = true;
    // While a slider is dragged, the frames that it passes during one load are skipped.
    for (let loaded; loaded?.view !== wanted.view;) await load((loaded = wanted));
    element.ariaBusy = isLoading = false;
  }

  async function load(asked) {
    const path = asked.view.selected?.span.id ?? "";
    try {
      const details = await (path ? stepDetails : runDetails)(asked.view);
      if (panel?.path !== path) open({ path, ...createPanel() });
      panel.show(details);
    } catch (error) {
      asked.key = null; // The next refresh tries again, and what is shown of the same step stays meanwhile.
      if (panel?.path !== path) open({ content: empty("This step could not be shown", error.message) });
    }
  }

  function open(next) {
    panel = next;
    fill(element, next.content).scrollTop = 0;
  }

  return { element, show };
}

/** Details are { title, kind, state, buttons, figures, sections }. A button is [its key, a function that makes it]. */
function createPanel() {
  const [title, buttons, figures, sections] = [h(".row"), h(".row.buttons"), h(".figures"), h(".sections")];
  const showTitle = redrawn(title, (shown) => [h("h2", shown.title), tag(shown.kind), status(shown.state)]);
  const showButtons = keyed(buttons, ([, make]) => make());
  const showFigures = redrawn(figures, facts);
  const showSections = createSections(sections);
  return {
    content: [h("header", title, buttons), figures, sections],
    show(details) {
      showTitle({ title: details.title, kind: details.kind, state: details.state });
      showButtons(details.buttons.filter(Boolean));
      showFigures(details.figures);
      showSections(details.sections);
    },
  };
}

function keyOf({ run, trace, selected, seq }) {
  const newest = selected?.span.lastAt(seq);
  const inside = selected?.span.children.map((span) => span.lastAt(seq)?.offset);
  const what = selected ? [selected.span.id, Boolean(selected.inner), newest?.offset, inside] : run.children;
  return JSON.stringify([what, run.status, Math.min(seq, trace.last.seq), seq]);
}
