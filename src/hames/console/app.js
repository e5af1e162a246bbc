// Signs in, and shows the page that the address names. A page is `async ({ name, query, signal }) => element`;
// its signal aborts when the user leaves it.

import { api, session } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { refreshTimes } from "./lib/format.js";
import { currentRoute } from "./lib/routes.js";
import { signInPage } from "./pages/sign-in.js";
import { empty } from "./parts/layout.js";
import { applyTheme, createShell } from "./parts/shell.js";

// A page's code is fetched when it is first shown, so that a link to a run loads no other page.
const lazy = (file, name) => async (route) => (await import(file))[name](route);
const [runPage, runsPage] = [lazy("./run/page.js", "runPage"), lazy("./pages/runs.js", "runsPage")];

const SECTIONS = {
  runs: { title: "Runs", key: "r", page: (route) => (route.name ? runPage(route) : runsPage(route)) },
  inbox: { title: "Inbox", key: "i", page: lazy("./pages/inbox.js", "inboxPage") },
  start: { title: "Start", key: "s", page: lazy("./pages/start.js", "startPage") },
  chat: { title: "Chat", key: "c", page: lazy("./pages/chat.js", "chatPage") },
  threads: { title: "Threads", page: lazy("./pages/thread.js", "threadPage") },
  memory: { title: "Memory", key: "m", page: lazy("./pages/memory.js", "memoryPage") },
  charts: { title: "Charts", key: "h", page: lazy("./pages/charts.js", "chartsPage") },
  tools: { title: "Tools", key: "t", page: lazy("./pages/tools.js", "toolsPage") },
  evals: { title: "Evals", key: "e", page: lazy("./pages/evals.js", "evalsPage") },
  rollouts: { title: "Rollouts", key: "o", page: lazy("./pages/rollouts.js", "rolloutsPage") },
};

let shell;
let visit = new AbortController();

async function start() {
  applyTheme();
  takeKeyFromAddress();
  try {
    if (session.key) session.me = await api.get("me");
  } catch (error) {
    document.body.replaceChildren(signInPage(error.message));
    return;
  }
  if (!session.me) {
    document.body.replaceChildren(signInPage());
    return;
  }
  shell = createShell(Object.fromEntries(Object.entries(SECTIONS).filter(([, { key }]) => key)));
  document.body.replaceChildren(shell.element);
  setInterval(refreshTimes, 5000);
  await showPage();
}

/** The link that `hames serve` prints holds a key, which must not stay in the address bar. */
function takeKeyFromAddress() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!location.hash.startsWith("#key=") || !key) return false;
  session.key = key;
  history.replaceState(null, "", "#/runs");
  return true;
}

async function showPage() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const route = currentRoute();
  const section = Object.hasOwn(SECTIONS, route.section) ? SECTIONS[route.section] : null;
  document.title = [route.name, section?.title, "Hames"].filter(Boolean).join(" · ");
  shell.leaveFor(route.section);
  let page = empty("There is no such page", h("a", { href: "#/runs" }, "Go to the runs"));
  try {
    if (section) page = await section.page({ ...route, signal });
  } catch (error) {
    page = empty("This page could not be shown", error.message);
  }
  if (!signal.aborted) shell.show(page);
}

addEventListener("hashchange", () => {
  if (takeKeyFromAddress()) location.reload();
  else if (shell) showPage();
});
start();
