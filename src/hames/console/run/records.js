// Loads the contents behind a run's timeline. An event never changes, so a live page asks for each only once.

import { api, runPath } from "../lib/api.js";
import { isOutcome, PRESENT } from "./trace.js";

const MOST_KEPT = 200;

export function createRecords(id, signal) {
  const kept = new Map();

  function once(key, load) {
    if (!kept.has(key)) {
      if (kept.size >= MOST_KEPT) kept.delete(kept.keys().next().value);
      kept.set(key, load());
      kept.get(key).catch(() => kept.delete(key));
    }
    return kept.get(key);
  }

  const event = (seq) => once(seq, async () => (await api.event(id, seq, signal)).data);

  function inFlight({ path, offset }) {
    return once(`${offset} ${path}`, async () => {
      const { items } = await api.get(runPath(id, "in-flight"), { path }, signal);
      return { request: items.find((read) => read.path === path)?.request };
    });
  }

  return {
    event,

    /** The span's latest outcome by then, with the request that led to it, which an earlier event may hold. */
    async step(span, seq) {
      const events = span.eventsUpTo(seq);
      const asked = events.findLast((each) => each.type && !isOutcome(each));
      const outcome = events.slice(-1).find(isOutcome);
      const load = (each) => (each.seq === PRESENT ? inFlight(each) : event(each.seq));
      const loaded = await Promise.all([asked, outcome].filter(Boolean).map(load));
      return Object.assign({}, ...loaded, { type: span.type, endSeq: outcome?.seq });
    },

    /** The workspace's files. `change` is the latest event that may have changed them. */
    files: (change) => once(`files ${change.seq}`, async () => (await api.get(runPath(id, "files"), {}, signal)).files),
  };
}
