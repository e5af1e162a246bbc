// Shows any JSON value: text as it is, files as pictures, players or downloads, and the rest as a tree.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, plural } from "../lib/format.js";
import { asText, isNested } from "../lib/json.js";
import { button } from "./controls.js";

const SHOWN_CHARS = 20_000;
const SHOWN_ENTRIES = 100;
const OPEN_DEPTH = 3;
// Never SVG or HTML: opened from its blob address, it would be a page of this site.
const PICTURES = /^image\/(png|jpeg|gif|webp|avif|bmp)$/;
const SOUNDS = /^audio\/[\w.-]+$/;

export function valueBox(value) {
  const copy = navigator.clipboard && button("Copy", (event) => copyText(event.target, asText(value)), "copy");
  return h(".value", copy, typeof value === "string" ? text(value) : tree(value, 0));
}

export function text(whole) {
  const element = h(".text", whole.slice(0, SHOWN_CHARS) || h("span.muted", "(empty)"));
  const more = () => button(`Show all ${count(whole.length)} characters`, () => fill(element, whole), "more");
  if (whole.length > SHOWN_CHARS) element.append(more());
  return element;
}

export function fileView(file) {
  const preview = h(".preview");
  const figure = h(
    "figure.file",
    preview,
    h("figcaption", h("strong", file.name), h("span.muted", bytes(file.size)), button("Download", save, "more")),
  );
  const load = (type) => api.download(file).then((blob) => objectUrl(new Blob([blob], { type })));
  const fail = (error) => fill(preview, h("p.problem", error.message));
  function save() {
    load("application/octet-stream").then((href) => h("a", { href, download: file.name }).click(), fail);
  }
  const type = file.content_type.split(";")[0];
  if (PICTURES.test(type)) load(type).then((src) => fill(preview, h("img", { src, alt: file.name })), fail);
  if (SOUNDS.test(type)) load(type).then((src) => fill(preview, h("audio", { src, controls: true })), fail);
  return figure;
}

function isFile(value) {
  const hasText = (name) => typeof value[name] === "string";
  const hasFields = ["file", "name", "content_type"].every(hasText) && Number.isInteger(value.size);
  return hasFields && Object.keys(value).length === 4 && /^[0-9a-f]{64}$/.test(value.file);
}

function objectUrl(blob) {
  const url = URL.createObjectURL(blob);
  addEventListener("hashchange", () => URL.revokeObjectURL(url), { once: true });
  return url;
}

function tree(value, depth) {
  if (typeof value === "string") return h(".string", text(value));
  if (!isNested(value) || !Object.keys(value).length) return h("span.literal", JSON.stringify(value ?? null));
  if (isFile(value)) return fileView(value);
  const entries = Object.entries(value);
  const list = h(".entries");
  const more = button("", showMore, "more");
  function showMore() {
    more.remove();
    const from = list.childElementCount;
    list.append(...entries.slice(from, from + SHOWN_ENTRIES).map(([key, item]) => entry(key, item, depth + 1)));
    const left = entries.length - list.childElementCount;
    if (left) list.append(fill(more, `${count(left)} more`));
  }
  showMore();
  return list;
}

function entry(key, value, depth) {
  const size = isNested(value) && !isFile(value) ? Object.keys(value).length : 0;
  if (!size) return h(".entry", h("span.key", key), tree(value, depth));
  const open = depth < OPEN_DEPTH && size <= 20;
  const summary = h(
    "summary",
    h("span.key", key),
    h("span.muted", plural(size, Array.isArray(value) ? "item" : "field")),
  );
  const ontoggle = () => branch.childElementCount > 1 || branch.append(tree(value, depth));
  const branch = h("details.branch", { open, ontoggle }, summary, open && tree(value, depth));
  return branch;
}

async function copyText(pressed, copied) {
  await navigator.clipboard.writeText(copied);
  fill(pressed, "Copied");
  setTimeout(() => fill(pressed, "Copy"), 1500);
}
