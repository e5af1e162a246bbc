// What charts, evals and rollouts share.

import { h } from "../lib/dom.js";
import { NONE, percent, plural } from "../lib/format.js";
import { meter, notice } from "./layout.js";

const dollars = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumFractionDigits: 6 });

/** To a millionth of a dollar, so that it can be checked against a price list. */
export const exactUsd = (value) => (value == null ? NONE : dollars.format(value));

/** The cost of a run. Runs with a call that had no price are not in that mean. */
export function meanCost({ usd, unpriced }) {
  if (usd == null) return unpriced ? "No price" : NONE;
  return [exactUsd(usd), unpriced > 0 && h("small", `without ${plural(unpriced, "unpriced run")}`)];
}

export const rateBar = (share, interval) => h(".rate", meter(share, interval), h("b", percent(share)));

/** The server's warnings start in lower case, as the command line prints them. */
export const warningNotice = (text) => notice("blocked", text[0].toUpperCase() + text.slice(1));
