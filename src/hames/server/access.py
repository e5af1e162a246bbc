"""Who may do what. Routes reach runs, threads and files only through `Access`, so the rules stand here alone.

- A key with no role may do nothing.
- What belongs to another tenant does not exist. Nor does what belongs to another user, without `runs:read` or
  `runs:manage`; with the first alone it can be seen and not steered.
- `runs:approve` and `runs:resolve` reach only the runs that the caller sees, so users can confirm their own calls.
- A key that acts for an end user sees only what that user owns, whatever else it holds.
"""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from hames.dispatch.control import require_label
from hames.dispatch.programs import Caller
from hames.dispatch.schedules import RUN_ID_PREFIX
from hames.errors import Forbidden, HamesError, NotFound, ToolError, UsageError
from hames.evals.fork import UNEDITED, ForkRequest
from hames.evals.results import newest_outside_evals
from hames.journal.blobs import Blob
from hames.journal.events import BLOCKING_WAITS
from hames.journal.values import Json, JsonObject
from hames.permissions import allows
from hames.runtime.catalog import Runnable
from hames.runtime.engine import ADMIN, Engine
from hames.runtime.recordings import fork
from hames.server.pressure import Pressure
from hames.store.blobs import compress_large
from hames.store.commits import PATIENCE_S
from hames.store.database import StoreUnavailable
from hames.store.keys import Key
from hames.store.owners import uploader
from hames.store.records import RunRecord
from hames.store.runs import RunFilter
from hames.sync.parcels import Parcel
from hames.sync.receiving import receive
from hames.telemetry.logs import current_request_id
from hames.tools.contract import ToolInfo

_DIGEST = re.compile(r"[0-9a-f]{64}")


class Unauthorized(HamesError):
    code = "unauthorized"


async def authenticate(
    engine: Engine, pressure: Pressure, key_text: str, for_user: str | None, lent_roles: Sequence[str] | None
) -> "Access":
    try:
        async with asyncio.timeout(PATIENCE_S):  # Reads from PostgreSQL wait until an outage is over.
            key = await engine.store.keys.find(key_text)
    except TimeoutError:
        raise StoreUnavailable("the store does not answer") from None
    if key is None:
        raise Unauthorized("this needs the header `Authorization: Bearer KEY`, with a key that is not revoked")
    caller = with_roles(engine, key.user, key.roles, key.tenant)
    if not caller.permissions:
        raise Forbidden("this key has no role that grants anything")
    access = Access(engine, pressure, key, key_text, caller)
    if for_user is not None:
        return access.acting_for(for_user, lent_roles)
    if lent_roles is not None:
        raise UsageError("the header Hames-Roles goes with Hames-User")
    return access


def with_roles(engine: Engine, user: str, roles: Sequence[str], tenant: str = "default") -> Caller:
    """Unlike for the person at this machine, no role means no permission."""
    return Caller(user, tenant, tuple(roles), engine.permissions_of(roles))


class Access:
    def __init__(self, engine: Engine, pressure: Pressure, key: Key, key_text: str, caller: Caller) -> None:
        self.caller = caller
        self.key_id = key.id
        self._engine = engine
        self._control = engine.control
        self._store = engine.store
        self._pressure = pressure
        self._key = key
        self._key_text = key_text
        self._acting = caller.via is not None

    def acting_for(self, user: str, roles: Sequence[str] | None) -> "Access":
        """The end user has the key's roles, or some of them."""
        self.require("users:act")
        if not self.is_admin and (foreign := set(roles or ()) - set(self._key.roles)):
            raise Forbidden(f"this key cannot lend the role {min(foreign)!r}, which it does not hold")
        lent = self._key.roles if roles is None else roles
        caller = with_roles(self._engine, require_label(user, "a user's name"), lent, self._key.tenant)
        if not caller.permissions:
            raise Forbidden("Hames-Roles names no role that grants anything")
        return Access(self._engine, self._pressure, self._key, self._key_text, replace(caller, via=self._key.user))

    async def is_revoked(self) -> bool:
        return await self._store.keys.find(self._key_text) is None

    def may(self, permission: str) -> bool:
        return allows(self.caller.permissions, permission)

    def require(self, permission: str) -> None:
        if not self.may(permission):
            raise Forbidden(f"this needs the permission {permission}")

    @property
    def is_admin(self) -> bool:
        return ADMIN in self.caller.roles

    @property
    def sees_all(self) -> bool:
        return not self._acting and (self.may("runs:read") or self.may("runs:manage"))

    def require_overview(self) -> None:
        if not self.sees_all:
            raise Forbidden("this needs the permission runs:read")

    # Looking

    async def startable(self) -> list[Runnable]:
        return [entry for entry in (await self._engine.catalog()).entries() if self.may(_to_start(entry.name))]

    async def definition(self, name: str) -> Runnable:
        self.require(_to_start(name))
        return (await self._engine.catalog()).find(name)

    async def tools(self) -> list[JsonObject]:
        rows = await (await self._engine.catalog()).services.tools.report()
        if self.sees_all:
            return rows
        # Why a tool is down may name its address.
        return [row | {"reason": None} for row in rows if not row.get("permission") or self.may(row["permission"])]

    async def tool(self, name: str) -> ToolInfo:
        """One that the caller may call directly."""
        self.require("tools:call")
        try:
            tool = (await self._engine.catalog()).services.tools.describe(name)
        except ToolError as error:
            raise NotFound(error.message, code=error.code) from None
        if tool.permission:
            self.require(tool.permission)
        return tool

    async def run(self, id: str) -> RunRecord:
        """The refusal is the same whether or not another user has such a run."""
        with suppress(NotFound):
            run = await self._control.find(self.caller.tenant, id)
            if self._sees(run.username):
                return run
        hint = "" if self.sees_all or self._acting else " of yours; to reach another user's, a key needs runs:read"
        raise NotFound(f"there is no run {id!r}{hint}")

    async def runs(self, limit: int, *, with_evals: bool = True, **wanted: Any) -> list[RunRecord]:
        """The newest that fit the fields of a `RunFilter`."""
        found = RunFilter(self.caller.tenant, **wanted)
        if not self.sees_all:
            if found.user not in (None, self.caller.user):
                return []
            found = replace(found, user=self.caller.user)
        runs = self._store.runs
        return await (runs.newest(found, limit) if with_evals else newest_outside_evals(runs, found, limit))

    async def file_type(self, digest: str) -> str:
        user = None if self.sees_all else self.caller.user
        if _DIGEST.fullmatch(digest) and (found := await self._store.owners.file_type(self._key.tenant, digest, user)):
            return found
        raise NotFound(f"there is no file {digest!r}")

    # Starting

    async def start(
        self, name: str, params: JsonObject, message: str | None, id: str | None = None, thread: str | None = None
    ) -> RunRecord:
        self.require(_to_start(name))
        await self._check_start(id, params)
        async with self._pressure.admit(self.caller.tenant, id):
            return await self._engine.start(
                name,
                params,
                message=message,
                id=id,
                thread=thread,
                caller=self.caller,
                context=self._provenance(),
            )

    async def call_tool(self, name: str, args: JsonObject, id: str | None) -> RunRecord:
        await self.tool(name)
        await self._check_start(id, args)
        async with self._pressure.admit(self.caller.tenant, id):
            return await self._engine.start_tool(name, args, caller=self.caller, id=id, context=self._provenance())

    async def upload(self, blob: Blob) -> None:
        await self._store.blobs.put(self.caller.tenant, uploader(self.caller.user), blob)

    def require_syncing(self) -> None:
        self.require("runs:sync")

    async def sync(self, parcel: Parcel) -> str:
        """The run belongs to the key's user, unless the key may act for others."""
        self.require_syncing()
        owner = parcel.run.username if self.may("users:act") and not self._acting else self.caller.user
        parcel = replace(parcel, blobs=await compress_large(parcel.blobs))
        return await receive(self._store, parcel, tenant=self.caller.tenant, owner=owner, sender=self._key.user)

    # Steering a run that `run` gave

    async def signal(self, run: RunRecord, name: str, data: Json) -> None:
        self.require_steering(run.username)
        await self._require_files(data)
        await self._control.signal(run, name, data, self.caller)

    async def cancel(self, run: RunRecord, force: bool) -> None:
        self.require_steering(run.username)
        await self._control.cancel(run, self.caller, force=force)

    async def retry(self, run: RunRecord) -> None:
        self.require_steering(run.username)
        await self._control.retry(run, self.caller)

    async def fork(self, run: RunRecord, asked: ForkRequest) -> RunRecord:
        """To say what a step gave, or that an effect may happen again, is to resolve it."""
        self.require_steering(run.username)
        if run.kind == "tool":
            await self.tool(run.name)
        if asked.redo_effects or asked.output is not UNEDITED:
            self.require("runs:resolve")
        await self._check_start(asked.id, {"output": asked.output})
        async with self._pressure.admit(self.caller.tenant, asked.id):
            return await fork(self._engine, run, asked, self.caller)

    async def approve(self, run: RunRecord, wait: str, approved: bool, comment: str | None) -> None:
        found = await self._control.find_wait(run, ("approval",), wait)
        if not self.may_answer(run, found):
            either = " or ".join(filter(None, ["runs:approve", found.get("permission")]))
            raise Forbidden(f"this needs the permission {either}")
        # By its id: a path may name a later approval by now, with another permission.
        await self._control.approve(run, found["id"], approved, self.caller, comment)

    async def resolve(
        self, run: RunRecord, wait: str, resolution: Literal["done", "retry", "fail"], output: Json
    ) -> str | None:
        self.require("runs:resolve")
        await self._require_files(output)
        return await self._control.resolve(run, wait, resolution, self.caller, output)

    def may_answer(self, run: RunRecord, wait: JsonObject) -> bool:
        if wait["kind"] == "approval":
            return self.may("runs:approve") or (bool(wait.get("permission")) and self.may(wait["permission"]))
        return self.may("runs:resolve") if wait["kind"] in BLOCKING_WAITS else self._steers(run.username)

    def require_steering(self, owner: str) -> None:
        if not self._steers(owner):
            raise Forbidden("steering another user's work needs the permission runs:manage")

    def _sees(self, owner: str) -> bool:
        return owner == self.caller.user or self.sees_all

    def _steers(self, owner: str) -> bool:
        return owner == self.caller.user or (not self._acting and self.may("runs:manage"))

    def _provenance(self) -> JsonObject:
        return {"key": self._key.id, "request_id": current_request_id.get(), **self.caller.authorship()}

    async def _check_start(self, id: str | None, params: JsonObject) -> None:
        if id is not None and require_label(id, "a run's id").startswith(RUN_ID_PREFIX):
            raise UsageError(f"ids that start with {RUN_ID_PREFIX!r} are kept for scheduled runs")
        await self._require_files(params)

    async def _require_files(self, value: Json) -> None:
        """A run reads any file of its tenant that it is handed, so callers may hand it only their own."""
        for digest in set(_named_files(value)):
            await self.file_type(digest)


def _to_start(name: str) -> str:
    return f"run:{name.partition('@')[0]}"


def _named_files(value: Json) -> Iterator[str]:
    unseen = [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, dict):
            if isinstance(digest := item.get("file"), str) and _DIGEST.fullmatch(digest):
                yield digest
            unseen += item.values()
        elif isinstance(item, list):
            unseen += item
