"""`RunService`: all that one caller may do with the runs of this process's store. Each method authorizes, then acts."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from typing import Any, TypeAlias, cast

from hames.definitions.flow import StartTime
from hames.definitions.schema.checks import explain, violations
from hames.definitions.wording import unknown
from hames.errors import Conflict, NotFound, RunError, ToolError, UsageError
from hames.evals.fork import UNEDITED, ForkRequest
from hames.evals.results import newest_outside_evals
from hames.journal.events import BLOCKING_WAITS, ENDED, JournalEvent, Kind
from hames.journal.payloads import Answer, CancelRequest, MailPayload, NamedSignal, RetryRequest, Sent, Signal
from hames.journal.values import Json, JsonObject, checked_json, checked_tags, is_label, require_label
from hames.kernel.halts import Finish
from hames.runs import answers, starting, views
from hames.runs.caller import LOCAL, Caller
from hames.runs.following import Follower, Update, settle
from hames.runs.interface import (
    NO_WORKER_AFTER_S,
    STATUSES,
    LiveEvent,
    Resolution,
    RunEvent,
    Started,
    Tags,
    Wanted,
    awaits_a_stuck_child,
    pick_wait,
)
from hames.runs.recordings import check_fork, snapshot_of
from hames.runs.retrieval import RetrievalService
from hames.runs.threads import ThreadService
from hames.runs.waits import WaitService
from hames.runs.workspaces import WorkspaceService
from hames.runtime.catalog import PLAN, Runnable
from hames.runtime.engine import Engine
from hames.store.notifications.hub import DUE
from hames.store.records import RunRecord, require_unreserved
from hames.store.tables.inbox import Mail
from hames.store.tables.runs import RunFilter
from hames.telemetry.trace_context import callers_trace
from hames.tools.contract import ToolInfo, violation_details
from hames.tools.python import PythonTool

# Given a tenant and the id that was asked for, it wraps the storing of a new run, and may refuse it.
Admit: TypeAlias = Callable[[str, str | None], AbstractAsyncContextManager[None]]

RUNS_PER_PAGE = 200
_DIGEST = re.compile(r"[0-9a-f]{64}")


class RunService:
    """It implements `Runs`, which documents the methods that a remote client has too."""

    def __init__(
        self, engine: Engine, caller: Caller = LOCAL, admit: Admit | None = None, *, streams: bool = False
    ) -> None:
        """With `streams`, the runs that it starts stream their model replies, in whichever process they run."""
        self._streams = streams
        self.engine = engine
        self.caller = caller
        self._store = engine.store
        self._admit = admit

    @property
    def threads(self) -> ThreadService:
        return ThreadService(self.engine, self.caller)

    @property
    def workspaces(self) -> WorkspaceService:
        return WorkspaceService(self.engine, self.caller, self.find)

    @property
    def waits(self) -> WaitService:
        return WaitService(self.engine, self.caller, self.find, self.records)

    @property
    def retrieval(self) -> RetrievalService:
        return RetrievalService(self.engine, self.caller)

    # What can be started

    async def definitions(self) -> list[Runnable]:
        return [entry for entry in (await self.engine.catalog()).entries() if self.caller.may_start(entry.name)]

    async def definition(self, name: str) -> Runnable:
        self.caller.require_start(name)
        return (await self.engine.catalog()).find(name)

    async def params_schema(self, name: str) -> JsonObject | None:
        return (await self.definition(name)).params

    async def tools(self) -> list[JsonObject]:
        gate, caller = (await self.engine.catalog()).services.tools, self.caller
        if not self.engine.worker.takes_all:  # There may be no other process that makes the health checks.
            await gate.check_health()
        rows = await gate.report()
        if caller.sees_all:
            return rows
        # Why a tool is down may name its address.
        return [row | {"reason": None} for row in rows if not row.get("permission") or caller.may(row["permission"])]

    async def tool(self, name: str) -> ToolInfo:
        """A tool that the caller may call directly."""
        self.caller.require("tools:call")
        try:
            tool = (await self.engine.catalog()).services.tools.describe(name)
        except ToolError as error:
            raise NotFound(error.message, code=error.code) from None
        if tool.permission:
            self.caller.require(tool.permission)
        return tool

    async def tool_schema(self, name: str) -> JsonObject:
        return (await self.tool(name)).input_schema

    # Starting

    async def start(
        self,
        target: str | Runnable,
        params: Mapping[str, object] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        tags: Tags | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
        detach: bool = False,
        previous: JsonObject | None = None,
        context: JsonObject | None = None,
        may_answer: bool = True,
    ) -> RunRecord:
        """`previous` is the result of a schedule's last run. `context` is recorded with the start.

        Without `may_answer`, a message is a new turn even if its thread waits for the answer to a question.
        """
        self.caller.require_start(target if isinstance(target, str) else target.name)
        if "webhook" not in (context or {}):
            self._require_usable(id)
        thread_owner = None if thread is None else await self.threads.required_owner(thread)
        params, context = {} if params is None else params, context or {}
        new = await starting.check_start(
            self.engine, self.caller, target, params, message=message, id=id, thread=thread, context=context
        )
        new.thread_owner, new.tags = thread_owner, checked_tags(tags)
        if priority is not None or start_at is not None:
            starting.set_timing(new, priority, start_at, self.engine.host.clock.now())
        if may_answer and thread and message and (asking := await self._answer_by_message(new, thread, message)):
            return asking
        return await self._create(new, previous, detach=detach)

    async def call_tool(
        self,
        tool: str | PythonTool,
        args: Mapping[str, object],
        *,
        id: str | None = None,
        tags: Tags | None = None,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> RunRecord:
        if isinstance(tool, str):
            await self.tool(tool)
        else:
            for permission in filter(None, ("tools:call", tool.spec.permission)):
                self.caller.require(permission)
        self._require_usable(id)
        new = await starting.check_tool_call(self.engine, self.caller, tool, args, id)
        new.tags = checked_tags(tags)
        starting.set_timing(new, priority, start_at, self.engine.host.clock.now())
        return await self._create(new)

    async def start_plan(
        self,
        goal: str,
        *,
        tools: Sequence[str] = ("*",),
        model: str | None = None,
        review: bool = True,
        id: str | None = None,
    ) -> RunRecord:
        """Start a run in which a model writes a workflow for the goal, which then runs."""
        self.caller.require_start(PLAN.name)
        params = {"goal": goal, "tools": list(tools), "model": model, "review": review}
        return await self._create(await starting.check_plan(self.engine, self.caller, params, id))

    async def fork(self, id: str, asked: JsonObject) -> RunRecord:
        """A fork that replaces a step's output, or repeats effects, also needs the permission to resolve doubts."""
        source, request = await self._steerable(id), ForkRequest(**asked)
        self._require_usable(request.id)
        if source.kind == "tool":
            await self.tool(source.name)
        else:
            self.caller.require_start(source.name)
        if request.redo_effects or request.output is not UNEDITED:
            self.caller.require("runs:resolve")
        if request.output is not UNEDITED:
            request = replace(request, output=await self._handed_in(request.output, "output"))
        return await self._store_run(await check_fork(self.engine, source, request, self.caller))

    async def create(self, new: starting.NewRun) -> RunRecord:
        """Store a run that another service has checked and authorized."""
        return await self._create(new)

    # Looking

    async def find(self, id: str) -> RunRecord:
        """The refusal is the same whether or not another user has such a run."""
        caller = self.caller
        with suppress(NotFound):
            if caller.sees((run := await self._store.runs.get(caller.tenant, id)).username):
                return run
        hint = "" if caller.sees_all or caller.via else " of yours; to reach another user's, a key needs runs:read"
        raise NotFound(f"there is no run {id!r}{hint}")

    async def show(self, id: str) -> JsonObject:
        return await views.view(self.engine, await self.find(id))

    async def events(self, id: str) -> list[JournalEvent]:
        return list(map(views.describe_event, await views.whole_events(self._store, await self.find(id))))

    async def records(self, limit: int, wanted: RunFilter, *, with_evals: bool = True) -> list[RunRecord]:
        """The newest runs that the caller sees. They are always of the caller's tenant."""
        caller, runs = self.caller, self._store.runs
        if not (wanted.user is None or caller.sees(wanted.user)):
            return []
        wanted = replace(wanted, tenant=caller.tenant, user=wanted.user if caller.sees_all else caller.user)
        return await (runs.newest(wanted, limit) if with_evals else newest_outside_evals(runs, wanted, limit))

    async def newest(
        self,
        limit: int,
        *,
        statuses: Sequence[str] = (),
        name: str | None = None,
        thread: str | None = None,
        user: str | None = None,
        tags: Tags | None = None,
    ) -> list[JsonObject]:
        found = await self.records(limit, self._filter(Wanted(statuses, name, user, thread, tags or {})))
        return [await views.list_view(self.engine, run) for run in found]

    async def find_all(self, wanted: Wanted) -> AsyncIterator[RunRecord]:
        page_filter = self._filter(wanted)
        while page := await self.records(RUNS_PER_PAGE, page_filter):
            for run in page:
                yield run
            page_filter = replace(page_filter, before_uid=page[-1].uid)

    # Following. This process advances the run meanwhile, if no other does.

    async def output(self, run: Started) -> Json:
        record = run if isinstance(run, RunRecord) else await self.find(run.id)
        if task := self.engine.worker.advancing(record.uid):  # If it ends here, its output need not be read back.
            await _until_done(task)
            execution = None if task.cancelled() else task.result()
            if execution and isinstance(execution.halted, Finish) and not execution.halted.error:
                return execution.view.secrets.mask({"output": execution.halted.output})["output"]
        with Follower(self.engine, record) as follower:
            while True:
                record = (await follower.next_update()).run
                has_result = record.is_settled and (record.status != "waiting" or await self._has_stuck_child(record))
                if has_result or await views.lacks_worker(self.engine, record, NO_WORKER_AFTER_S):
                    break
        shown = await views.view(self.engine, record)
        if shown["status"] != "succeeded":
            raise RunError(shown)
        return shown["output"]

    async def settled(self, id: str) -> JsonObject:
        return await views.view(self.engine, await settle(self.engine, await self.find(id)))

    async def stream(self, id: str, after_seq: int = -1) -> AsyncGenerator[RunEvent]:
        with Follower(self.engine, await self.find(id), live=True, after_seq=after_seq) as follower:
            while True:
                async for batch in follower.events(await follower.next_update(), whole=True):
                    for event in batch:
                        yield event
                if await follower.is_at_rest():
                    return

    async def follow(
        self, id: str, on_event: Callable[[JournalEvent], None], on_live: Callable[[LiveEvent], None] | None = None
    ) -> JsonObject:
        async def hand_over(update: Update) -> None:
            async for batch in follower.events(update, whole=False):
                for event in batch:
                    if "seq" in event:
                        on_event(cast(JournalEvent, event))
                    elif on_live:
                        on_live(event)

        run = await self.find(id)
        with Follower(self.engine, run, live=on_live is not None, after_seq=run.first_seq - 1) as follower:
            return await views.view(self.engine, await follower.until_rest(hand_over))

    # Files

    async def file_type(self, digest: str) -> str:
        caller = self.caller
        user = None if caller.sees_all else caller.user
        if _DIGEST.fullmatch(digest) and (found := await self._store.owners.file_type(caller.tenant, digest, user)):
            return found
        raise NotFound(f"there is no file {digest!r}")

    async def download(self, file: JsonObject) -> bytes:
        if not self.caller.is_at_machine:
            await self.file_type(str(file["file"]))
        return await self._store.blobs.get(self.caller.tenant, str(file["file"]))

    # Steering

    async def signal(self, id: str, name: str, data: Json = None) -> None:
        run = await self._steerable(id)
        waits = await views.open_waits(self.engine, run)
        wait = next((each for each in waits if each["kind"] == "signal" and each["signal"] == name), {})
        await self._post(run, Kind.SIGNAL, await self._signal(name, data, wait))

    async def signal_wait(self, id: str, wait: str, data: Json = None) -> None:
        """Give a signal to one wait, which takes only one. It is never queued for another wait of the same name."""
        run = await self._steerable(id)
        found = await self._open_wait(run, ("signal",), wait)
        signal = await self._signal(found["signal"], data, found)
        await self._post_once(run, Kind.SIGNAL, Signal(**signal, wait=found["id"]), found["id"])

    async def approve(
        self, id: str, wait: str | None, approved: bool, comment: str | None = None, args: Json = None
    ) -> None:
        run = await self.find(id)
        found = await self._open_wait(run, ("approval",), wait)
        self.caller.require_approver(found)
        data = {"approved": approved, "comment": comment}
        if args is not None:
            data["args"] = await self._handed_in(args, "args")
            answers.require_editable(found, approved, data["args"])
        await self._answer(run, found, data)

    async def answer(self, id: str, wait: str | None, text: str) -> None:
        run = await self._steerable(id)
        answers.require_text(text)
        found = await self._open_wait(run, ("question",), wait)
        await self._answer(run, found, {"text": checked_json(text, "the answer")})

    async def resolve(self, id: str, wait: str | None, resolution: Resolution, output: Json = None) -> list[str]:
        run = await self.find(id)
        self.caller.require("runs:resolve")
        output = await self._handed_in(output, "output")
        found = await self._open_wait(run, BLOCKING_WAITS, wait)
        if resolution == "done":
            await self._require_fitting(run, found, output)
        await self._answer(run, found, {"resolution": resolution, "output": output})
        if resolution != "retry" or run.status not in ENDED:
            return []
        ended = "was cancelled" if run.status == "cancelled" else "has failed"
        return [f"recorded that it did not happen. Run {id} {ended}, so nothing is sent unless the run is retried"]

    async def cancel(self, id: str, *, force: bool = False, key: str | None = None) -> None:
        """A request that is repeated with the same `key` does nothing more. The same goes for `retry`."""
        await self._steer(await self._steerable(id), Kind.CANCEL, CancelRequest(force=force, **self._sent()), key)

    async def retry(self, id: str, *, key: str | None = None) -> None:
        """The run goes on with no more permissions than the caller has."""
        request = RetryRequest(permissions=list(self.caller.permissions), **self._sent())
        await self._steer(await self._steerable(id), Kind.RETRY, request, key)

    async def changed_files(self, id: str) -> list[str]:
        """The definition files that are not as they were when the run started. A retry still uses the old ones."""
        run, today = await self._steerable(id), await self.engine.catalog()
        if run.snapshot == today.snapshot.digest:
            return []
        then, now = (await snapshot_of(self.engine, run))["sources"], today.project.sources
        return sorted(path for path in then if then[path] != now.get(path))

    # What they share

    async def _steerable(self, id: str) -> RunRecord:
        run = await self.find(id)
        self.caller.require_steering(run.username)
        return run

    async def _has_stuck_child(self, run: RunRecord) -> bool:
        return views.has_children(run) and awaits_a_stuck_child(await views.open_waits(self.engine, run))

    def _require_usable(self, id: str | None) -> None:
        if not self.caller.is_at_machine and id is not None:
            require_unreserved(id)

    def _filter(self, wanted: Wanted) -> RunFilter:
        if strange := set(wanted.statuses) - set(STATUSES):
            raise UsageError(unknown("status", min(strange), STATUSES))
        for label in filter(None, (wanted.name, wanted.user, wanted.thread)):
            require_label(label, "a filter")
        tags = checked_tags(wanted.tags)
        return RunFilter(self.caller.tenant, wanted.statuses, wanted.name, wanted.user, wanted.thread, tags=tags)

    async def _create(
        self, new: starting.NewRun, previous: JsonObject | None = None, *, detach: bool = False
    ) -> RunRecord:
        await self._require_own_files(new.request, besides={file.digest for file in new.files})
        new.context |= self.caller.provenance() | callers_trace() | ({"stream": True} if self._streams else {})
        if previous:
            starting.pass_on_output(previous, new)
        return await self._store_run(new, detach=detach)

    async def _store_run(self, new: starting.NewRun, *, detach: bool = False) -> RunRecord:
        if self._admit is None:
            return await starting.create_run(self.engine, new, detach=detach)
        async with self._admit(self.caller.tenant, new.id):
            return await starting.create_run(self.engine, new, detach=detach)

    async def _handed_in(self, value: object, what: str) -> Json:
        checked = checked_json(value, what)
        await self._require_own_files(checked, besides=set())
        return checked

    async def _require_own_files(self, value: Json, besides: set[str]) -> None:
        """A run reads any file of its tenant that it is handed, so callers may hand it only those that they see."""
        if not self.caller.is_at_machine:
            for digest in set(_named_files(value)) - besides:
                await self.file_type(digest)

    async def _require_fitting(self, run: RunRecord, doubt: JsonObject, output: Json) -> None:
        if doubt["kind"] == "undo_failed":
            return
        if doubt["kind"] != "in_doubt":
            raise UsageError(f"a {doubt['kind']} run has no effect to call done; retry it or fail it")
        # A doubt lacks its schema if its run ended without reaching the call again.
        schema = doubt.get("schema") or (
            "tool" in doubt and await self.engine.programs.output_schema(run, doubt["tool"])
        )
        if schema and (found := violations(schema, output)):
            message = f"the output does not fit the schema of {doubt['tool']}: {explain(found)}"
            raise UsageError(message, code="bad_output", details=violation_details(found))

    async def _answer_by_message(self, new: starting.NewRun, thread: str, text: str) -> RunRecord | None:
        """If the thread's turn waits for an answer, give it this message and return that turn's run."""
        earlier = answers.AnsweredBy(self.engine, self.caller.tenant, self.caller.user, thread, new.id)
        if repeated := await earlier.recall():
            questions = [(await self.find(repeated["run"]), {"id": repeated["wait"]})]
        else:
            waiting = await self.records(1, RunFilter(self.caller.tenant, thread=thread, needs_answer=True))
            questions = await answers.open_questions(self.engine, waiting)
        if questions and new.id is not None:
            with suppress(NotFound):  # A repeat of a start that made a run is no answer.
                await self._store.runs.get(self.caller.tenant, new.id)
                return None
        for run, wait in questions:
            self.caller.require_steering(run.username)
            await earlier.remember(run, wait)
            if new.bound and new.name == run.name:
                await starting.bind_again(self.engine, run, new.bound, new.is_private)
            try:
                await self._answer(run, wait, {"text": checked_json(text, "the message")})
            except Conflict:
                if not repeated:  # Someone else has answered, so this message is the next turn's.
                    await earlier.forget()
                    continue
            return await self.find(run.id)
        return None

    async def _open_wait(self, run: RunRecord, kinds: tuple[str, ...], wait: str | None) -> JsonObject:
        try:
            return pick_wait(run.id, await views.open_waits(self.engine, run), kinds, wait)
        except Conflict as error:
            if is_label(wait) and (earlier := await self._store.inbox.find(run.uid, str(wait))):
                raise Conflict(f"{error.message}. It was already {answers.describe(earlier)}") from None
            raise

    async def _signal(self, name: str, data: Json, wait: JsonObject) -> NamedSignal:
        data = await self._handed_in(data, "the signal's data")
        if found := violations(wait.get("schema", True), data):
            message = f"signal {name!r} does not fit its schema: {explain(found)}"
            raise UsageError(message, code="bad_signal", details=violation_details(found))
        return NamedSignal(name=require_label(name, "a signal's name"), data=data, **self._sent())

    async def _answer(self, run: RunRecord, wait: JsonObject, data: JsonObject) -> None:
        await self._post_once(run, Kind.ANSWER, Answer(wait=wait["id"], data=data, **self._sent()), wait["id"])

    async def _post_once(self, run: RunRecord, kind: Kind, payload: MailPayload, wait_id: str) -> None:
        if not await self._post(run, kind, payload, id=wait_id):
            earlier = await self._store.inbox.find(run.uid, wait_id)
            how = f": it was {answers.describe(earlier)}" if earlier else ""
            raise Conflict(f"wait {wait_id} of run {run.id} has already been answered{how}")

    async def _steer(self, run: RunRecord, kind: Kind, payload: MailPayload, key: str | None) -> None:
        mail_id = key and f"{kind}:{key}"
        if not await self._post(run, kind, payload, id=mail_id):
            earlier = await self._store.inbox.find(run.uid, str(mail_id))
            if earlier and earlier["by"] != self.caller.user:
                done = "retried" if kind == Kind.RETRY else "cancelled"
                raise Conflict(f"run {run.id} was already {done} by {earlier['by']}")

    async def _post(self, run: RunRecord, kind: Kind, payload: MailPayload, id: str | None = None) -> bool:
        posted = await self._store.inbox.post(run, Mail(kind, payload), nonce=self.engine.host.token(), id=id)
        self._store.notifications.publish(DUE)
        self._store.notifications.publish(run.uid)
        return posted

    def _sent(self) -> Sent:
        return Sent(sent_at=self.engine.host.clock.now(), **self.caller.authorship())


def _until_done(task: asyncio.Task[Any]) -> asyncio.Future[None]:
    """As `asyncio.wait([task])`, whose overhead shows in the cost of a short run."""
    done = task.get_loop().create_future()
    task.add_done_callback(lambda _: None if done.done() else done.set_result(None))
    return done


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
