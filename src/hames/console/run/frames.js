// The slider that steps through a run. Its last position is the present.

import { fill, h } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";
import { icon } from "../parts/icons.js";
import { PRESENT } from "./trace.js";

/** `onMove` gets a frame, or null for the present. */
export function createSlider(onMove) {
  let frames = [];
  let position; // The frame that the buttons step from.
  const slider = h("input", {
    type: "range",
    min: 0,
    "aria-label": "Frame",
    oninput: () => moveTo(slider.valueAsNumber),
  });
  const caption = h("span.frame-caption");
  const moveTo = (index) => onMove(frames[Math.max(index, 0)] ?? null);
  const stepper = (name, key, by) =>
    h(
      "button.plain",
      { "aria-label": `Go to the ${name} frame`, "data-key": key, onclick: () => moveTo(position + by) },
      icon(name),
    );
  return {
    element: h(".frames", stepper("previous", "[", -1), slider, stepper("next", "]", 1), caption),
    /** In the present, the buttons step from the selected row's own frame. */
    show(next, seq, selected) {
      frames = next;
      const index =
        seq === PRESENT
          ? -1
          : Math.max(
              frames.findLastIndex((frame) => frame.event.seq <= seq),
              0,
            );
      const own = seq === PRESENT ? frames.findLastIndex((frame) => frame.row === selected) : index;
      const frame = frames[index];
      const text = frame ? `${count(index + 1)} of ${count(frames.length)}` : "Latest";
      position = own < 0 ? frames.length : own;
      slider.max = frames.length;
      slider.value = frame ? index : frames.length;
      slider.ariaValueText = text;
      fill(caption, text, frame && ` · ${duration(frame.event.offset)}`);
    },
  };
}
