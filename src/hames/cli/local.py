"""The client of the project's own store. This process is the worker of the runs that it follows."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from hames.cli.client import Resolution
from hames.cli.invocation import Invocation
from hames.dispatch.programs import Caller
from hames.dispatch.views import describe_event
from hames.errors import Forbidden, NotFound, ToolError
from hames.evals.fork import ForkRequest
from hames.journal.values import Json, JsonObject
from hames.kernel.run import EFFECT_GRACE_S
from hames.permissions import allows
from hames.runtime.engine import Engine
from hames.runtime.recordings import fork
from hames.store.records import RunRecord
from hames.store.runs import RunFilter

EVENTS_POLL_S = 0.1
EVENTS_PER_READ = 2000


@contextlib.asynccontextmanager
async def connect(call: Invocation, *, makes_store: bool) -> AsyncIterator["LocalClient"]:
    async with call.engine(makes_store=makes_store) as engine:
        try:
            yield LocalClient(engine, engine.caller(call.user, call.roles or None, call.tenant))
        finally:
            # Any other step can simply be taken again, but an effect that is cut off is left in doubt.
            in_flight = any(run.state.intents for run in engine.worker.active.values())
            engine.shutdown_grace_s = EFFECT_GRACE_S if in_flight else 0
            if in_flight:
                call.terminal.note(f"Waiting up to {EFFECT_GRACE_S:.0f} s for effects in flight; Ctrl-C stops at once.")


class LocalClient:
    def __init__(self, engine: Engine, caller: Caller) -> None:
        self.engine = engine
        self._control = engine.control
        self.caller = caller

    async def params_schema(self, name: str) -> JsonObject | None:
        return (await self.engine.catalog()).find(name).params

    async def start(
        self, name: str, params: JsonObject, *, message: str | None, id: str | None, thread: str | None, detach: bool
    ) -> JsonObject:
        record = await self.engine.start(
            name, params, message=message, id=id, thread=thread, caller=self.caller, here=not detach
        )
        return await self._control.view(record, exact=False)

    async def tools(self) -> list[JsonObject]:
        gate = (await self.engine.catalog()).services.tools
        await self.engine.tool_hub.check_health(gate)  # there may be no worker to do it
        return await gate.report()

    async def tool_schema(self, name: str) -> JsonObject:
        try:
            return (await self.engine.catalog()).services.tools.describe(name).input_schema
        except ToolError as error:
            raise NotFound(error.message, code=error.code) from None

    async def call_tool(self, name: str, args: JsonObject, *, id: str | None) -> JsonObject:
        self._require_one_of("tools:call")
        record = await self.engine.start_tool(name, args, id=id, caller=self.caller)
        return await self._control.view(record, exact=False)

    async def follow(self, id: str, on_event: Callable[[JsonObject], None]) -> JsonObject:
        record = await self._find(id)
        settling = asyncio.create_task(self.engine.settle(record))
        try:
            next_seq = await self._report(record, 0, on_event)
            while not (await asyncio.wait([settling], timeout=EVENTS_POLL_S))[0]:
                next_seq = await self._report(record, next_seq, on_event)
            await self._report(record, next_seq, on_event)
            return await self._control.view(settling.result())
        finally:
            settling.cancel()
            await asyncio.wait([settling])

    async def run(self, id: str) -> JsonObject:
        return await self._control.view(await self._find(id))

    async def runs(
        self, limit: int, *, statuses: Sequence[str], name: str | None, thread: str | None, user: str | None = None
    ) -> list[JsonObject]:
        wanted = RunFilter(self.caller.tenant, statuses, name, user, thread)
        return [await self._control.list_view(run) for run in await self.engine.store.runs.newest(wanted, limit)]

    async def events(self, id: str) -> list[JsonObject]:
        return [describe_event(event) for event in await self._control.events(await self._find(id))]

    async def signal(self, id: str, name: str, data: Json) -> None:
        await self._control.signal(await self._find(id), name, data, self.caller)

    async def approve(self, id: str, wait: str | None, approved: bool, comment: str | None) -> None:
        record = await self._find(id)
        found = await self._control.find_wait(record, ("approval",), wait)
        self._require_one_of("runs:approve", found.get("permission"))
        await self._control.approve(record, found["id"], approved, self.caller, comment)

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json) -> list[str]:
        self._require_one_of("runs:resolve")
        warning = await self._control.resolve(await self._find(id), wait, resolution, self.caller, output)
        return [warning] if warning else []

    async def cancel(self, id: str, *, force: bool = False) -> None:
        await self._control.cancel(await self._find(id), self.caller, force=force)

    async def retry(self, id: str) -> None:
        await self._control.retry(await self._find(id), self.caller)

    async def fork(self, id: str, asked: JsonObject) -> JsonObject:
        if "output" in asked or asked["redo_effects"]:
            self._require_one_of("runs:resolve")
        source = await self._find(id)
        if source.kind == "tool":
            self._require_one_of("tools:call")
        return await self._control.view(await fork(self.engine, source, ForkRequest(**asked), self.caller), exact=False)

    async def download(self, file: JsonObject) -> bytes:
        return await self.engine.store.blobs.get(self.caller.tenant, str(file["file"]))

    async def _find(self, id: str) -> RunRecord:
        return await self._control.find(self.caller.tenant, id)

    async def _report(self, record: RunRecord, next_seq: int, on_event: Callable[[JsonObject], None]) -> int:
        """Large fields are not loaded, since progress does not show them."""
        while True:
            events = await self.engine.store.journals.read(record.uid, next_seq, EVENTS_PER_READ)
            for event in events:
                on_event(describe_event(event))
                next_seq = event.seq + 1
            if len(events) < EVENTS_PER_READ:
                return next_seq

    def _require_one_of(self, *permissions: str | None) -> None:
        either = list(filter(None, permissions))
        if not any(allows(self.caller.permissions, permission) for permission in either):
            raise Forbidden(f"this needs the permission {' or '.join(either)}")
