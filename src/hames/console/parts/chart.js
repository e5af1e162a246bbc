// A chart over time, as stacked bars or as lines. It stretches with the page, while its text keeps its size.

import { fill, h, redrawn, svg } from "../lib/dom.js";

/**
 * A series is { name, field, colour }. `format` writes the axis, and `exact` the legend, which has the figures of the
 * whole period until a bucket is pointed at, tapped or reached with the arrows.
 *
 * Gives `{ element, show(total, buckets) }`. These hold the series' fields and a `label`, and buckets also a `tick`.
 */
export function createChart({ title, headline, series, format, exact = format, lines = false, top }) {
  let [total, buckets, pointed] = [null, [], null];
  const [figure, xAxis, yAxis] = [h("strong"), h(".x-axis"), h(".y-axis")];
  const legend = h(".legend", { "aria-live": "polite" });
  const showLegend = redrawn(legend, (shown) => [
    h("em", shown.label),
    series.map(({ name, field, colour }) =>
      h("span", { style: { "--colour": colour } }, name, h("b", exact(shown[field]))),
    ),
  ]);
  const plot = h(".plot", {
    tabindex: 0,
    role: "img",
    "aria-label": `${title} over time. The arrow keys give the figures`,
    onpointerdown: pointAt,
    onpointermove: pointAt,
    // A finger leaves as soon as it is lifted, which is before the figures can be read.
    onpointerleave: ({ pointerType }) => pointerType === "mouse" && point(null),
    onblur: () => point(null),
    onkeydown({ key }) {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (by) point(nearest((pointed ?? buckets.length) + by));
    },
  });

  const nearest = (index) => Math.min(Math.max(index, 0), buckets.length - 1);

  function pointAt({ clientX }) {
    const { left, width } = plot.getBoundingClientRect();
    point(nearest(Math.floor(((clientX - left) / width) * buckets.length)));
  }

  function point(index) {
    pointed = index;
    plot.querySelectorAll(".column").forEach((column, at) => column.classList.toggle("pointed", at === index));
    showLegend(buckets[index] ?? total);
  }

  function show(...figures) {
    [total, buckets] = figures;
    const heights = buckets.map((bucket) => {
      const values = series.map(({ field }) => bucket[field] ?? 0);
      return lines ? Math.max(...values) : values.reduce((sum, value) => sum + value);
    });
    const ceiling = top ?? roundUp(Math.max(...heights));
    const column = (bucket) =>
      h(
        ".column",
        series.map((each) => mark(bucket[each.field], each, ceiling, lines)),
      );
    fill(figure, headline(total));
    fill(plot, lines && curves(series, buckets, ceiling), buckets.map(column));
    fill(
      yAxis,
      [ceiling, ceiling / 2, 0].map((value) => h("span", format(value))),
    );
    fill(
      xAxis,
      [buckets[0].tick, buckets[buckets.length >> 1].tick, "now"].map((tick) => h("span", tick)),
    );
    point(pointed);
  }

  const header = h("header", h("h2", title), figure);
  return { element: h("section.card.chart", { "aria-label": title }, header, yAxis, plot, xAxis, legend), show };
}

function mark(value, { colour }, ceiling, lines) {
  const isDrawn = lines ? value != null : value > 0;
  return isDrawn && h(lines ? "span.dot" : "span.block", { style: { "--to": value / ceiling, background: colour } });
}

function curves(series, buckets, ceiling) {
  const line = ({ field, colour }) => {
    const points = buckets.flatMap((bucket, at) =>
      bucket[field] == null ? [] : [at + 0.5, 1 - bucket[field] / ceiling],
    );
    return svg("polyline", { points: points.join(" "), style: { stroke: colour } });
  };
  return svg("svg", { viewBox: `0 0 ${buckets.length} 1`, preserveAspectRatio: "none" }, series.map(line));
}

/** To a round number whose half is round too. */
function roundUp(value) {
  if (!value) return 2;
  const unit = 10 ** Math.floor(Math.log10(value));
  return [2, 4, 6, 8, 10].find((factor) => factor * unit >= value) * unit;
}
