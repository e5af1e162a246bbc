// The one form for a JSON Schema: for starts, signals, edited approvals, resolutions and forks.
//
// An input is { element, read, blame }. `read()` gives undefined for one that is empty. `blame(field, reason)` shows an
// error of the server at the field with that path, such as `items[0].amount`, and says whether there is such a field.

import { fill, h } from "../lib/dom.js";
import { isNested } from "../lib/json.js";
import { fieldsOf, fits, flatten, isFileSchema, mistakeIn } from "../lib/schema.js";
import { newId } from "./action.js";
import { button, checkbox, field, select } from "./controls.js";
import { controlFor, EXAMPLES } from "./value-controls.js";

// Past these, a value is typed as JSON.
const MOST_DEPTH = 8;
const MOST_ITEMS = 50;

/** Gives `{ element, read }`. Inside an `action`, errors appear at their fields, and the first of them gets the focus. */
export function schemaInput(schema, label, isRequired = false, initial = undefined) {
  const input = inputFor(schema, { root: schema, label, isRequired, initial, depth: 0 });
  const element = h("div", { "data-schema": true, onrefused }, input.element);
  const problems = () => [...element.querySelectorAll(".field-problem")];

  async function read() {
    for (const each of problems()) each.show(null);
    const value = await input.read();
    if (problems().some((each) => each.textContent)) throw Object.assign(new Error("Check the fields."), { element });
    return value;
  }

  function onrefused(event) {
    const { violations = [], element: source } = event.detail;
    const placed = violations.map(({ field, reason }) => input.blame(field, reason));
    if (source === element || (placed.length > 0 && !placed.includes(false))) event.preventDefault();
    const first = problems().find((each) => each.textContent);
    first?.closest("details")?.setAttribute("open", "");
    first?.control?.focus();
  }

  return { element, read };
}

function inputFor(given, place) {
  const schema = flatten(given, place.root);
  const initial = place.initial === undefined && !place.hasValues ? schema.default : place.initial;
  const isRequired = place.isRequired && !schema.isNullable && schema.default === undefined;
  const here = { ...place, initial, isRequired, label: schema.title && place.depth ? schema.title : place.label };
  const input = kindOf(schema, here)(schema, here);
  // Leaving a field out would bring its default back, or be refused.
  const isNullIfEmpty = schema.isNullable && (place.isRequired || initial !== undefined);
  return { ...input, read: async () => (await input.read()) ?? (isNullIfEmpty || initial === null ? null : undefined) };
}

function kindOf(schema, { initial, depth, isRequired }) {
  if (depth > MOST_DEPTH || schema.enum || isFileSchema(schema)) return valueInput;
  if (schema.variants) return unionInput;
  if (initial != null && !isNested(initial)) return valueInput;
  if (Object.keys(fieldsOf(schema)).length) return isRequired || !depth ? objectInput : optionalInput;
  const hasItems = schema.prefixItems || (isNested(schema.items) && Object.keys(schema.items).length > 0);
  return hasItems && !(initial?.length > MOST_ITEMS) ? listInput : valueInput;
}

function valueInput(schema, { label, isRequired, initial }) {
  const isFixed = isRequired && schema.enum?.length === 1; // Such as the field that names a union's variant.
  const { control, read, extra } = controlFor(schema, isFixed ? schema.enum[0] : initial);
  const problem = problemAt(control);
  const isText = schema.types.join() === "string" && !schema.enum && !schema.format;
  control.ariaRequired = isRequired;
  control.disabled = Boolean(schema.readOnly);
  const title = [label, isRequired && h("span.required", { "aria-hidden": "true" }, " *")];
  const element = field(title, control, (schema.description || extra) && [schema.description, extra]);
  element.append(problem);
  element.hidden = isFixed;
  control.addEventListener("input", () => problem.show(null));
  async function checked() {
    let value = await read();
    if (value === undefined && isText && initial && !schema.isNullable) value = ""; // The user has wiped it.
    problem.show(value === undefined && isRequired ? "This is required." : mistakeIn(value, schema));
    return value;
  }
  // For an optional field, the server can only say that the value fits none of its schemas.
  const example = Object.hasOwn(EXAMPLES, schema.format) && `Give it in this form: ${EXAMPLES[schema.format]}`;
  return {
    element,
    read: () => checked().catch((error) => void problem.show(error.message)),
    blame: (path, reason) => problem.blame(path, example || reason),
  };
}

function objectInput(schema, place) {
  const { initial, isRequired, depth } = place;
  const child = (name) => ({
    ...inside(place, name, initial?.[name]),
    isRequired: schema.required?.includes(name),
  });
  const inputs = Object.entries(fieldsOf(schema)).map(([name, each]) => [name, inputFor(each, child(name))]);
  const problem = problemAt();
  const fields = h(".fields", [inputs.map(([, input]) => input.element), problem]);
  async function read() {
    const typed = await Promise.all(inputs.map(async ([name, input]) => [name, await input.read()]));
    const given = Object.entries({ ...initial, ...Object.fromEntries(typed) }).filter(([, each]) => each !== undefined);
    return given.length || isRequired ? Object.fromEntries(given) : undefined;
  }
  const blame = (path, reason) => blameOne(inputs, path, reason) || problem.blame(path, reason);
  return { element: depth && !place.isBare ? group(place.label, schema, fields) : fields, read, blame };
}

/** Its fields are made only when they are asked for, since a model may hold another of its own kind. */
function optionalInput(schema, place) {
  const body = h("div");
  let inner;
  const toggle = checkbox(`Give ${place.label}`, { checked: place.initial != null, onchange: show });
  function show() {
    if (toggle.control.checked) inner ??= objectInput(schema, { ...place, isRequired: true });
    fill(body, toggle.control.checked && inner.element);
  }
  show();
  return {
    element: h(".fields", toggle, body),
    read: () => (toggle.control.checked ? inner.read() : undefined),
    blame: (path, reason) => toggle.control.checked && inner.blame(path, reason),
  };
}

function listInput(schema, place) {
  const [items, problem] = [h(".fields"), problemAt()];
  const fixed = schema.prefixItems ?? [];
  let inputs = [];
  let made = 0;

  function add(initial) {
    const itemPlace = { ...inside(place, `${place.label} ${++made}`, initial), isRequired: true };
    const input = inputFor(fixed[inputs.length] ?? schema.items, { ...itemPlace, hasValues: initial !== undefined });
    const remove = button("Remove", () => {
      inputs = inputs.filter((each) => each !== input);
      row.remove();
      changed(adder);
    });
    remove.ariaLabel = `Remove ${itemPlace.label}`;
    const row = h(".item", input.element, inputs.length >= fixed.length && remove);
    inputs.push(input);
    items.append(row);
    return row;
  }

  function changed(focused) {
    focused?.focus();
    items.dispatchEvent(new Event("input", { bubbles: true }));
  }

  const adder = button(`Add to ${place.label}`, () => changed(add().querySelector("input, select, textarea")));
  for (const each of place.initial ?? (place.isRequired ? fixed.map(() => undefined) : [])) add(each);
  const mayGrow = !(schema.maxItems <= inputs.length && fixed.length);
  const isGiven = () => inputs.length > 0 || place.isRequired || place.initial != null;
  const numbered = () => inputs.map((input, index) => [`[${index}]`, input]);
  return {
    element: group(place.label, schema, items, mayGrow && h(".row", adder), problem),
    read: () => (isGiven() ? Promise.all(inputs.map((input) => input.read())) : undefined),
    blame: (path, reason) => blameOne(numbered(), path, reason) || problem.blame(path, reason),
  };
}

function unionInput({ variants, description }, place) {
  const nameOf = (each, index) => each.title ?? each.typeName ?? each.types[0] ?? `Kind ${index + 1}`;
  const first = Math.max(
    variants.findIndex((each) => place.initial != null && fits(each, place.initial)),
    0,
  );
  const [body, made] = [h("div"), []];
  const names = variants.map((each, index) => [String(index), nameOf(each, index)]);
  const chooser = select(names, String(first), { onchange: show });
  function show() {
    const index = Number(chooser.value);
    const { types, title, ...variant } = variants[index];
    const initial = index === first ? place.initial : undefined;
    made[index] ??= inputFor({ ...variant, type: types }, { ...place, initial, isBare: true });
    fill(body, made[index].element);
  }
  show();
  return {
    element: h(".fields", field(`${place.label}, as`, chooser, description), body),
    read: () => made[chooser.value].read(),
    blame: (path, reason) => made[chooser.value].blame(path, reason),
  };
}

/** Where values were given, such as a call's arguments, a field that they leave out does not get its default. */
function inside({ root, depth, initial: outer }, label, initial) {
  return { root, depth: depth + 1, label, initial, hasValues: outer != null };
}

function group(label, { description }, ...content) {
  return h("fieldset.group", h("legend", label), description && h("small", description), content);
}

function blameOne(inputs, path, reason) {
  const isOf = (name) => path.startsWith(name) && /^($|\.|\[)/.test(path.slice(name.length));
  const [name, input] = inputs.find(([name]) => isOf(name)) ?? [];
  return input?.blame(path.slice(name.length).replace(/^\./, ""), reason);
}

function problemAt(control) {
  const element = h("p.problem.field-problem", { id: `problem-${newId()}`, role: "alert" });
  control?.setAttribute("aria-describedby", element.id);
  function show(text) {
    fill(element, text);
    if (control) control.ariaInvalid = Boolean(text);
    return true;
  }
  const blame = (path, reason) => show([element.textContent, path && `${path}:`, reason].filter(Boolean).join(" "));
  return Object.assign(element, { control, show, blame });
}
