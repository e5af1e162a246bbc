"""Serves agents as models to clients of OpenAI's Chat Completions API."""

import hashlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask

from hames.definitions.agents import AgentSpec
from hames.errors import NotFound, RunError, UsageError
from hames.journal import blobs
from hames.journal.events import ENDED, Kind
from hames.journal.paths import OWN_TURN
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.host import Host
from hames.models.messages import Reply
from hames.runs.following import Update
from hames.runs.interface import LiveEvent
from hames.runs.views import view
from hames.server.auth import header_text
from hames.server.dependencies import Segment, ThisRequest
from hames.server.problems import openai_error
from hames.server.responses import KEEP_ALIVE, EventStream, JsonResponse, in_words, sse
from hames.server.shapes import Label
from hames.server.watch import Watch
from hames.store.records import RunRecord

RETRY_COUNT_HEADER = "x-stainless-retry-count"
UNDELIVERED_KEPT_S = 3600  # OpenAI's clients wait 10 minutes for each of three attempts.
MAX_UNDELIVERED = 100
_LIMIT_STOP_REASONS = ("max_steps", "budget", "loop")

router = APIRouter(prefix="/v1", tags=["OpenAI"])


class Part(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: str
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The agent decides other fields, such as `temperature` and `tools`, so they are ignored."""

    model: Label = Field(description="An agent")
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    params: dict[str, Any] | None = Field(None, description="The agent's params")


@router.get("/models")
async def list_models(ctx: ThisRequest) -> JsonResponse:
    agents = [entry for entry in await ctx.runs.definitions() if entry.kind == "agent"]
    return JsonResponse({"object": "list", "data": [_as_model(agent.name) for agent in agents]})


@router.get("/models/{model}")
async def get_model(ctx: ThisRequest, model: Segment) -> JsonResponse:
    await _find_agent(ctx, model)
    return JsonResponse(_as_model(model))


@router.post("/chat/completions", responses={200: {"content": {EventStream.media_type: {}}}})
async def complete_chat(
    ctx: ThisRequest,
    chat: ChatRequest,
    hames_thread: Annotated[str | None, Header(description="The agent keeps this conversation's history")] = None,
    idempotency_key: Annotated[str | None, Header(description="The run's id")] = None,
) -> Response:
    """Run one turn of an agent. If it must wait for a person, the reply says so in its text and in `hames.waits`."""
    spec, thread = await _find_agent(ctx, chat.model), header_text(hames_thread)
    message, watch = _message(chat.messages, has_thread=thread is not None), ctx.watch()
    id, undelivered = header_text(idempotency_key), None
    if id is None and (retries := ctx.request.headers.get(RETRY_COUNT_HEADER, "")).isdecimal():
        sender = ctx.caller.key, ctx.caller.user, ctx.caller.roles
        undelivered = _UndeliveredTurns(ctx.engine.host, [sender, thread, await ctx.request.json()])
        id = await undelivered.run_id(is_retry=bool(retries.strip("0")))
    run = await ctx.runs.start(chat.model, chat.params, message=message, id=id, thread=thread)
    completion = _Completion(ctx, watch, run)
    if chat.stream:
        with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        # Structured output is not streamed, since it is final only after it has been checked and perhaps repaired.
        response: Response = EventStream(completion.stream(spec.agent.output_schema is None, with_usage))
    else:
        response = JsonResponse(await completion.whole())
    # A client retries only until it has the headers, which a stream sends at once.
    if undelivered and not await ctx.request.is_disconnected():
        response.background = BackgroundTask(undelivered.forget, run.id)
    return response


class _UndeliveredTurns:
    """The runs of one chat request whose replies have not reached the client.

    OpenAI's clients retry after a timeout and send no idempotency key, but a retry must not start a new turn. So a
    first attempt stores its run's id under a digest of the sender and the request, until the reply is delivered.
    A request that is marked as a retry takes the newest id that is still stored.
    """

    def __init__(self, host: Host, request: Json) -> None:
        self._host = host
        self._key = f"chat:undelivered:{hashlib.sha256(encode(request)).hexdigest()}"

    async def run_id(self, *, is_retry: bool) -> str:
        fresh, now = self._host.new_uid()[:20], self._host.clock.now()

        def choose(stored: dict[str, float] | None) -> tuple[Json, str]:
            recent = [(id, at) for id, at in (stored or {}).items() if now - at < UNDELIVERED_KEPT_S][-MAX_UNDELIVERED:]
            id = recent[-1][0] if is_retry and recent else fresh
            return dict(recent) | {id: now}, id

        return await self._host.store.shared.update(self._key, choose, UNDELIVERED_KEPT_S, patient=False)

    async def forget(self, run_id: str) -> None:
        def without(stored: dict[str, float] | None) -> tuple[Json, None]:
            return {id: at for id, at in (stored or {}).items() if id != run_id}, None

        await self._host.store.shared.update(self._key, without, UNDELIVERED_KEPT_S)


class _Completion:
    def __init__(self, ctx: ThisRequest, watch: Watch, run: RunRecord) -> None:
        self._engine = ctx.engine
        self._store = ctx.engine.store
        self._watch = watch
        self._run = run
        self._follower = watch.follow(run)  # Start listening now, so that the first token is not missed.

    async def whole(self) -> JsonObject:
        async for _ in self._until_rest():
            pass
        run, text, finish = await self._result()
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
        return self._body("chat.completion", choice) | {"usage": _usage(run), "hames": run}

    async def stream(self, with_tokens: bool, with_usage: bool) -> AsyncIterator[bytes]:
        streamed = _StreamedText()
        yield sse(self._chunk({"role": "assistant", "content": ""}))
        async for update, keep_alive in self._until_rest():
            if with_tokens and (pieces := list(filter(None, (streamed.after_live(live) for _, live in update.live)))):
                yield b"".join(sse(self._chunk({"content": piece})) for piece in pieces)
            if keep_alive:
                yield KEEP_ALIVE
        try:
            run, text, finish = await self._result()
        except RunError as error:
            yield sse(openai_error(error.code, error.message))
            return
        if more := streamed.after_final(text):
            yield sse(self._chunk({"content": more}))
        yield sse(self._chunk({}, finish) | {"hames": run})
        if with_usage:
            yield sse(self._chunk({}) | {"choices": [], "usage": _usage(run)})
        yield b"data: [DONE]\n\n"

    async def _until_rest(self) -> AsyncIterator[tuple[Update, bool]]:
        async for update in self._watch.updates(self._follower):
            yield update
            if await self._follower.is_at_rest():
                return

    async def _result(self) -> tuple[JsonObject, str, str]:
        """Return the run, the text of the reply and its finish reason."""
        run = await view(self._engine, self._follower.run)
        if run["status"] == "succeeded":
            return run, in_words(run), "stop"
        at_limit = run["stop_reason"] in _LIMIT_STOP_REASONS
        if run["status"] in ENDED and not at_limit:
            raise RunError(run)
        # The user's next message answers a question, so the question is the reply.
        questions = [wait["message"] for wait in run["waits"] if wait["kind"] == "question" and run["thread"]]
        notice = questions[0] if questions else in_words(run, await self._follower.holding_up())
        return run, f"{await self._last_reply()}\n\n{notice}".lstrip(), "length" if at_limit else "stop"

    async def _last_reply(self) -> str:
        """Return the agent's last reply before it began to wait or reached a limit."""
        for event in reversed(await self._store.journals.read(self._run.uid)):
            if event.kind == Kind.STEP_DONE and event.data["type"] == "model" and OWN_TURN.fullmatch(event.path):
                data = await self._store.blobs.restore(self._run.tenant, blobs.only(event.data, "output"))
                return Reply.from_json(data["output"]).text
        return ""

    def _chunk(self, delta: JsonObject, finish: str | None = None) -> JsonObject:
        return self._body("chat.completion.chunk", {"delta": delta, "finish_reason": finish})

    def _body(self, kind: str, choice: JsonObject) -> JsonObject:
        run = self._run
        choices = [{"index": 0, **choice}]
        return {"id": run.id, "object": kind, "created": int(run.created_at), "model": run.name, "choices": choices}


class _StreamedText:
    """Decides which text to send next. Each model reply is a paragraph.

    Text that was sent cannot be taken back, so text that does not continue it starts a new paragraph.
    """

    def __init__(self) -> None:
        self._paragraph = ""
        self._gap = ""
        self._path = ""
        self._draft = ""

    def after_live(self, live: LiveEvent) -> str:
        if not OWN_TURN.fullmatch(live["path"]):
            return ""
        if live["kind"] == "restart":
            self._draft = ""
        if live["kind"] != "token":
            return ""
        if live["path"] != self._path:
            self._path, self._draft, self._paragraph = live["path"], "", ""
        self._draft = (self._draft + live["text"]).lstrip()
        # A restarted reply may repeat what was already sent, and that part is not sent again.
        return "" if self._paragraph.startswith(self._draft) else self._show(self._draft)

    def after_final(self, text: str) -> str:
        return "" if text.strip() in ("", self._paragraph.strip()) else self._show(text.lstrip())

    def _show(self, text: str) -> str:
        before, gap = self._paragraph, self._gap
        self._paragraph, self._gap = text, "\n\n"
        return text.removeprefix(before) if before and text.startswith(before) else gap + text


async def _find_agent(ctx: ThisRequest, name: str) -> AgentSpec:
    spec = (await ctx.runs.definition(name)).spec
    if not isinstance(spec, AgentSpec):
        raise NotFound(f"{name} is a workflow, and only agents chat")
    return spec


def _message(messages: list[ChatMessage], has_thread: bool) -> str:
    """Build the agent's message. A thread keeps its own history. Without one, earlier messages are added as text."""
    *earlier, last = messages
    if last.role != "user":
        raise UsageError("the last message must be the user's")
    transcript = "\n\n".join(f"{message.role}: {message.text}" for message in earlier if message.text)
    if has_thread or not transcript:
        return last.text
    return f"The conversation so far:\n\n{transcript}\n\nThe new message:\n\n{last.text}"


def _as_model(name: str) -> JsonObject:
    return {"id": name, "object": "model", "created": 0, "owned_by": "hames"}


def _usage(run: JsonObject) -> JsonObject:
    read, written = run["usage"]["input_tokens"], run["usage"]["output_tokens"]
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
