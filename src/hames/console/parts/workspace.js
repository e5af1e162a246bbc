// A file of a workspace. It is fetched only when it is opened, and then shown if it is a short text.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { fold } from "./layout.js";
import { fileView, valueBox } from "./values.js";

const MOST_TEXT_BYTES = 500_000;

export function workspaceFile([path, file]) {
  return fold([h("code", path), h("span.muted", bytes(file.size))], () => [fileView(file), textOf(file)]);
}

function textOf(file) {
  const place = h("div");
  const show = async (blob) => {
    const content = await blob.text();
    if (!/[\0\ufffd]/.test(content)) fill(place, valueBox(content));
  };
  const fail = (error) => fill(place, h("p.problem", error.message));
  if (file.size <= MOST_TEXT_BYTES) api.download(file).then(show, fail);
  return place;
}
