// Numbers and times as people read them. What is unknown is a dash, never a zero.

import { h } from "./dom.js";

export const NONE = "–";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const orNone = (format) => (value) => (value == null ? NONE : format(value));
const rounded = (value) => Number(value.toPrecision(3));

export const count = orNone((value) => Math.round(value).toLocaleString("en"));
export const short = orNone((value) => compact.format(value));
export const usd = orNone((value) => `$${value >= 0.1 || !value ? value.toFixed(2) : Number(value.toPrecision(2))}`);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const tokensOf = (usage) => usage.input_tokens + usage.output_tokens || null;

/** It reads 0% or 100% only if that is exact. */
export const percent = orNone((share) => {
  const shown = [1, 2, 3, 4].map((digits) => Number((share * 100).toFixed(digits)));
  if (share === 0 || share === 1) return `${share * 100}%`;
  return `${shown.find((each) => each !== 0 && each !== 100) ?? (share < 0.5 ? "<0.0001" : ">99.9999")}%`;
});

export const duration = orNone((seconds) => {
  if (seconds > 0 && seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  if (seconds < 7200) return `${rounded(seconds / 60)} min`;
  return seconds < 172_800 ? `${rounded(seconds / 3600)} h` : `${rounded(seconds / 86_400)} d`;
});

export function bytes(size) {
  if (size < 1000) return `${size} B`;
  return size < 1e6 ? `${rounded(size / 1000)} kB` : `${rounded(size / 1e6)} MB`;
}

export function tookSeconds(run) {
  return run.ended_at && (Date.parse(run.ended_at) - Date.parse(run.created_at)) / 1000;
}

/** Reads "5 min ago" or "in 2 h", and stays true. */
export function time(iso) {
  return h("time", { datetime: iso, title: new Date(iso).toLocaleString() }, relative(iso));
}

export function refreshTimes() {
  for (const element of document.querySelectorAll("time")) element.textContent = relative(element.dateTime);
}

function relative(iso) {
  const seconds = (Date.now() - Date.parse(iso)) / 1000;
  const units = [
    [86_400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  if (Math.abs(seconds) < 10) return "just now";
  const [size, unit] = units.find(([size]) => Math.abs(seconds) >= size);
  const amount = `${Math.floor(Math.abs(seconds) / size)} ${unit}`;
  return seconds > 0 ? `${amount} ago` : `in ${amount}`;
}
