// The real clients of AG-UI and the AI SDK. Each line of input is the JSON of some code, and gets a line with its value.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const load = (name) => import(pathToFileURL(createRequire(`${process.argv[2]}/`).resolve(name)));
const [{ HttpAgent }, ai] = await Promise.all([load("@ag-ui/client"), load("ai")]);
const reply = console.log;
console.log = console.error = () => {}; // The clients log the failures that they also throw.
globalThis.warnings = [];
console.warn = (...said) => warnings.push(said.join(" "));

// What `useChat` wraps, with its state in plain fields.
class Chat extends ai.AbstractChat {
  constructor({ messages = [], ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
      snapshot: (value) => structuredClone(value),
    };
    super({ ...options, state });
  }
}

Object.assign(globalThis, {
  ai,
  newAgent: (url, key, threadId) => new HttpAgent({ url, threadId, headers: { Authorization: `Bearer ${key}` } }),
  newChat: (api, key, id, messages) =>
    new Chat({
      id,
      messages,
      transport: new ai.DefaultChatTransport({ api, headers: { Authorization: `Bearer ${key}` } }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    }),
  until: async (condition) => {
    while (!condition()) await new Promise((wake) => setTimeout(wake, 10));
  },
});
process.on("unhandledRejection", () => {}); // A killed server also fails reads that a client has given up.

const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  try {
    reply(JSON.stringify({ value: (await new AsyncFunction(JSON.parse(line))()) ?? null }));
  } catch (error) {
    reply(JSON.stringify({ error: String(error.stack) }));
  }
}
