// Signs in, and shows the page that the address names. A page is `async ({ name, query, signal }) => element`;
// its signal aborts when the user leaves it.

import { api, session } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { refreshTimes } from "./lib/format.js";
import { untilAnswered } from "./lib/live.js";
import { currentRoute } from "./lib/routes.js";
import { signInPage } from "./pages/sign-in.js";
import { closeButton, dialog } from "./parts/controls.js";
import { empty } from "./parts/layout.js";
import { applyTheme, createShell } from "./parts/shell.js";

const RELOADED = "hames.reloaded";

// A page's code is fetched when it is first shown, so that a link to a run loads no other page.
const lazy = (file, name) => async (route) => (await load(file))[name](route);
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
  const linked = takeKeyFromAddress();
  const linkProblem = linked && (await signIn(linked));
  const problem = !session.me && session.key && (await signIn(session.key));
  if (!session.me) {
    document.body.replaceChildren(signInPage(linkProblem || problem));
    return;
  }
  shell = createShell(Object.fromEntries(Object.entries(SECTIONS).filter(([, { key }]) => key)));
  document.body.replaceChildren(shell.element);
  setInterval(refreshTimes, 5000);
  if (linkProblem) sayLinkFailed(linkProblem);
  await showPage();
}

/** Gives the reason if the key is refused. */
async function signIn(key) {
  const onAway = (error) => shell || document.body.replaceChildren(h("main", away(error)));
  return untilAnswered(() => session.begin(key), new AbortController().signal, onAway).catch(({ message }) => message);
}

/** The link that `hames serve` prints holds a key, which must not stay in the address bar. */
function takeKeyFromAddress() {
  const key = location.hash.startsWith("#key=") && new URLSearchParams(location.hash.slice(1)).get("key");
  if (key) history.replaceState(null, "", "#/runs");
  return key;
}

function sayLinkFailed(problem) {
  const words = h("p", `${problem} You are still signed in as ${session.me.user}.`);
  dialog("The link's key was not used", words, h(".row.end", closeButton("Close")));
}

async function showPage() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const route = currentRoute();
  const place = history.state?.place;
  const section = Object.hasOwn(SECTIONS, route.section) ? SECTIONS[route.section] : null;
  document.title = [route.name, section?.title, session.me.user, "Hames"].filter(Boolean).join(" · ");
  shell.leaveFor(route.section);
  let page = empty("There is no such page", h("a", { href: "#/runs" }, "Go to the runs"));
  try {
    const onAway = (error) => shell.show(away(error));
    if (section) page = await untilAnswered(() => section.page({ ...route, signal }), signal, onAway);
  } catch (error) {
    page = empty("This page could not be shown", error.message);
  }
  if (!signal.aborted) shell.show(page, place);
}

/** A browser never fetches a module again once that has failed, so the page reloads when the server is back. */
async function load(file) {
  try {
    const module = await import(file);
    sessionStorage.removeItem(RELOADED);
    return module;
  } catch (error) {
    await api.get("me");
    if (sessionStorage.getItem(RELOADED)) throw error;
    sessionStorage.setItem(RELOADED, "yes");
    location.reload();
    return new Promise(() => {});
  }
}

const away = (error) => empty(error.message, "This page appears as soon as the server is back.");

addEventListener("hashchange", async () => {
  const linked = takeKeyFromAddress();
  const problem = linked && (await signIn(linked));
  if (linked && !problem) location.reload();
  else if (shell) showPage();
  else if (problem) document.body.replaceChildren(signInPage(problem));
  if (shell && problem) sayLinkFailed(problem);
});
start();
