// The public HTTP API. Paths are relative to the page, so a proxy may serve it all under a prefix.

import { parseJson } from "./json.js";
import { queryString } from "./routes.js";

const STORED_KEY = "hames.key";
const READ_WITHIN_MS = 30_000;
const CHANGE_WITHIN_MS = 15_000;

/** `isUnsure` says that the server may have done what was asked. `code` and `details` are those of its refusal. */
export class ApiError extends Error {
  constructor(message, { status, code, details } = {}) {
    super(message);
    Object.assign(this, { status, code, details, isUnsure: !status || status >= 500 });
  }
}

export const session = {
  me: null,
  get key() {
    return localStorage.getItem(STORED_KEY);
  },
  set key(text) {
    localStorage.setItem(STORED_KEY, text);
  },
  end() {
    localStorage.removeItem(STORED_KEY);
    location.reload();
  },
};

export const runPath = (id, ...rest) => ["runs", id, ...rest].map(encodeURIComponent).join("/");

export const api = {
  get: (path, query, signal) => request(path, query, { signal }, READ_WITHIN_MS).then(json),
  /** `intent` is the id under which a repeat does nothing, for a route that takes no `id` in its body. */
  post: (path, body, query, intent) => change("POST", path, body, query, intent),
  delete: (path, query) => change("DELETE", path, undefined, query),

  upload(file) {
    const headers = { "Content-Type": file.type || "application/octet-stream" };
    return request("files", { name: file.name }, { method: "POST", body: file, headers }).then(json);
  },

  /** A file that no run holds yet has a `route` of its own. */
  download: (file) => request(file.route ?? `files/${encodeURIComponent(file.file)}`).then((reply) => reply.blob()),

  /** The items of every page, or of as many as it takes to have `atLeast`. */
  async list(path, query, signal, atLeast = Infinity) {
    let items = [];
    let cursor = query?.cursor;
    do {
      const page = await api.get(path, { ...query, cursor }, signal);
      items = items.concat(page.items);
      cursor = page.next;
    } while (cursor && items.length < atLeast);
    return { items, hasMore: Boolean(cursor) };
  },

  async event(id, seq, signal) {
    return (await api.get(runPath(id, "journal"), { cursor: seq - 1, limit: 1 }, signal)).items[0];
  },

  /** A run's events and live output. `EventSource` cannot send a key. */
  async *stream(id, cursor, signal) {
    const response = await request(runPath(id, "events"), { cursor }, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = (unfinished + chunk.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) yield parseJson(line.slice(6));
    }
  },
};

const json = async (response) => parseJson(await response.text().catch(unanswered));

function change(method, path, body, query, intent) {
  const headers = { "Content-Type": "application/json", ...(intent && { "Idempotency-Key": intent }) };
  return request(path, query, { method, body: JSON.stringify(body), headers }, CHANGE_WITHIN_MS).then(json);
}

async function request(path, query, options = {}, withinMs = null) {
  const headers = { ...options.headers, Authorization: `Bearer ${encodeURIComponent(session.key)}` };
  const signal = AbortSignal.any([options.signal, withinMs && AbortSignal.timeout(withinMs)].filter(Boolean));
  const response = await fetch(`v1/${path}${queryString(query)}`, { ...options, headers, signal }).catch(unanswered);
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) {
    if (session.me) location.reload();
    throw new ApiError("This key is unknown, or has been revoked.", { status });
  }
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(problem.detail ?? `The server answered ${status}.`, { ...problem, status });
}

function unanswered(error) {
  throw error.name === "AbortError" ? error : new ApiError("The server does not answer.");
}
