// The control for one value of a schema: a text, a number, a choice, a file, or JSON.
// Each is { control, read, extra }. `read` gives undefined if it is empty, and throws if it cannot be read.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { asText, parseJson } from "../lib/json.js";
import { isFileSchema } from "../lib/schema.js";
import { button, select } from "./controls.js";

export const EXAMPLES = {
  "date-time": "2030-01-31T14:30:00Z",
  time: "14:30:00",
  duration: "PT1H30M",
  email: "name@example.com",
  uri: "https://example.com",
};

export function controlFor(schema, initial) {
  const { types, format } = schema;
  const isOnly = (...wanted) => types.length > 0 && types.every((type) => wanted.includes(type));
  if (schema.enum) return choice(schema.enum, initial);
  if (isOnly("boolean")) return choice([true, false], initial);
  if (isFileSchema(schema)) return file(initial);
  if (isOnly("integer", "number")) return typed(h("input"), initial, isOnly("integer") ? readInteger : readNumber);
  if (isOnly("string") && format === "date") return date(initial);
  if (isOnly("string")) return typed(textArea({ placeholder: EXAMPLES[format] }), initial, (text) => text);
  if (isOnly("string", "integer", "number", "boolean"))
    return typed(textArea(), initial, (text) => scalar(text, types));
  return json(types, initial);
}

// Enter in a text area sends nothing, so a form is never sent by accident.
const textArea = (attributes) => h("textarea", { rows: 1, ...attributes });

/** A value that was not touched goes back exactly as it came, even with line ends that a control would change. */
function typed(control, initial, parse) {
  control.value = initial == null ? "" : asText(initial);
  const untouched = control.value;
  function read() {
    if (control.value === untouched) return initial;
    return control.value === "" ? undefined : parse(control.value);
  }
  return { control, read };
}

function choice(values, initial) {
  const options = values.map((value, index) => [String(index), asText(value)]);
  const chosen = values.findIndex((value) => JSON.stringify(value) === JSON.stringify(initial));
  const control = select([["", ""], ...options], String(chosen));
  return { control, read: () => (control.value === "" ? undefined : values[control.value]) };
}

function date(initial) {
  const { control, read } = typed(h("input", { type: "date", max: "9999-12-31" }), initial, (text) => text);
  return { control, read: () => (control.validity.badInput ? refuse("This is not a date.") : read()) };
}

function readInteger(text) {
  const [, sign, digits] = text.trim().match(/^([-+]?)0*(\d+)$/) ?? refuse("Give a whole number, such as 12.");
  return parseJson(sign.replace("+", "") + digits);
}

function readNumber(text) {
  if (/^[-+]?\d+$/.test(text.trim())) return readInteger(text);
  const isNumber = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text.trim()) && Number.isFinite(Number(text));
  return isNumber ? Number(text) : refuse("Give a number, such as 12.5.");
}

/** Where text fits too, a number is only what reads back the same, so `007` and `1.10` stay as they were typed. */
function scalar(text, types) {
  if (types.includes("boolean") && (text === "true" || text === "false")) return text === "true";
  if (!types.includes("string")) return readNumber(text);
  const isInteger = /^(0|-?[1-9]\d*)$/.test(text) && (types.includes("integer") || types.includes("number"));
  const isFraction = types.includes("number") && Number.isFinite(Number(text)) && String(Number(text)) === text;
  return isInteger || isFraction ? parseJson(text) : text;
}

function json(types, initial) {
  const takesText = !types.length || types.includes("string");
  const control = textArea({ class: "code", spellcheck: "false", placeholder: takesText ? "Text or JSON" : "JSON" });
  function parse(text) {
    const looksLikeJson = /^\s*(\{|\[\s*([-\d"[{\]]|true|false|null)|".*"\s*$|null\s*$)/s.test(text);
    if (takesText && !looksLikeJson) return scalar(text, ["string", "number", "boolean"]);
    try {
      return parseJson(text);
    } catch (error) {
      return refuse(`This is not JSON: ${error.message}.${takesText ? " To send it as text, put it in quotes." : ""}`);
    }
  }
  const { read } = typed(control, initial, parse);
  const uploads = uploader({ multiple: types.join() === "array", hidden: true }, (value) => {
    control.value = asText(value);
  });
  const pick = button(uploads.picker.multiple ? "Use files" : "Use a file", () => uploads.picker.click(), "more");
  const reading = h("span");
  control.addEventListener("input", () => {
    uploads.forget();
    const isNumberAsText =
      takesText && /^\s*[-+]?[\d.]+\s*$/.test(control.value) && parse(control.value) === control.value;
    fill(reading, isNumberAsText && "This is sent as text, exactly as it is typed.");
  });
  return { control, read: () => uploads.done().then(read), extra: [pick, uploads.picker, uploads.note, reading] };
}

function file(initial) {
  let value = initial;
  const { picker, note, done } = uploader({}, (uploaded) => (value = uploaded));
  fill(note, initial?.name);
  return { control: picker, read: () => done().then(() => value), extra: note };
}

/** `done()` waits for an upload that is under way, and tries again one that failed. */
function uploader(attributes, onUploaded) {
  const note = h("span", { role: "status" });
  const picker = h("input", { type: "file", ...attributes, onchange: () => picker.files.length && upload() });
  let latest = Promise.resolve();

  function upload() {
    fill(note, "Uploading…");
    const mine = (latest = Promise.all([...picker.files].map(api.upload)).then((files) => {
      if (mine === latest) onUploaded(picker.multiple ? files : files[0]);
    }));
    const report = (error) => mine === latest && fill(note, error && h("span.problem", error.message));
    mine.then(report, report);
    return mine;
  }

  function forget() {
    latest = Promise.resolve();
    fill(note);
  }

  return { picker, note, forget, done: () => latest.catch(upload) };
}

function refuse(message) {
  throw new Error(message);
}
