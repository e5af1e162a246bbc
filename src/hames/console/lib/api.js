// The public HTTP API. Paths are relative to the page, so a proxy may serve it all under a prefix.

import { parseJson } from "./json.js";
import { queryString } from "./routes.js";

const STORED_KEY = "hames.key";
const LONGEST_PAGE = 500;
const READ_WITHIN_MS = 20_000;
const CHANGE_WITHIN_MS = 15_000;

/** `isUnsure` says that the server may have done what was asked. `code` and `violations` are those of its refusal. */
export class ApiError extends Error {
  constructor(message, { status, code, violations } = {}) {
    super(message);
    Object.assign(this, { status, code, violations, isUnsure: !status || status >= 500 });
  }
}

const tabs = new BroadcastChannel(STORED_KEY);

/** A tab keeps the key that it began with, whatever other tabs do. A new tab begins with the latest. */
export const session = {
  me: null,
  key: sessionStorage.getItem(STORED_KEY) ?? localStorage.getItem(STORED_KEY),

  /** The key is kept only once the server has accepted it. */
  async begin(key) {
    const me = await request("me", {}, { key }, READ_WITHIN_MS).then(json);
    if (key !== session.key) localStorage.setItem(STORED_KEY, key);
    sessionStorage.setItem(STORED_KEY, key);
    Object.assign(session, { me, key });
  },

  /** Signs out every tab that has this key. */
  end() {
    tabs.postMessage(session.key);
    forgetKey();
  },
};
tabs.onmessage = ({ data }) => data === session.key && forgetKey();

function forgetKey() {
  if (localStorage.getItem(STORED_KEY) === session.key) localStorage.removeItem(STORED_KEY);
  sessionStorage.clear();
  sessionStorage.setItem(STORED_KEY, ""); // Otherwise the tab would go on as whoever signed in last.
  location.reload();
}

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

  /** The items of every page, or of as many as it takes to have `wanted`, with the last page's other fields. */
  async list(path, query, signal, wanted = Infinity) {
    let page = { next: query?.cursor };
    let items = [];
    do {
      const limit = query?.limit ?? (wanted === Infinity ? null : Math.min(wanted - items.length, LONGEST_PAGE));
      page = await api.get(path, { ...query, limit, cursor: page.next }, signal);
      items = items.concat(page.items);
    } while (page.next && items.length < wanted);
    return { ...page, items, hasMore: Boolean(page.next) };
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

async function request(path, query, { key = session.key, ...options } = {}, withinMs = null) {
  const headers = { ...options.headers, Authorization: `Bearer ${encodeURIComponent(key)}` };
  const signal = AbortSignal.any([options.signal, withinMs && AbortSignal.timeout(withinMs)].filter(Boolean));
  const response = await fetch(`v1/${path}${queryString(query)}`, { ...options, headers, signal }).catch(unanswered);
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) {
    if (session.me && key === session.key) location.reload();
    throw new ApiError("This key is unknown, or has been revoked.", { status });
  }
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(problem.detail ?? `The server answered ${status}.`, { ...problem, status });
}

function unanswered(error) {
  throw error.name === "AbortError" ? error : new ApiError("The server does not answer.");
}
