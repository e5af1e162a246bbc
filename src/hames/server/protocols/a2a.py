"""Serves one agent or workflow over A2A. The SDK reads and writes JSON-RPC, and the methods call the run service.

- A task is a run, and has no state of its own, so it outlives the server and any process can answer for it.
- A new task's id derives from its message's id, so a repeated message gives the same task.
- A message to a task answers one of its waits. The wait is remembered, so that a repeat cannot answer the next one.
- A caller who lacks a permission, or is past a limit, gets the HTTP error that any other route would give.
"""

import base64
import hashlib
import itertools
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn
from urllib.parse import quote

from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors as rpc
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import validate_page_size
from fastapi import Response

from hames.definitions.templates.engine import as_text
from hames.errors import Conflict, Forbidden, HamesError, NotFound, StepError, UsageError
from hames.journal.events import ENDED, PARKED
from hames.journal.values import File, JsonObject, encode, files_in, is_label, require_label
from hames.kernel.halts import EFFECT_GRACE_S
from hames.runs.answers import ANSWERS_KEPT_S
from hames.runs.views import open_waits, view
from hames.runtime.catalog import Runnable
from hames.server.dependencies import RequestContext
from hames.server.protocols import a2a_shapes as shapes
from hames.server.protocols.a2a_shapes import Contents
from hames.server.protocols.attachments import Attachment, with_attachments
from hames.server.protocols.chats import has_structured_output
from hames.server.protocols.parts import Asked, Progress, Rest, Retract, Text, parts_of
from hames.server.responses import in_words
from hames.server.watch import MAX_WAIT_S, Watch
from hames.store.records import RunRecord
from hames.store.tables.runs import RunFilter
from hames.tools.transports.a2a import NEW_TASK, well_formed

MAX_LISTED = 1000
MAX_FILE_BYTES = 6 * 2**20  # Of all the files in one artifact. In base64 they fit a tool's default `max_reply_bytes`.
CANCEL_WAIT_S = EFFECT_GRACE_S + 5

log = logging.getLogger("hames.server")


class Endpoint(RequestHandler):
    """It serves one request. The SDK also passes each method a context, which is not needed."""

    def __init__(self, ctx: RequestContext, ref: str, entry: Runnable) -> None:
        self._ctx = ctx
        self._runs = ctx.runs
        self._ref = ref
        self._entry = entry
        self._refusal: HamesError | None = None

    def card(self) -> JsonObject:
        request = self._ctx.request
        own = f"{request.url.scheme}://{request.url.netloc}{quote(request.scope.get('prefix', ''))}"
        base = (self._ctx.engine.settings.server.public_url or own).rstrip("/")
        return agent_card_to_dict(shapes.card_of(self._entry, f"{base}/a2a/{quote(self._ref, safe='@')}"))

    async def respond(self) -> Response:
        response = await JsonRpcDispatcher(self, enable_v0_3_compat=True).handle_requests(self._ctx.request)
        if self._refusal:
            raise self._refusal
        return response

    # The protocol's methods

    async def on_message_send(self, params: a2a.SendMessageRequest, context: object) -> a2a.Task:
        with self._as_rpc_errors():
            watch = None if params.configuration.return_immediately else self._ctx.watch()
            run, _ = await self._receive(params)
            if watch:
                await watch.until_rest(run, MAX_WAIT_S)
            return await self._task(await self._runs.find(run.id))

    async def on_message_send_stream(self, params: a2a.SendMessageRequest, context: object) -> AsyncGenerator[Event]:
        with self._as_rpc_errors():
            watch = self._ctx.watch()
            run, answered = await self._receive(params)
            async for event in self._stream(watch, await self._runs.find(run.id), answered):
                yield event

    async def on_subscribe_to_task(self, params: a2a.SubscribeToTaskRequest, context: object) -> AsyncGenerator[Event]:
        with self._as_rpc_errors():
            if (run := await self._find(params.id)).status in ENDED:
                raise rpc.UnsupportedOperationError(f"task {run.id} has ended; get it instead")
            async for event in self._stream(self._ctx.watch(), run):
                yield event

    async def on_get_task(self, params: a2a.GetTaskRequest, context: object) -> a2a.Task:
        with self._as_rpc_errors():
            return await self._task(await self._find(params.id))

    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: object) -> a2a.Task:
        with self._as_rpc_errors():
            run, watch = await self._find(params.id), self._ctx.watch()
            with suppress(Conflict):
                await self._runs.cancel(run.id)
            run = (await watch.until_rest(run, CANCEL_WAIT_S)).run
            if run.status in ("succeeded", "failed"):
                raise rpc.TaskNotCancelableError(f"task {run.id} has already {run.status}")
            return await self._task(run)

    async def on_list_tasks(self, params: a2a.ListTasksRequest, context: object) -> a2a.ListTasksResponse:
        with self._as_rpc_errors():
            size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            validate_page_size(size)
            found = await self._listed(params)
            ids = [run.id for run in found]
            if params.page_token and params.page_token not in ids:
                raise rpc.InvalidParamsError("the page token is not from this list")
            first = ids.index(params.page_token) if params.page_token else 0
            tasks = [await self._task(run, params.include_artifacts) for run in found[first : first + size]]
            token = next(iter(ids[first + size :]), "")
            return a2a.ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=len(found))

    async def on_get_extended_agent_card(self, params: object, context: object) -> NoReturn:
        raise rpc.UnsupportedOperationError("there is no extended card, since the card itself needs a key")

    async def _refuse_push(self, params: object, context: object) -> NoReturn:
        raise rpc.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push

    # Messages

    async def _receive(self, params: a2a.SendMessageRequest) -> tuple[RunRecord, str | None]:
        """Returns the message's run, and the id of the wait that it answered."""
        validate_proto_required_fields(params)
        if params.configuration.HasField("task_push_notification_config"):
            raise rpc.PushNotificationNotSupportedError
        message, contents = params.message, Contents.of(params.message)
        if not message.task_id:
            return await self._start(message, contents), None
        run = await self._find(message.task_id)
        return run, await self._answer(run, message, contents)

    async def _start(self, message: a2a.Message, contents: Contents) -> RunRecord:
        caller, context = self._ctx.caller, message.context_id
        id = f"a2a-{_digest(caller.tenant, caller.user, self._entry.name, context, message.message_id)}"
        if not shapes.is_agent(self._entry):
            tags = {shapes.CONTEXT_TAG: context} if context else None
            return await self._runs.start(self._ref, contents.as_params(self._entry.params), id=id, tags=tags)
        # An agent that declares no params would never see the data, so its model is told it.
        data = contents.data if self._entry.params else {}
        texts = [contents.text, as_text(contents.data) if contents.data and not data else ""]
        files = [
            Attachment.of_base64(base64.b64encode(file.data).decode(), file.name, file.content_type)
            for _, file in contents.files
        ]
        text, params = await with_attachments(self._ctx, self._entry, "\n\n".join(filter(None, texts)), data, files)
        if not (text.strip() or params):
            raise UsageError("the message is empty")
        may_answer = NEW_TASK not in message.metadata
        if context and may_answer and shapes.plain_verdict(contents) is not None:
            await self._require_no_open_approval(context)
        try:
            return await self._runs.start(
                self._ref, params, message=text or None, id=id, thread=context or id, may_answer=may_answer
            )
        except NotFound as error:
            raise UsageError(f"{error.message} for you. A tenant's users share the ids of contexts") from None

    async def _require_no_open_approval(self, context: str) -> None:
        """A verdict that names no task would become a turn of its own, queued behind the approval that it is for."""
        wanted = RunFilter(self._ctx.caller.tenant, thread=require_label(context, "a context's id"), needs_answer=True)
        for run in await self._runs.records(1, wanted):
            if {wait["kind"] for wait in await open_waits(self._ctx.engine, run)} & {"approval", "question"} == {
                "approval"
            }:
                raise UsageError(f"to answer the approval that task {run.id} waits for, send the task's id too")

    async def _answer(self, run: RunRecord, message: a2a.Message, contents: Contents) -> str:
        shown, shared = await view(self._ctx.engine, run), self._ctx.engine.store.shared
        if message.context_id not in ("", shapes.context_of(shown)):
            raise UsageError(f"task {run.id} is of another context")
        key = f"a2a:{_digest(run.uid, self._ctx.caller.user, message.message_id)}"
        waits = self._input_waits(shown)
        first = await shared.get(key) or {"wait": self._pick(shown, waits, contents)["id"], "arrivals": 0}

        def count(known: JsonObject | None) -> tuple[JsonObject, str]:
            known = known or first
            return known | {"arrivals": known["arrivals"] + 1}, known["wait"]

        answered = await shared.update(key, count, ANSWERS_KEPT_S)
        # A repeat is delivered too, since the server may have died before it delivered the first.
        for wait in (wait for wait in waits if wait["id"] == answered):
            try:
                await self._deliver(run, wait, contents)
            except Conflict:
                if (await shared.get(key) or first)["arrivals"] == 1:  # Another message has answered the wait.
                    raise
        return answered

    def _pick(self, run: JsonObject, waits: list[JsonObject], contents: Contents) -> JsonObject:
        wanted = contents.data.get("wait")
        if not waits:
            state = "has ended" if run["status"] in ENDED else "needs no input now"
            raise rpc.UnsupportedOperationError(f"task {run['id']} {state}; send a message with no task id to go on")
        fitting = [wait for wait in waits if wanted in (None, wait["id"])]
        if wanted is None and "approved" in contents.data:
            fitting = [wait for wait in fitting if wait["kind"] == "approval"]
        if len(fitting) != 1:
            listed = ", ".join(f"{wait['id']} ({wait['kind']} at {wait['path']})" for wait in waits)
            raise UsageError(f'name one of the task\'s open waits, in the data {{"wait": ID}}: {listed}')
        return fitting[0]

    async def _deliver(self, run: RunRecord, wait: JsonObject, contents: Contents) -> None:
        data = {name: value for name, value in contents.data.items() if name != "wait"}
        if contents.files:
            raise rpc.ContentTypeNotSupportedError("an answer holds text or data, and no file")
        if wait["kind"] == "approval":
            comment = as_text(data["comment"]) if data.get("comment") else None
            if (approved := shapes.plain_verdict(contents)) is None:
                raise UsageError('the task waits for an approval: send "approve", "reject" or {"approved": true}')
            await self._runs.approve(run.id, wait["id"], approved, comment, data.get("args"))
        elif wait["kind"] == "question":
            await self._runs.answer(run.id, wait["id"], contents.text or (as_text(data) if data else ""))
        else:
            value = data or shapes.parsed(contents.text)
            is_text = wait.get("schema") is not True and wait.get("schema", {}).get("type") == "string"
            await self._runs.signal_wait(run.id, wait["id"], contents.text if is_text else value)

    # Tasks

    async def _find(self, id: str) -> RunRecord:
        with suppress(NotFound):
            if is_label(id) and (run := await self._runs.find(id)).name == self._entry.name and run.kind != "tool":
                return run
        raise rpc.TaskNotFoundError(f"{self._entry.name} has no such task of yours")

    async def _task(self, run: RunRecord, with_output: bool = True) -> a2a.Task:
        shown = await view(self._ctx.engine, run)
        # A wait stays in the journal until a worker has read its answer.
        asks = self._input_waits(shown) if run.mail_posted == run.mail_read else []
        earlier = await self._ctx.engine.store.runs.current_turn(run) if run.held and run.status == "queued" else None
        words = in_words(shown, await view(self._ctx.engine, earlier) if earlier else None)
        has_words = run.status in (*ENDED, *PARKED) or earlier is not None
        task = a2a.Task(
            id=run.id,
            context_id=shapes.context_of(shown),
            status=shapes.status_of(shown, asks, words if has_words else ""),
        )
        if with_output and shown["status"] == "succeeded":
            task.artifacts.append(shapes.artifact_of(shown["output"], await self._files_of(shown)))
        return task

    def _input_waits(self, run: JsonObject) -> list[JsonObject]:
        waits = [wait for wait in run["waits"] if wait["kind"] in shapes.INPUT_WAITS and run["status"] not in ENDED]
        return [wait | {"may_answer": self._ctx.caller.may_answer(run["user"], wait)} for wait in waits]

    async def _files_of(self, run: JsonObject) -> list[File]:
        files, room_bytes = [], MAX_FILE_BYTES
        for file in files_in(run["output"]):
            with suppress(NotFound):  # An output may name a file that this caller cannot see.
                if isinstance(file["size"], int) and file["size"] <= room_bytes:
                    files.append(File(await self._runs.download(file), file["name"], file["content_type"]))
                    room_bytes -= len(files[-1].data)
        return files

    async def _listed(self, params: a2a.ListTasksRequest) -> list[RunRecord]:
        context = params.context_id and require_label(params.context_id, "a context's id")
        ended = [status for status, state in shapes.ENDINGS.items() if state == params.status]
        wanted = RunFilter(self._ctx.caller.tenant, ended, self._entry.name)
        if context and shapes.is_agent(self._entry):
            wanted = replace(wanted, thread=context)
        found = [run for run in await self._runs.records(MAX_LISTED, wanted) if run.kind != "tool"]
        if context:
            found = [run for run in found if context == (run.thread or run.tag_values.get(shapes.CONTEXT_TAG, run.id))]
        if params.HasField("status_timestamp_after"):
            after = params.status_timestamp_after.ToMilliseconds() / 1000
            found = [run for run in found if run.ended_at is None or run.ended_at >= after]
        if params.status and not ended:
            unfinished = [run for run in found if run.status not in ENDED]
            found = [run for run in unfinished if (await self._task(run)).status.state == params.status]
        return found

    async def _stream(self, watch: Watch, run: RunRecord, answered: str | None = None) -> AsyncGenerator[Event]:
        """The output's text comes as it is written. A new reply replaces it, so that only the last one is left."""
        streams_text = shapes.is_agent(self._entry) and not has_structured_output(self._entry)
        parts = parts_of(self._ctx.engine, watch, run, is_structured=not streams_text)
        yield (task := await self._task(run))
        if run.status in ENDED:
            return
        ids: JsonObject = {"task_id": task.id, "context_id": task.context_id}
        reply, sent, counter = None, "", itertools.count(1)
        is_news = answered is None or not streams_text  # The parts begin with what was said before the answer.
        async for part in parts:
            match part:
                case Asked(wait=wait) if wait == answered:
                    is_news = True
                case Retract():
                    reply = None
                case Text() if streams_text and is_news:
                    goes_on, reply = part.reply == reply, part.reply
                    sent = sent * goes_on + part.text
                    yield a2a.TaskArtifactUpdateEvent(**ids, artifact=shapes.artifact_of(part.text, ()), append=goes_on)
                case Progress() if is_news:
                    text = [shapes.text_part(as_text(part.value))]
                    message = a2a.Message(
                        **ids, message_id=f"{task.id}:progress-{next(counter)}", role=a2a.ROLE_AGENT, parts=text
                    )
                    yield a2a.TaskStatusUpdateEvent(
                        **ids, status=a2a.TaskStatus(state=a2a.TASK_STATE_WORKING, message=message)
                    )
                case Rest():
                    task = await self._task(await self._runs.find(run.id))
                    for artifact in task.artifacts:
                        is_sent = reply is not None and sent == part.run["output"]
                        last = shapes.artifact_of("", ()) if is_sent else artifact
                        yield a2a.TaskArtifactUpdateEvent(**ids, artifact=last, append=is_sent, last_chunk=True)
                    yield a2a.TaskStatusUpdateEvent(**ids, status=task.status)

    @contextmanager
    def _as_rpc_errors(self) -> Iterator[None]:
        try:
            yield
        except rpc.A2AError:
            raise
        except HamesError as error:
            text = well_formed(f"{error.code}: {error.message}")
            if isinstance(error, UsageError | StepError) and not isinstance(error, Forbidden):
                raise rpc.InvalidParamsError(text) from None
            self._refusal = error
            raise rpc.InvalidRequestError(text) from None  # The client sees this only if its stream has begun.
        except Exception:
            log.exception("an A2A request failed")  # The SDK would send the error's own text to the client.
            raise rpc.InternalError("the server failed; its log says why") from None


def _digest(*names: str) -> str:
    return hashlib.sha256(encode(names)).hexdigest()[:24]
