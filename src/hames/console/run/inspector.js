// The panel beside the timeline. It loads only what is selected, and only when that has changed.

import { fill, h } from "../lib/dom.js";
import { empty } from "../parts/layout.js";
import { forkButton } from "./actions.js";
import { rowDetails, runDetails } from "./details.js";

export function createInspector(signal) {
  const element = h("section.inspector", { "aria-label": "Details", tabindex: 0 });
  let wanted;
  let isLoading = false;

  async function show(view) {
    if (wanted?.key === keyOf(view)) return;
    wanted = { key: keyOf(view), view };
    if (isLoading) return;
    element.ariaBusy = isLoading = true;
    // While a slider is dragged, the frames that it passes during one load are skipped.
    for (let loaded; loaded !== wanted;) {
      loaded = wanted;
      fill(element, await details(loaded.view).catch((error) => empty("This step could not be shown", error.message)));
      element.scrollTop = 0;
    }
    element.ariaBusy = isLoading = false;
  }

  function details(view) {
    const { run, selected } = view;
    return selected ? rowDetails(view, forkButton(run, selected.span.path), signal) : runDetails(view, signal);
  }

  return { element, show };
}

function keyOf({ run, trace, selected, seq, hasEnded }) {
  if (!selected) return JSON.stringify([run.status, trace.runEvents.length]);
  const { span, inner } = selected;
  const newest = [span, inner].map((each) => each?.eventsUpTo(seq).at(-1)?.seq);
  return JSON.stringify([span.path, newest, span.statusAt(seq, hasEnded)]);
}
