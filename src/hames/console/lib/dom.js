// Builds elements. Text only ever becomes a text node, so nothing that a model, tool or user wrote can be markup.

// Controls and direction overrides could make an argument read as something else than what is approved.
const DECEPTIVE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

/** `h("a.button", { href, onclick }, ...children)`. Attributes are optional, and empty children are left out. */
export function h(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);
}

export function fill(element, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...kept.map((child) => (child instanceof Node ? child : visible(String(child)))));
  return element;
}

/**
 * Gives a function that shows items in `parent`. A known item keeps its element, with its focus and input, and
 * `update(element, item)` may bring that up to date.
 */
export function keyed(parent, render, identify = JSON.stringify, update = () => {}) {
  let shown = new Map();
  return (items) => {
    const next = new Map();
    for (const item of items) {
      const key = identify(item);
      if (shown.has(key)) update(shown.get(key), item);
      next.set(key, shown.get(key) ?? render(item));
    }
    for (const [key, element] of shown) if (!next.has(key)) element.remove();
    let place = parent.firstChild;
    for (const element of next.values()) {
      if (element === place) place = place.nextSibling;
      else parent.insertBefore(element, place);
    }
    shown = next;
  };
}

/** Gives a function that draws a value in `parent`, unless it is the one that is there. */
export function redrawn(parent, render) {
  let shown;
  return (value) => {
    const key = JSON.stringify(value);
    if (key !== shown) fill(parent, render(value));
    shown = key;
  };
}

let pointer;
for (const type of ["pointermove", "pointerdown"]) addEventListener(type, ({ x, y }) => (pointer = [x, y]), true);
addEventListener("keydown", () => (pointer = null), true);

/**
 * Makes a change, and scrolls so that what is under the pointer, or else has the focus, stays where it is. What has
 * `data-gives-way`, such as a button that asks for more above it, is let go.
 */
export function steadily(change) {
  const anchor = pointer ? document.elementFromPoint(...pointer) : document.activeElement;
  const before = anchor?.getBoundingClientRect();
  change();
  const mustStay = anchor?.checkVisibility() && !anchor.closest("[data-gives-way]");
  if (mustStay) scrollBy(0, anchor.getBoundingClientRect().top - before.top);
}

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

function visible(text) {
  return text.replace(DECEPTIVE, (char) => `‹U+${char.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`);
}
