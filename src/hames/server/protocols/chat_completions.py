"""Serves agents as models to clients of OpenAI's Chat Completions API."""

import hashlib
from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask

from hames.errors import RunError, UsageError
from hames.journal.events import ENDED
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.host import Host
from hames.server.dependencies import RequestContext
from hames.server.problems import openai_error
from hames.server.protocols.attachments import Attachment, with_attachments
from hames.server.protocols.chats import find_agent, has_structured_output
from hames.server.protocols.parts import Part as TurnPart
from hames.server.protocols.parts import Quiet, Rest, Retract, Text, parts_of
from hames.server.responses import KEEP_ALIVE, EventStream, JsonResponse, in_words, sse
from hames.server.shapes import Label
from hames.server.watch import Watch
from hames.store.records import RunRecord

RETRY_COUNT_HEADER = "x-stainless-retry-count"
UNDELIVERED_KEPT_S = 3600  # OpenAI's clients wait 10 minutes for each of three attempts.
MAX_UNDELIVERED = 100
MAX_FILES_WITH_EARLIER = 4  # More pictures than fit the model's window would fail the turn.


class Part(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(description="A data URL. Any other address reaches the agent as text, and is not fetched")


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl

    def attachment(self) -> Attachment:
        return Attachment(self.image_url.url)


class FileContent(BaseModel):
    file_data: str | None = Field(None, description="A data URL, or base64")
    file_id: str | None = Field(None, pattern=r"^[0-9a-f]{64}$", description="The `file` of an upload")
    filename: str | None = None


class FilePart(BaseModel):
    type: Literal["file"]
    file: FileContent

    def attachment(self) -> Attachment:
        if self.file.file_data is not None:
            return Attachment.of_base64(self.file.file_data, self.file.filename, None)
        if self.file.file_id is None:
            raise UsageError("a file needs `file_data` or `file_id`")
        return Attachment(self.file.file_id, self.file.filename)


class InputAudio(BaseModel):
    data: str
    format: Literal["wav", "mp3"]


class AudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio

    def attachment(self) -> Attachment:
        return Attachment.of_base64(self.input_audio.data, f"recording.{self.input_audio.format}", None)


class ChatMessage(BaseModel):
    role: str
    content: str | list[Part | ImagePart | FilePart | AudioPart] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, Part))
        return self.content or ""

    @property
    def attachments(self) -> list[Attachment]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.attachment() for part in parts if not isinstance(part, Part)]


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


async def respond(ctx: RequestContext, chat: ChatRequest, thread: str | None, id: str | None) -> Response:
    agent, undelivered = await find_agent(ctx, chat.model), None
    message, watch = _message(chat.messages, has_thread=thread is not None), ctx.watch()
    files = _attachments(chat.messages, has_thread=thread is not None)
    message, params = await with_attachments(ctx, agent, message, chat.params, files)
    if id is None and (retries := ctx.request.headers.get(RETRY_COUNT_HEADER, "")).isdecimal():
        sender = ctx.caller.key, ctx.caller.user, ctx.caller.roles
        undelivered = _UndeliveredTurns(ctx.engine.host, [sender, thread, await ctx.request.json()])
        id = await undelivered.run_id(is_retry=bool(retries.strip("0")))
    run = await ctx.runs.start(chat.model, params, message=message, id=id, thread=thread)
    completion = _Completion(ctx, watch, run, has_structured_output(agent))
    if chat.stream:
        with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        response: Response = EventStream(completion.stream(with_usage))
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
    def __init__(self, ctx: RequestContext, watch: Watch, run: RunRecord, is_structured: bool) -> None:
        self._ctx = ctx
        self._run = run
        self._parts = parts_of(ctx.engine, watch, run, is_structured=is_structured)
        self._reply: str | None = None  # The id of the latest reply, unless it was retracted.
        self._pieces: list[str] = []  # Its text.
        self._rest: Rest | None = None

    async def whole(self) -> JsonObject:
        async for part in self._parts:
            self._take(part)
        rest = await self._at_rest()
        notice, finish = _ending(rest)
        text = f"{''.join(self._pieces)}\n\n{notice}".lstrip() if notice else rest.words
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
        return self._body("chat.completion", choice) | {"usage": _usage(rest.run), "hames": rest.run}

    async def stream(self, with_usage: bool) -> AsyncIterator[bytes]:
        yield sse(self._chunk({"role": "assistant", "content": ""}))
        async for part in self._parts:
            if text := self._take(part):
                yield sse(self._chunk({"content": text}))
            elif isinstance(part, Quiet):
                yield KEEP_ALIVE
        rest = await self._at_rest()
        try:
            notice, finish = _ending(rest)
        except RunError as error:
            yield sse(openai_error(error.code, error.message))
            return
        if notice:
            yield sse(self._chunk({"content": self._take(Text("notice", notice))}))
        yield sse(self._chunk({}, finish) | {"hames": rest.run})
        if with_usage:
            yield sse(self._chunk({}) | {"choices": [], "usage": _usage(rest.run)})
        yield b"data: [DONE]\n\n"

    def _take(self, part: TurnPart) -> str:
        """Return the text to stream. It cannot be taken back, so each reply and each new draft is a paragraph."""
        if isinstance(part, Rest):
            self._rest = part
        elif isinstance(part, Retract):
            self._reply = None
        elif isinstance(part, Text):
            if part.reply == self._reply:
                self._pieces.append(part.text)
                return part.text
            gap, self._reply, self._pieces = "\n\n" if self._pieces else "", part.reply, [part.text]
            return gap + part.text
        return ""

    async def _at_rest(self) -> Rest:
        """If the server is stopping, the reply says how the run stands."""
        if self._rest is None:
            run = await self._ctx.runs.show(self._run.id)
            self._rest = Rest(run, [], in_words(run))
        return self._rest.redacted() if self._ctx.has_minted_key else self._rest

    def _chunk(self, delta: JsonObject, finish: str | None = None) -> JsonObject:
        return self._body("chat.completion.chunk", {"delta": delta, "finish_reason": finish})

    def _body(self, kind: str, choice: JsonObject) -> JsonObject:
        run = self._run
        choices = [{"index": 0, **choice}]
        return {"id": run.id, "object": kind, "created": int(run.created_at), "model": run.name, "choices": choices}


def _ending(rest: Rest) -> tuple[str, str]:
    """Return what to say after the agent's own words, and the finish reason."""
    run = rest.run
    if run["status"] == "succeeded":
        return "", "stop"
    if run["status"] in ENDED and not rest.is_at_limit:
        raise RunError(run)
    # The user's next message answers a question, so the question is the reply.
    questions = [wait["message"] for wait in run["waits"] if wait["kind"] == "question" and run["thread"]]
    return questions[0] if questions else rest.words, "length" if rest.is_at_limit else "stop"


def _attachments(messages: list[ChatMessage], has_thread: bool) -> list[Attachment]:
    """Without a thread, the latest files of earlier messages come too, so that the user can ask more about them."""
    *earlier, last = messages
    older = [] if has_thread else [each for message in earlier for each in message.attachments]
    room = max(MAX_FILES_WITH_EARLIER - len(last.attachments), 0)
    return [*older[max(len(older) - room, 0) :], *last.attachments]


def _message(messages: list[ChatMessage], has_thread: bool) -> str:
    """Build the agent's message. A thread keeps its own history. Without one, earlier messages are added as text."""
    *earlier, last = messages
    if last.role != "user":
        raise UsageError("the last message must be the user's")
    transcript = "\n\n".join(f"{message.role}: {message.text}" for message in earlier if message.text)
    if has_thread or not transcript:
        return last.text
    return f"The conversation so far:\n\n{transcript}\n\nThe new message:\n\n{last.text}"


def as_model(name: str) -> JsonObject:
    return {"id": name, "object": "model", "created": 0, "owned_by": "hames"}


def _usage(run: JsonObject) -> JsonObject:
    read, written = run["usage"]["input_tokens"], run["usage"]["output_tokens"]
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
