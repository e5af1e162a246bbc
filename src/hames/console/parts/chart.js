// A chart over time, as stacked bars or as lines. It stretches with the page, while its text keeps its size.

import { fill, h, svg } from "../lib/dom.js";

/** A series is { name, field, colour }. `buckets` hold those fields, and `label` names a bucket's time. */
export function chart({ title, headline, series, format, lines = false, top }, buckets, label) {
  const heights = buckets.map((bucket) => {
    const values = series.map(({ field }) => bucket[field] ?? 0);
    return lines ? Math.max(...values) : values.reduce((sum, value) => sum + value);
  });
  const ceiling = top ?? roundUp(Math.max(...heights));
  const readout = h(".legend", { "aria-live": "polite" });
  const columns = buckets.map((bucket, index) =>
    h(
      ".column",
      { onpointerenter: () => point(index) },
      series.map((each) => mark(bucket[each.field], each, ceiling, lines)),
    ),
  );
  let pointed = null;

  function point(index) {
    pointed = index;
    columns.forEach((column, at) => column.classList.toggle("pointed", at === index));
    const bucket = buckets[index];
    const entry = ({ name, field, colour }) =>
      h("span", { style: { "--colour": colour } }, name, bucket && h("b", format(bucket[field])));
    fill(readout, series.map(entry), bucket && h("em", label(bucket)));
  }

  function onkeydown({ key }) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (by) point(Math.min(Math.max((pointed ?? buckets.length) + by, 0), buckets.length - 1));
  }

  point(null);
  const leave = () => point(null);
  const plot = {
    tabindex: 0,
    role: "img",
    "aria-label": `${title} over time`,
    onkeydown,
    onpointerleave: leave,
    onblur: leave,
  };
  return h(
    "section.card.chart",
    { "aria-label": title },
    h("header", h("h2", title), h("strong", headline)),
    h(
      ".y-axis",
      [ceiling, ceiling / 2, 0].map((value) => h("span", format(value))),
    ),
    h(".plot", plot, lines && curves(series, buckets, ceiling), columns),
    h(
      ".x-axis",
      [0, buckets.length >> 1, buckets.length - 1].map((index) => h("span", label(buckets[index]))),
    ),
    readout,
  );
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
