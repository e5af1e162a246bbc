// What is around every page: the navigation, the inbox's count, the theme and the keyboard's shortcuts.

import { api, session } from "../lib/api.js";
import { fill, h, redrawn } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { keepFresh, untilAnswered } from "../lib/live.js";
import { go, link } from "../lib/routes.js";
import { closeButton, dialog } from "./controls.js";
import { icon } from "./icons.js";

const STORED_THEME = "hames.theme";
const PAGE_KEYS = [
  ["/", "Search"],
  ["j k", "Next and previous row, card or step"],
  ["Esc", "Leave a field"],
  ["[ ]", "Previous and next frame"],
];

export function createShell(sections) {
  const main = h("main", { tabindex: -1 });
  const badge = h("span.badge");
  const stale = h(".stale", { role: "status" });
  const showStale = redrawn(stale, (problem) => problem && `Not up to date. ${problem}`);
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
  addEventListener("freshness", ({ detail }) => showStale(detail ?? null));
  keepPlace(main);
  listenForKeys(sections, main);
  countInbox(badge);
  return {
    element: h(".shell", h("aside", brand(), h("nav", { "aria-label": "Sections" }, links), account), main, stale),
    leaveFor(section) {
      for (const each of links) each.ariaCurrent = each.dataset.section === section ? "page" : null;
      main.ariaBusy = true;
    },
    /** `place` is where the user was on this page when they left it. */
    show(page, place) {
      fill(main, page).ariaBusy = false;
      links.find((each) => each.ariaCurrent)?.scrollIntoView({ block: "nearest", inline: "center" });
      const left = [...main.querySelectorAll(".row-link")].find((each) => each.hash === place?.href);
      scrollTo(0, left ? scrollY + left.getBoundingClientRect().top - place.top : (place?.scrollY ?? 0));
      (left ?? main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
    },
  };
}

/** Notes the user's place in the history's entry. The row that they open marks it best, as new rows may come. */
function keepPlace(main) {
  const note = (more) => main.ariaBusy === "true" || history.replaceState({ place: { scrollY, ...more } }, "");
  history.scrollRestoration = "manual";
  addEventListener("scrollend", () => note());
  main.addEventListener("click", ({ target }) => {
    const row = target.closest(".row-link");
    if (target.closest("a")) note(row && { href: row.hash, top: row.getBoundingClientRect().top });
  });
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
  const { signal } = new AbortController();
  async function recount() {
    const { answerable, is_partial } = await api.get("inbox", { limit: 0 });
    fill(badge, answerable > 0 && `${count(answerable)}${is_partial ? "+" : ""}`);
  }
  addEventListener(
    "answered",
    await untilAnswered(
      () => keepFresh(signal, 5000, recount),
      signal,
      () => {},
    ),
  );
}

/** A page offers a shortcut by putting `data-key` on a control. */
function listenForKeys(sections, main) {
  let previous;
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    const isTyping = target.closest("input:not([type=range], [type=checkbox]), textarea, select, dialog");
    if (isTyping && key === "Escape" && !target.closest("dialog")) {
      event.preventDefault();
      (target.closest("[data-row]") ?? main).focus({ preventScroll: true });
    }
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
  const rows = [...main.querySelectorAll(".row-link, [data-row]")];
  const current = rows.findIndex((row) => (row.closest("tr") ?? row).contains(document.activeElement));
  rows[Math.max(current + by, 0)]?.focus();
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
