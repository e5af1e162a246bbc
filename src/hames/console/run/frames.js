// The slider that steps through a run. Its last position is the present.

import { fill, h } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";
import { icon } from "../parts/icons.js";

/** `onMove` gets a frame, or null for the present. */
export function createSlider(onMove) {
  let frames = [];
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
      { "aria-label": `Go to the ${name} frame`, "data-key": key, onclick: () => moveTo(slider.valueAsNumber + by) },
      icon(name),
    );
  return {
    element: h(".frames", stepper("previous", "[", -1), slider, stepper("next", "]", 1), caption),
    show(next, seq) {
      frames = next;
      const index = frames.findIndex((frame) => frame.event.seq === seq);
      const text = index < 0 ? "Latest" : `${count(index + 1)} of ${count(frames.length)}`;
      slider.max = frames.length;
      slider.value = index < 0 ? frames.length : index;
      slider.ariaValueText = text;
      fill(caption, text, index >= 0 && ` · ${duration(frames[index].event.offset)}`);
    },
  };
}
