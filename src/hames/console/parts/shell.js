// What is around every page: the navigation, the inbox's count, the theme and the keyboard's shortcuts.

import { api, session } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { keepFresh } from "../lib/live.js";
import { go, link } from "../lib/routes.js";
import { closeButton, dialog } from "./controls.js";
import { icon } from "./icons.js";

const STORED_THEME = "hames.theme";
const PAGE_KEYS = [
  ["/", "Filter"],
  ["j k", "Next and previous row or step"],
  ["[ ]", "Previous and next frame"],
];

export function createShell(sections) {
  const main = h("main", { tabindex: -1 });
  const badge = h("span.badge");
  const stale = h(".stale", { role: "status" });
  const links = Object.entries(sections).map(([name, { title }]) =>
    h("a", { href: link(name), "data-section": name }, icon(name), title, name === "inbox" && badge),
  );
  const account = h(
    ".account",
    h("span.who", h("strong", session.me.user), h("small", session.me.tenant)),
    iconButton("keys", "Keyboard shortcuts", () => showShortcuts(sections)),
    iconButton("theme", "Switch between light and dark", switchTheme),
    iconButton("leave", "Sign out", session.end),
  );
  addEventListener("freshness", ({ detail }) => fill(stale, detail && `Not up to date. ${detail}`));
  listenForKeys(sections, main);
  countInbox(badge);
  return {
    element: h(".shell", h("aside", brand(), h("nav", { "aria-label": "Sections" }, links), account), main, stale),
    leaveFor(section) {
      for (const each of links) each.ariaCurrent = each.dataset.section === section ? "page" : null;
      main.ariaBusy = true;
    },
    show(page) {
      fill(main, page).ariaBusy = false;
      links.find((each) => each.ariaCurrent)?.scrollIntoView({ block: "nearest", inline: "center" });
      scrollTo(0, 0);
      (main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
    },
  };
}

export const brand = () => h("a.brand", { href: "#/runs" }, h("img", { src: "console/logo.svg", alt: "" }), "Hames");

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(STORED_THEME) ?? "";
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(STORED_THEME) ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem(STORED_THEME);
  else localStorage.setItem(STORED_THEME, next);
  applyTheme();
}

function iconButton(name, label, onclick) {
  return h("button.plain", { "aria-label": label, title: label, "data-icon": name, onclick }, icon(name));
}

async function countInbox(badge) {
  const recount = await keepFresh(new AbortController().signal, 5000, async () => {
    const { items, next } = await api.get("waits");
    const open = items.filter((wait) => wait.may_answer).length;
    fill(badge, open > 0 && `${open}${next ? "+" : ""}`);
  });
  addEventListener("answered", recount);
}

/** A page offers a shortcut by putting `data-key` on a control. */
function listenForKeys(sections, main) {
  let previous;
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    const isTyping = target.closest("input:not([type=range], [type=checkbox]), textarea, select, dialog");
    if (isTyping || event.metaKey || event.ctrlKey !== event.altKey) return;
    const section = previous === "g" && Object.keys(sections).find((name) => sections[name].key === key);
    const control = [...main.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
    previous = key;
    if (section) go(section);
    else if (key === "?") showShortcuts(sections);
    else if (control?.matches("input")) control.focus();
    else if (control) control.click();
    else if (key === "j" || key === "k") moveAmongRows(main, key === "j" ? 1 : -1);
    else return;
    event.preventDefault();
  });
}

function moveAmongRows(main, by) {
  const rows = [...main.querySelectorAll(".row-link")];
  rows[Math.max(rows.indexOf(document.activeElement) + by, 0)]?.focus();
}

function showShortcuts(sections) {
  const keys = [...Object.values(sections).map(({ key, title }) => [`g ${key}`, title]), ...PAGE_KEYS];
  const entry = ([pressed, does]) => [
    h(
      "dt",
      pressed.split(" ").map((key) => h("kbd", key)),
    ),
    h("dd", does),
  ];
  dialog("Keyboard shortcuts", h("dl.shortcuts", keys.map(entry)), h(".row.end", closeButton("Close")));
}
