// Keeps pages fresh. A hidden tab asks for nothing, since a browser has few connections for all its tabs.

import { api } from "./api.js";

const LEAST_PAUSE_MS = 200;
const LONGEST_PAUSE_MS = 5000;
const RECONNECT_MS = 2000;
const SLOW_MS = 5000;

const problems = new Map(); // Why each refresh that is behind is so.

/** Calls `refresh` now and every so often, one call at a time. Gives a function that asks for one sooner. */
export async function keepFresh(signal, everyMs, refresh) {
  let wanted = new AbortController();
  await refresh();
  (async () => {
    let tookMs = 0;
    while (!signal.aborted) {
      // The server that answers also advances runs, so what is slow to answer is asked less often.
      await pause(Math.min(Math.max(LEAST_PAUSE_MS, 3 * tookMs), LONGEST_PAUSE_MS), signal);
      await pause(everyMs, signal, wanted.signal);
      await untilVisible();
      wanted = new AbortController();
      const startedAt = performance.now();
      if (!signal.aborted) await watched(refresh, signal);
      tookMs = performance.now() - startedAt;
    }
    report(refresh);
  })();
  return () => wanted.abort();
}

/** Hands a run's new events and live output to `handle`, for as long as `isActive()`. */
export async function follow(id, cursor, signal, isActive, handle) {
  const drafts = new Set();
  while (!signal.aborted) {
    await untilVisible();
    // A new stream begins each text again, and after a crash with another draft.
    const abandoned = [...drafts];
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    try {
      for await (const event of isActive() ? api.stream(id, cursor, AbortSignal.any([signal, hidden.signal])) : []) {
        cursor = event.seq ?? cursor;
        for (const path of abandoned.splice(0)) handle({ kind: "restart", path });
        if (event.kind === "token") drafts.add(event.path);
        handle(event);
      }
    } catch {
      // The page also polls, and that reports a server that is away.
    }
    hidden.abort();
    await pause(RECONNECT_MS, signal);
  }
}

export const isEnded = (run) => ["succeeded", "failed", "cancelled"].includes(run.status);

/** Calls `ask` until the server answers it, if only with a refusal. `onAway` gets each failure before that. */
export async function untilAnswered(ask, signal, onAway) {
  for (;;) {
    try {
      return await ask();
    } catch (error) {
      if (!error.isUnsure || signal.aborted) throw error;
      onAway(error);
      await pause(RECONNECT_MS, signal);
    }
  }
}

async function watched(refresh, signal) {
  const slow = setTimeout(() => report(refresh, "The server is slow to answer."), SLOW_MS);
  await refresh().then(
    () => report(refresh),
    (error) => report(refresh, !signal.aborted && error.message),
  );
  clearTimeout(slow);
}

function report(refresh, problem) {
  if (problem) problems.set(refresh, problem);
  else problems.delete(refresh);
  dispatchEvent(new CustomEvent("freshness", { detail: [...problems.values()][0] }));
}

function pause(ms, ...signals) {
  const over = new AbortController();
  return new Promise((resolve) => {
    setTimeout(resolve, signals.some((signal) => signal.aborted) ? 0 : ms);
    for (const signal of signals) signal.addEventListener("abort", resolve, { signal: over.signal });
  }).then(() => over.abort());
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
