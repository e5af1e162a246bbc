// Reads the JSON Schemas that pydantic and people write, as far as a form needs them. The server has the last word.

import { isNested } from "./json.js";

const SCALARS = ["string", "number", "integer", "boolean"];
const FILE_FIELDS = ["file", "name", "content_type", "size"];
const MOST_HOPS = 20;

/**
 * One plain schema, with references and `allOf` merged in. `types` lists its types but null, `isNullable` says whether
 * null fits, and `variants` holds the choices of a union that one input cannot take.
 */
export function flatten(schema, root, hops = 0) {
  if (!isNested(schema) || hops > MOST_HOPS) return { types: [] };
  const { $ref, allOf = [], anyOf, oneOf, type, ...own } = schema;
  const inner = (each) => flatten(each, root, hops + 1);
  // The title of a referenced schema is that of its class, which makes a poor label for a field.
  const named = ({ title, ...rest }) => ({ ...rest, typeName: title ?? rest.typeName });
  const parts = [...($ref ? [resolve($ref, root)] : []), ...allOf].map(inner).map(named);
  if (!own.properties && (anyOf ?? oneOf)) parts.push(union((anyOf ?? oneOf).map(inner)));
  const listed = [type ?? []].flat();
  if (listed.length) own.types = listed.filter((each) => each !== "null");
  if (listed.includes("null")) Object.assign(own, { isNullable: true, isOnlyNull: listed.length === 1 });
  if ("const" in own) own.enum = [own.const];
  return [...parts, own].reduce(merge, { types: [] });
}

/** A field may be required and not described. */
export function fieldsOf({ properties = {}, required = [] }) {
  const undescribed = required.filter((name) => !Object.hasOwn(properties, name));
  return { ...properties, ...Object.fromEntries(undescribed.map((name) => [name, {}])) };
}

export const isDescribed = (schema) => Object.keys(fieldsOf(flatten(schema, schema))).length > 0;

export const isFileSchema = ({ required = [] }) => FILE_FIELDS.every((name) => required.includes(name));

/** Whether a value is of this variant of a union, going by its type and by fields such as `kind: "cat"`. */
export function fits(variant, value) {
  const type = Array.isArray(value) ? "array" : JSON.isRawJSON?.(value) ? "number" : typeof value;
  const hasType = !variant.types.length || variant.types.some((each) => each.replace("integer", "number") === type);
  const agrees = ([name, field]) => field.const === undefined || field.const === value?.[name];
  const hasFields = (variant.required ?? []).every((name) => value?.[name] !== undefined);
  return hasType && hasFields && Object.entries(variant.properties ?? {}).every(agrees);
}

/** What is wrong with a text or a number. Inside a union, the server could only say that no variant fits. */
export function mistakeIn(value, schema) {
  if (typeof value === "string") {
    const { length } = [...value];
    if (length < schema.minLength) return `Give at least ${schema.minLength} characters.`;
    if (length > schema.maxLength) return `Give at most ${schema.maxLength} characters.`;
    return matches(schema.pattern, value) ? null : `This must match the pattern ${schema.pattern}`;
  }
  if (typeof value !== "number") return null;
  if (value < schema.minimum) return `Give ${schema.minimum} or more.`;
  if (value > schema.maximum) return `Give ${schema.maximum} or less.`;
  if (value <= schema.exclusiveMinimum) return `Give more than ${schema.exclusiveMinimum}.`;
  return value >= schema.exclusiveMaximum ? `Give less than ${schema.exclusiveMaximum}.` : null;
}

function matches(pattern, text) {
  try {
    return new RegExp(pattern ?? "", "u").test(text);
  } catch {
    return true; // JavaScript cannot read every pattern that the server can.
  }
}

function resolve(reference, root) {
  const keys = reference.split("/").slice(1);
  return keys.reduce((target, key) => target?.[key.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}

function union(choices) {
  const variants = choices.filter((each) => !each.isOnlyNull);
  const isNullable = choices.some((each) => each.isNullable);
  if (variants.length === 1) return { ...variants[0], isNullable };
  if (variants.every((each) => each.enum)) return { enum: variants.flatMap((each) => each.enum), isNullable };
  const isPlain = ({ types, title }) => !title && types.length > 0 && types.every((type) => SCALARS.includes(type));
  if (variants.every(isPlain)) return { types: variants.flatMap((each) => each.types), isNullable };
  return { variants, isNullable };
}

function merge(one, other) {
  const merged = { ...one, ...other };
  if (!merged.types.length) merged.types = one.types;
  if (one.properties) merged.properties = { ...one.properties, ...other.properties };
  if (one.required) merged.required = [...one.required, ...(other.required ?? [])];
  return merged;
}
