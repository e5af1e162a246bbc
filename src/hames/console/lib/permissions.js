// What the user's key may do, so that a page offers no button that can only fail. The server has the last word.

import { session } from "./api.js";

/** A grant may be a glob, such as `runs:*`. */
export function may(permission) {
  const asPattern = (grant) =>
    grant
      .replace(/[.+^${}()|\\[\]]/g, "\\$&")
      .replaceAll("*", ".*")
      .replaceAll("?", ".");
  return session.me.permissions.some((grant) => new RegExp(`^${asPattern(grant)}$`).test(permission));
}
