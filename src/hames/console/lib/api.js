// The public HTTP API. Paths are relative to the page, so a proxy may serve it all under a prefix.

import { parseJson } from "./json.js";
import { queryString } from "./routes.js";

const STORED_KEY = "hames.key";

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
  get: (path, query, signal) => request(path, query, { signal }).then(json),
  post: (path, body, query) => send(path, query, JSON.stringify(body), "application/json"),
  upload: (file) => send("files", { name: file.name }, file, file.type || "application/octet-stream"),
  download: (file) => request(`files/${encodeURIComponent(file.file)}`).then((response) => response.blob()),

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

const json = async (response) => parseJson(await response.text());

function send(path, query, body, type) {
  return request(path, query, { method: "POST", body, headers: { "Content-Type": type } }).then(json);
}

async function request(path, query, options = {}) {
  const headers = { ...options.headers, Authorization: `Bearer ${encodeURIComponent(session.key)}` };
  const response = await fetch(`v1/${path}${queryString(query)}`, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (session.me) location.reload();
    throw new Error("This key is unknown, or has been revoked.");
  }
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered ${response.status}.`);
}
