"""Who asks, and what they may do. These are all the rules, for every front door.

- Someone at this machine who names no roles is trusted, and may do everything. A key with no role may do nothing.
- What belongs to another tenant does not exist. Nor does what belongs to another user, without `runs:read` or
  `runs:manage`. With the first alone it can be seen but not steered.
- Someone at this machine could read the store anyway, so they see all of a tenant whatever roles they name.
- `runs:approve` and `runs:resolve` reach only the runs that the caller sees, so users can confirm their own calls.
- A key that acts for an end user sees only what that user owns, whatever else it holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hames.definitions.settings import ADMIN, Settings
from hames.errors import Forbidden, UsageError
from hames.journal.events import BLOCKING_WAITS
from hames.journal.payloads import Authored
from hames.journal.values import JsonObject, require_label
from hames.permissions import EVERYTHING, allows
from hames.store.records import DEFAULT_TENANT
from hames.store.tables.keys import Key


@dataclass(frozen=True, slots=True)
class Caller:
    """The default is the person at this machine."""

    user: str = "local"
    tenant: str = DEFAULT_TENANT
    roles: tuple[str, ...] = ()
    permissions: tuple[str, ...] = (EVERYTHING,)
    is_at_machine: bool = True  # It is false for the holder of a key, and for an application's end user.
    key: str | None = None  # The id of the API key that the request came with.
    via: str | None = None  # The key's own user, if it acts for someone else.
    request_id: str | None = None

    @property
    def is_admin(self) -> bool:
        return ADMIN in self.roles

    @property
    def sees_all(self) -> bool:
        return self.is_at_machine or (self.via is None and (self.may("runs:read") or self.may("runs:manage")))

    @property
    def steers_all(self) -> bool:
        return self.via is None and self.may("runs:manage")

    def may(self, permission: str) -> bool:
        return allows(self.permissions, permission)

    def may_start(self, ref: str) -> bool:
        return self.may(_to_start(ref))

    def sees(self, owner: str) -> bool:
        return owner == self.user or self.sees_all

    def steers(self, owner: str) -> bool:
        return owner == self.user or self.steers_all

    def may_answer(self, owner: str, wait: JsonObject) -> bool:
        if wait["kind"] == "approval":
            return any(map(self.may, _to_approve(wait)))
        return self.may("runs:resolve") if wait["kind"] in BLOCKING_WAITS else self.steers(owner)

    def require(self, *one_of: str) -> None:
        if not any(map(self.may, one_of)):
            raise Forbidden(f"this needs the permission {' or '.join(one_of)}")

    def require_start(self, ref: str) -> None:
        if not self.may_start(ref):
            raise Forbidden(f"{self.user} lacks the permission {_to_start(ref)}")

    def require_approver(self, wait: JsonObject) -> None:
        self.require(*_to_approve(wait))

    def require_overview(self) -> None:
        if not self.sees_all:
            raise Forbidden("this needs the permission runs:read")

    def require_steering(self, owner: str) -> None:
        if not self.steers(owner):
            raise Forbidden("steering another user's work needs the permission runs:manage")

    def owner_of_synced(self, user_on_device: str) -> str:
        """A synced run belongs to the caller, unless their key may act for others."""
        return user_on_device if self.may("users:act") and self.via is None else self.user

    def acting_for(self, settings: Settings, user: str, roles: Sequence[str] | None) -> "Caller":
        """An application's end user, who has its key's roles or some of them."""
        self.require("users:act")
        if not self.is_admin and (foreign := set(roles or ()) - set(self.roles)):
            raise Forbidden(f"this key cannot lend the role {min(foreign)!r}, which it does not hold")
        user, lent = require_label(user, "a user's name"), self.roles if roles is None else tuple(roles)
        if not (permissions := settings.permissions_of(lent)):
            raise Forbidden("Hames-Roles names no role that grants anything")
        return replace(self, user=user, roles=lent, permissions=permissions, via=self.user)

    def authorship(self) -> Authored:
        """How the journal names who did something."""
        return {"by": self.user} if self.via is None else {"by": self.user, "via": self.via}

    def provenance(self) -> JsonObject:
        """What a run's start records about the request that made it."""
        return {"key": self.key, "request_id": self.request_id, **self.authorship()} if self.key else {}


LOCAL = Caller()


def local_caller(
    settings: Settings, user: str | None = None, roles: Sequence[str] | None = None, tenant: str | None = None
) -> Caller:
    """Someone at this machine. With `roles` left out they may do everything, and with an empty list nothing."""
    if isinstance(roles, str):
        raise UsageError(f"roles must be a list, such as [{roles!r}]")
    known = [ADMIN, *settings.roles]
    if strange := [role for role in roles or () if role not in known]:
        raise UsageError(f"unknown role {strange[0]!r}; hames.toml has: {', '.join(known)}")
    permissions = LOCAL.permissions if roles is None else settings.permissions_of(roles)
    return Caller(user or LOCAL.user, tenant or LOCAL.tenant, tuple(roles or ()), permissions)


def key_holder(settings: Settings, key: Key, request_id: str | None) -> Caller:
    if not (permissions := settings.permissions_of(key.roles)):
        raise Forbidden("this key has no role that grants anything")
    return Caller(
        key.user, key.tenant, tuple(key.roles), permissions, is_at_machine=False, key=key.id, request_id=request_id
    )


def end_user(settings: Settings, user: str, roles: Sequence[str], tenant: str) -> Caller:
    """A user whom an application has signed in. They have the rights of a key with these roles, and no more."""
    if not (permissions := settings.permissions_of(roles)):
        known = ", ".join([ADMIN, *settings.roles])
        raise Forbidden(f"{user} has no role that grants anything; roles is {list(roles)}, and hames.toml has: {known}")
    return Caller(user, tenant, tuple(roles), permissions, is_at_machine=False)


def _to_start(ref: str) -> str:
    return f"run:{ref.partition('@')[0]}"


def _to_approve(wait: JsonObject) -> list[str]:
    return ["runs:approve", *filter(None, [wait.get("permission")])]
