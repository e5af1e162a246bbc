// Keeps pages fresh. A hidden tab asks for nothing, since a browser has few connections for all its tabs.

import { api } from "./api.js";

const LEAST_PAUSE_MS = 200;
const LONGEST_PAUSE_MS = 5000;
const RECONNECT_MS = 2000;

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
      if (!signal.aborted)
        await refresh().then(
          () => report(),
          (error) => signal.aborted || report(error),
        );
      tookMs = performance.now() - startedAt;
    }
  })();
  return () => wanted.abort();
}

/** Hands a run's new events and live output to `handle`, for as long as `isActive()`. */
export async function follow(id, cursor, signal, isActive, handle) {
  while (!signal.aborted) {
    await untilVisible();
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    try {
      for await (const event of isActive() ? api.stream(id, cursor, AbortSignal.any([signal, hidden.signal])) : []) {
        cursor = event.seq ?? cursor;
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

function report(error) {
  dispatchEvent(new CustomEvent("freshness", { detail: error?.message }));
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
