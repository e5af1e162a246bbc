"""Short-lived keys for end users, which a back end mints so that no real key reaches a page.

A minted key stands for a request that its back end could make for that user, and is judged again at every use. So it
stops working when the key that minted it is revoked, or when its roles no longer grant anything.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import replace

from hames.clock import iso_time
from hames.errors import Forbidden, Unauthorized, UsageError
from hames.journal.values import JsonObject
from hames.runs.caller import LOCAL, Caller, end_user, key_holder
from hames.runtime.engine import Engine

PREFIX = "hames_user_"  # The id of a real key is never `user`.
DEFAULT_LIFE_S = 900
MAX_LIFE_S = 86400


async def mint_key(engine: Engine, by: Caller, user: str, roles: Sequence[str], life_s: float) -> JsonObject:
    """Returns {key, expires_at}. Only the key's hash is stored, and only until it expires."""
    if by.via is not None:
        raise Forbidden("a request that acts for an end user cannot mint keys")
    if not (isinstance(life_s, int | float) and 0 < life_s <= MAX_LIFE_S):
        raise UsageError(f"expires_in must be a number of seconds, above 0 and at most {MAX_LIFE_S:,}")
    by.require("users:act")
    end_user(engine.settings, user, roles, by.tenant)
    if not by.is_at_machine:
        by.acting_for(engine.settings, user, roles)
    text, now = PREFIX + secrets.token_hex(32), engine.host.clock.now()
    grant = {"tenant": by.tenant, "user": user, "roles": list(roles), "by_key": by.key}
    await engine.store.shared.put(_stored_as(text), grant, life_s)
    return {"key": text, "expires_at": iso_time(now + life_s)}


async def minted_caller(engine: Engine, text: str, request_id: str | None) -> Caller:
    settings = engine.settings
    if (grant := await engine.store.shared.get(_stored_as(text))) is None:
        raise Unauthorized("this minted key has expired, or was never valid; ask the back end for a new one")
    user, roles = grant["user"], grant["roles"]
    if grant["by_key"] is None:  # An application that embeds the runtime has no key of its own.
        return replace(end_user(settings, user, roles, grant["tenant"]), via=LOCAL.user, request_id=request_id)
    if (key := await engine.store.keys.with_id(grant["by_key"])) is None:
        raise Unauthorized("the key that minted this one has been revoked")
    return key_holder(settings, key, request_id).acting_for(settings, user, roles)


def _stored_as(text: str) -> str:
    return f"minted:{hashlib.sha256(text.encode()).hexdigest()}"
