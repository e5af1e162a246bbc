"""The Vercel AI SDK's UI message stream: reads what `useChat` posts, and writes a turn's parts as its chunks.

A turn is one assistant message, which the request that answers an approval or a question continues. The SDK has no
library in Python, so the chunks are written here.
"""

import math
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, assert_never

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool
from pydantic.alias_generators import to_camel

from hames.definitions.templates.engine import as_text
from hames.journal.values import JsonObject
from hames.runs.caller import Caller
from hames.runtime.catalog import Runnable
from hames.server.dependencies import RequestContext
from hames.server.protocols import chats
from hames.server.protocols.attachments import Attachment
from hames.server.protocols.parts import Asked, Call, Part, Progress, Quiet, Reasoning, Rest, Result, Retract, Text
from hames.server.responses import KEEP_ALIVE, EventStream, sse
from hames.server.shapes import Label

STREAM_HEADER = "x-vercel-ai-ui-message-stream"
QUESTION = "ask_user"
REJOIN_WITHIN_S = 900
MAX_OLD_ANSWERS = 20
_AGAIN = "~"  # What follows it in an approval's id tells a second showing of the approval from the first.


class _Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class UIApproval(_Camel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class UIPart(_Camel):
    """The fields of a message's parts that Hames reads."""

    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    media_type: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    output: Any = None
    approval: UIApproval | None = None
    provider_metadata: dict[str, dict[str, Any]] | None = None


class UIMessage(_Camel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    role: str
    parts: list[UIPart]


class UIChatRequest(_Camel):
    id: Annotated[Label, Field(description="The thread")]
    messages: list[UIMessage] = Field(min_length=1)
    trigger: str | None = None
    message_id: str | None = Field(None, description="The assistant message to continue, if it is not the last")
    params: dict[str, Any] | None = Field(None, description="The agent's params")


async def respond(ctx: RequestContext, name: str, agent: Runnable, sent: UIChatRequest) -> EventStream:
    chat = chats.Chat(ctx, name, agent, sent.id)
    continued = next((each for each in sent.messages if each.id == sent.message_id), sent.messages[-1])
    last = next((each for each in reversed(sent.messages) if each.role == "user"), None)
    message, is_continued = _user_message(last) if last else None, continued.role == "assistant"
    answers = list(_answers(continued)) if is_continued else []
    # The SDK sends no request for an approval in an earlier message, and does not repeat one whose request failed.
    older = [each for other in sent.messages if other is not continued for each in _answers(other)]
    answers += [replace(each, is_old=True) for each in older if each.approved is not None][-MAX_OLD_ANSWERS:]
    regenerates = sent.trigger == "regenerate-message"
    request = chats.PageRequest(message, continued is last, answers, sent.params, _held(sent.messages), regenerates)
    run, parts = await chat.take(request)
    id = continued.id if is_continued else run.id
    if not is_continued and any(each.id == id for each in sent.messages):
        id = f"{run.id}-{continued.id}"  # The user's message has answered a question, so the turn goes on below it.
    return _stream(parts, _Writer(ctx.caller, run.id, id, sent.messages))


async def rejoin(ctx: RequestContext, chat: chats.Chat) -> Response:
    """The last turn from its start. It may have ended while the page was away, so a recent one is sent too.

    The client then replaces its message of the same id.
    """
    turns = await chat.latest_turns(chats.MAX_TURNS_SHOWN)
    if not turns or (turns[-1].ended_at or math.inf) < ctx.engine.host.clock.now() - REJOIN_WITHIN_S:
        return Response(status_code=204)
    return _stream(chat.rejoin(turns, {}), _Writer(ctx.caller, turns[-1].id, turns[-1].id))


async def history(ctx: RequestContext, chat: chats.Chat) -> list[JsonObject]:
    """The thread as `UIMessage`s, under the ids that its streams have."""
    messages: list[JsonObject] = []
    for turn in await chat.history():
        said = [{"type": "text", "text": turn.message}]
        messages.append({"id": turn.run.id + chats.USER_MESSAGE, "role": "user", "parts": said})
        writer = _Writer(ctx.caller, turn.run.id, turn.run.id)
        chunks = [chunk for part in turn.parts if not isinstance(part, Quiet) for chunk in writer.chunks(part)]
        if parts := _assemble(chunks):
            messages.append({"id": turn.run.id, "role": "assistant", "parts": parts, "metadata": {"run": turn.run.id}})
    return messages


def _user_message(message: UIMessage) -> chats.UserMessage:
    text = "\n".join(part.text for part in message.parts if part.type == "text")
    files = [Attachment(part.url, part.filename, part.media_type) for part in message.parts if part.type == "file"]
    return chats.UserMessage(message.id, text, files)


def _answers(message: UIMessage) -> Iterator[chats.Answer]:
    for part in message.parts:
        if part.state == "approval-responded" and (approval := part.approval):
            to = approval.id.rpartition(_AGAIN)[0] or approval.id
            yield chats.Answer(to, approval.approved, approval.reason)
        elif part.type == f"tool-{QUESTION}" and part.tool_call_id and part.state == "output-available":
            yield chats.Answer(part.tool_call_id, text=as_text(part.output))
        elif part.type == f"tool-{QUESTION}" and part.tool_call_id and part.state == "output-error":
            yield chats.Answer(part.tool_call_id)


def _held(messages: Sequence[UIMessage]) -> dict[str, str]:
    """A reply may be spread over several text parts, each of which says where in the reply it begins."""
    held: dict[str, str] = {}
    for part in (part for message in messages for part in message.parts if part.type == "text"):
        match (part.provider_metadata or {}).get("hames"):
            case {"reply": str(reply), "offset": int(offset)}:
                held[reply] = held.get(reply, "")[:offset] + part.text
    return held


def _stream(parts: AsyncIterator[Part], writer: "_Writer") -> EventStream:
    async def chunks() -> AsyncIterator[bytes]:
        yield sse({"type": "start", "messageId": writer.message_id, "messageMetadata": {"run": writer.run_id}})
        last: Part = Quiet()
        async for last in parts:
            if written := KEEP_ALIVE if isinstance(last, Quiet) else b"".join(map(sse, writer.chunks(last))):
                yield written
        if not isinstance(last, Rest):
            yield sse({"type": "error", "errorText": chats.CUT_SHORT})
        yield b"data: [DONE]\n\n"

    return EventStream(chunks(), headers={STREAM_HEADER: "v1"})


class _Writer:
    """The client fails on a chunk about a call that is not in the message which it is building."""

    def __init__(self, caller: Caller, run_id: str, message_id: str, messages: Sequence[UIMessage] = ()) -> None:
        self.message_id = message_id
        self._caller = caller
        self.run_id = run_id
        own = [part for message in messages if message.id == message_id for part in message.parts]
        self._in_history = {part.tool_call_id for message in messages for part in message.parts}
        self._in_message = {part.tool_call_id for part in own}
        self._with_approval = {part.tool_call_id for part in own if part.approval}
        self._lengths = {reply: len(text) for reply, text in _held(messages).items()}
        self._calls: dict[str, Call] = {}
        self._approvals: dict[str, str] = {}  # By call, the id of its latest approval.
        self._step: str | None = None
        self._open: tuple[str, str] | None = None  # The kind and the id of the text or reasoning under way.
        self._opened = 0

    def chunks(
        self, part: Text | Reasoning | Retract | Call | Asked | Result | Progress | Rest
    ) -> Iterator[JsonObject]:
        match part:
            case Text():
                offset = self._lengths.get(part.reply, 0)
                self._lengths[part.reply] = offset + len(part.text)
                yield from self._delta("text", part, {"reply": part.reply, "offset": offset})
            case Reasoning():
                yield from self._delta("reasoning", part, {"reply": part.reply})
            case Retract():
                self._lengths[part.reply] = 0
                yield from self._close({"providerMetadata": {"hames": {"retracted": True}}})
            case Call():
                self._calls[part.id] = part
                if part.id not in self._in_history:
                    yield from self._call(part, part.reply)
            case Asked():
                self._approvals[part.call] = part.wait
            case Result():
                yield from self._result(part) if part.call in self._in_message else ()
            case Progress():
                data = {"value": part.value} | ({"toolCallId": part.call} if part.call else {})
                yield {"type": "data-progress", "id": part.call or self.message_id, "data": data}
            case Rest():
                yield from self._rest(part)
            case _:
                assert_never(part)

    def _enter(self, step: str) -> Iterator[JsonObject]:
        if step != self._step:
            yield from self._leave()
            self._step = step
            yield {"type": "start-step"}

    def _leave(self) -> Iterator[JsonObject]:
        yield from self._close()
        if self._step:
            yield {"type": "finish-step"}

    def _close(self, fields: JsonObject | None = None) -> Iterator[JsonObject]:
        if self._open:
            (kind, id), self._open = self._open, None
            yield {"type": f"{kind}-end", "id": id, **(fields or {})}

    def _delta(self, kind: str, part: Text | Reasoning, about: JsonObject) -> Iterator[JsonObject]:
        yield from self._enter(part.reply)
        if not (self._open and self._open[0] == kind):
            yield from self._close()
            self._opened += 1
            self._open = kind, f"{part.reply}:{self._opened}"
            yield {"type": f"{kind}-start", "id": self._open[1], "providerMetadata": {"hames": about}}
        yield {"type": f"{kind}-delta", "id": self._open[1], "delta": part.text}

    def _call(self, call: Call, step: str) -> Iterator[JsonObject]:
        """The page runs no tool but the question, whose output is the user's answer."""
        self._in_message.add(call.id)
        yield from self._enter(step)
        yield from self._close()
        about = {"toolCallId": call.id, "toolName": call.tool, "providerExecuted": call.tool != QUESTION}
        yield {"type": "tool-input-start", **about}
        yield {"type": "tool-input-available", **about, "input": call.args}

    def _result(self, result: Result) -> Iterator[JsonObject]:
        about = {"toolCallId": result.call}
        if result.error is None:
            yield {"type": "tool-output-available", **about, "output": result.output}
        elif result.error["code"] == "rejected" and result.call in self._approvals:
            if result.call not in self._with_approval:  # The SDK's types give every denied call its approval.
                yield {"type": "tool-approval-request", **about, "approvalId": self._approvals[result.call]}
            yield {"type": "tool-output-denied", **about}
        else:
            yield {"type": "tool-output-error", **about, "errorText": result.error["message"]}

    def _rest(self, rest: Rest) -> Iterator[JsonObject]:
        run = rest.run
        for ask in rest.asks:
            id, is_elsewhere = chats.ask_id(rest, ask), ask["call"] not in self._in_message
            if is_elsewhere:
                yield from self._call(self._calls[ask["call"]], "asks")
            if is_elsewhere or run["id"] != self.run_id:  # The client answers the first approval that has the id.
                id += _AGAIN + self.message_id.replace(_AGAIN, "")
            if ask["kind"] == "approval":
                request = {"type": "tool-approval-request", "toolCallId": ask["call"], "approvalId": id}
                yield request | {"approvalDescriptor": chats.describe_ask(rest, ask, self._caller)}
        # A page sends again by itself while its last step holds only answered calls.
        if not rest.asks and not (self._open and self._open[0] == "text"):
            yield from self._enter("end")
        yield from self._leave()
        about = {"run": run["id"]} | {name: run[name] for name in ("status", "usage", "citations") if name in run}
        if chats.is_failure(rest):
            yield {"type": "message-metadata", "messageMetadata": about}
            yield {"type": "error", "errorText": run["error"]["message"]}
        else:
            yield {"type": "finish", "finishReason": _finish_reason(rest), "messageMetadata": about}


def _finish_reason(rest: Rest) -> str:
    if rest.run["status"] == "succeeded":
        return "stop"
    return "tool-calls" if rest.asks else "length" if rest.is_at_limit else "other"


def _assemble(chunks: list[JsonObject]) -> list[JsonObject]:
    """The parts that a client makes of the chunks of a recorded turn."""
    parts: list[JsonObject] = []
    calls: dict[str, JsonObject] = {}
    for chunk in chunks:
        kind, call = chunk["type"], calls.get(chunk.get("toolCallId", ""), {})
        if kind == "start-step":
            parts.append({"type": "step-start"})
        elif kind == "text-start":
            parts.append({"type": "text", "text": "", "state": "done", "providerMetadata": chunk["providerMetadata"]})
        elif kind == "text-delta":
            parts[-1]["text"] += chunk["delta"]
        elif kind == "tool-input-available":
            call = calls[chunk["toolCallId"]] = {"type": f"tool-{chunk['toolName']}", "state": "input-available"}
            call |= {name: chunk[name] for name in ("toolCallId", "input", "providerExecuted")}
            parts.append(call)
        elif kind == "tool-approval-request":
            described = {"descriptor": chunk["approvalDescriptor"]} if "approvalDescriptor" in chunk else {}
            call |= {"state": "approval-requested", "approval": {"id": chunk["approvalId"], **described}}
        elif kind == "tool-output-denied":
            call |= {"state": "output-denied", "approval": call["approval"] | {"approved": False}}
        elif kind.startswith("tool-output-"):
            call |= {name: chunk[name] for name in ("output", "errorText") if name in chunk}
            call["state"] = kind.removeprefix("tool-")
    return parts
