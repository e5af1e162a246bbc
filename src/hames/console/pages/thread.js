// One thread: what was said, the runs that are its turns, and its workspace.

import { api } from "../lib/api.js";
import { h, keyed } from "../lib/dom.js";
import { time, usd } from "../lib/format.js";
import { link } from "../lib/routes.js";
import { empty, page, rowLink, status, table, tag } from "../parts/layout.js";
import { createList, firstMatches, searchFilter } from "../parts/list.js";
import { text } from "../parts/values.js";
import { workspaceFile } from "../parts/workspace.js";

const PAGE_SIZE = 1000;
const LISTS = { messages, turns, files };
const TITLES = { messages: "Messages", turns: "Turns", files: "Files" };

export async function threadPage(route) {
  const { name: thread, query, signal } = route;
  if (!thread) return empty("This address names no thread", h("a", { href: link("chat") }, "Go to the conversations"));
  const chosen = Object.hasOwn(LISTS, query.view ?? "") ? query.view : "messages";
  const path = (...rest) => ["threads", thread, ...rest].map(encodeURIComponent).join("/");
  const [list, { items }] = await Promise.all([
    createList(route, LISTS[chosen](thread, path, signal)),
    api.get("runs", { thread, limit: 1 }, signal),
  ]);
  const [latest] = items;
  const tab = ([view, title]) =>
    h("a", { href: link("threads", thread, { view }), "aria-current": view === chosen && "page" }, title);
  const aside = [
    latest && h("a", { href: link("memory", latest.user) }, `What is remembered about ${latest.user}`),
    latest?.kind === "agent" && h("a.button", { href: link("chat", latest.name, { thread }) }, "Open in chat"),
    h("nav.tabs", { "aria-label": "Views" }, Object.entries(TITLES).map(tab)),
  ];
  return page(`Thread ${thread}`, aside, list.element);
}

function messages(_, path, signal) {
  const said = ({ role, name, at, content }) =>
    h(".message", { "data-role": role }, h(".role", role, tag(name), at && time(at)), text(content));
  const known = []; // A thread only grows, so each refresh asks only for what is new.
  async function load({ q }, wanted) {
    const needed = q?.trim() ? Infinity : wanted + 1 - known.length;
    const query = { cursor: known.length - 1, limit: Math.min(needed, PAGE_SIZE) };
    if (needed > 0)
      for (const each of (await api.list(path("messages"), query, signal, needed)).items) known.push(each);
    const { items, hasMore } = firstMatches(known, q, wanted, (each) => each.content);
    return { items, hasMore };
  }
  return { load, filters: [searchFilter("What was said")], view: stack(said, "No messages"), everyMs: 5000 };
}

function turns(thread, _, signal) {
  const columns = [
    ["Status", (run) => status(run.status), "narrow"],
    ["Turn", (run) => [rowLink(link("runs", run.id), run.name), h("small.clipped", summaryOf(run))], "main"],
    ["User", (run) => run.user, "wide"],
    ["Cost", (run) => usd(run.usage.usd), "number wide"],
    ["Started", (run) => time(run.created_at), "number"],
  ];
  async function load({ q }, wanted) {
    if (!q?.trim()) return api.list("runs", { thread }, signal, wanted);
    const { items } = await api.list("runs", { thread, limit: 500 }, signal);
    return firstMatches(items, q, wanted, (run) => [run.id, run.name, run.status, run.user, summaryOf(run)].join(" "));
  }
  return { load, filters: [searchFilter("Reply, status or id")], view: table(columns, empty("No turns")) };
}

const summaryOf = (run) => run.error?.message ?? (typeof run.output === "string" ? run.output : run.id);

function files(_, path, signal) {
  async function load({ q }, wanted) {
    const { files: found } = await api.get(path("files"), {}, signal);
    // An upload that no run has taken yet can be read only through its thread.
    const entries = Object.entries(found).map(([name, file]) => [
      name,
      { ...file, route: path("files", ...name.split("/")) },
    ]);
    return firstMatches(entries, q, wanted, ([name]) => name);
  }
  return { load, filters: [searchFilter("Path")], view: stack(workspaceFile, "No files") };
}

function stack(render, whenEmpty) {
  const element = h(".card");
  const show = keyed(element, (item) => (item ? render(item) : empty(whenEmpty)));
  return { element, show: (items) => show(items.length ? items : [null]) };
}
