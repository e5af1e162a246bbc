// Inputs for a JSON Schema. An input is { element, read }, and `read` gives undefined for one left empty.
// The server checks the value; what has no simple input is typed as JSON.

import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { asText, parseJson } from "../lib/json.js";
import { button, field, select } from "./controls.js";

export function schemaInput(schema, label, required = false) {
  if (Object.keys(fieldsOf(schema)).length) return objectInput(schema, required);
  const { control, read, extra } = controlFor(schema ?? {}, label);
  control.required = required && schema?.default === undefined;
  const title = [schema?.title ?? label, control.required && h("span.required", { "aria-hidden": "true" }, " *")];
  return { element: field(title, control, (schema?.description || extra) && [schema?.description, extra]), read };
}

/** A field may be required and not described. */
function fieldsOf(schema) {
  const { properties = {}, required = [] } = schema ?? {};
  const undescribed = required.filter((name) => !Object.hasOwn(properties, name));
  return { ...properties, ...Object.fromEntries(undescribed.map((name) => [name, {}])) };
}

function objectInput(schema, required) {
  const inputs = Object.entries(fieldsOf(schema)).map(([name, property]) => {
    const initial = schema.default?.[name] ?? property.default;
    const input = schemaInput({ ...property, default: initial }, name, required && schema.required?.includes(name));
    const group = input.element.matches(".fields") && h("fieldset.group", h("legend", name), input.element);
    return { name, read: input.read, element: group || input.element };
  });
  async function read() {
    const entries = await Promise.all(inputs.map(async (input) => [input.name, await input.read()]));
    const given = entries.filter(([, value]) => value !== undefined);
    return given.length || required ? Object.fromEntries(given) : undefined;
  }
  return {
    element: h(
      ".fields",
      inputs.map((input) => input.element),
    ),
    read,
  };
}

function controlFor(schema, label) {
  if (schema.enum) return choice(schema.enum, schema.default);
  if (schema.type === "boolean") return choice([true, false], schema.default);
  const initial = schema.default === undefined ? "" : asText(schema.default);
  if (schema.type === "integer" || schema.type === "number") {
    const step = schema.type === "integer" ? 1 : "any";
    const control = h("input", { type: "number", step, min: schema.minimum, max: schema.maximum, value: initial });
    return typed(control, (text) => (/^-?[1-9]\d*$/.test(text) ? parseJson(text) : Number(text)));
  }
  if (schema.type === "string") return typed(textArea(initial), (text) => text);
  return anyValue(schema.type, initial, label);
}

function anyValue(type, initial, label) {
  const needsJson = type === "object" || type === "array";
  const control = textArea(initial, { class: "code", placeholder: needsJson ? `A JSON ${type}` : "Text or JSON" });
  const input = typed(control, (text) => {
    try {
      return parseJson(text);
    } catch (error) {
      if (needsJson || /^\s*[[{]/.test(text)) throw new Error(`${label} is not valid JSON: ${error.message}`);
      return text;
    }
  });
  return { ...input, extra: uploadInto(control, type === "array") };
}

function textArea(initial, attributes) {
  const control = h("textarea", { rows: 1, ...attributes });
  control.value = initial;
  return control;
}

const typed = (control, parse) => ({ control, read: () => (control.value === "" ? undefined : parse(control.value)) });

function choice(values, initial) {
  const options = values.map((value, index) => [String(index), asText(value)]);
  return typed(select([["", ""], ...options], String(values.indexOf(initial))), (index) => values[index]);
}

/** A file is a value like any other, so its upload is typed into the control. */
function uploadInto(control, multiple) {
  const note = h("span", { role: "status" });
  const picker = h("input", { type: "file", multiple, hidden: true, onchange });
  async function onchange() {
    if (!picker.files.length) return;
    fill(note, "Uploading…");
    try {
      const files = await Promise.all([...picker.files].map(api.upload));
      control.value = asText(multiple ? files : files[0]);
      fill(note);
    } catch (error) {
      fill(note, h("span.problem", error.message));
    }
  }
  return [button(multiple ? "Use files" : "Use a file", () => picker.click(), "more"), picker, note];
}
