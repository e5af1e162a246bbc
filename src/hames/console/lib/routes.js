// Addresses are `#/section/name?query`, so every view has a link of its own.

export function currentRoute() {
  const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [section, name] = path.split("/");
  const query = Object.fromEntries(new URLSearchParams(search));
  return { section: section || "runs", name: name && decoded(name), query };
}

export function link(section, name, query) {
  return `#/${section}${name ? `/${encodeURIComponent(name)}` : ""}${queryString(query)}`;
}

export function go(section, name, query) {
  location.hash = link(section, name, query);
}

/** Keeps the page's state in its address, without showing the page anew. */
export function remember(query) {
  const { section, name } = currentRoute();
  history.replaceState(history.state, "", link(section, name, query));
}

export function queryString(query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const given = pairs.filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
