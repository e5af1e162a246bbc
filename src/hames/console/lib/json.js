// JSON whose long integers, such as an account's number, keep every digit.

export function parseJson(text) {
  if (!JSON.rawJSON || !/[^.\d]\d{16}|^\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
}

export const isNested = (value) => typeof value === "object" && value !== null && !JSON.isRawJSON?.(value);

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
