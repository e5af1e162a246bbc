"""AG-UI: reads a `RunAgentInput`, and writes a turn's parts as the protocol's events.

One turn of Hames is several of the protocol's runs if it asks something, since an interrupt ends a run there.
"""

from collections.abc import AsyncIterator, Iterator
from typing import assert_never

from ag_ui import core as ui
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hames.definitions.keywords import list_invalid
from hames.definitions.templates.engine import as_text
from hames.errors import UsageError
from hames.journal.values import Json, JsonObject
from hames.runs.caller import Caller
from hames.runtime.catalog import Runnable
from hames.server.dependencies import RequestContext
from hames.server.protocols import chats
from hames.server.protocols.attachments import Attachment
from hames.server.protocols.parts import Asked, Call, Part, Progress, Quiet, Reasoning, Rest, Result, Retract, Text
from hames.server.responses import KEEP_ALIVE, EventStream, sse


class _Payload(BaseModel):
    """What resolves an interrupt."""

    model_config = ConfigDict(strict=True)

    approved: bool | None = None
    comment: str | None = None
    edited_args: dict[str, Json] | None = Field(None, alias="editedArgs")
    text: str | None = None


async def respond(ctx: RequestContext, name: str, agent: Runnable, body: JsonObject) -> EventStream:
    try:
        sent = ui.RunAgentInput.model_validate(body)
        request = _read(sent, agent)
    except ValidationError as error:
        raise UsageError(f"the body is no RunAgentInput: {'; '.join(list_invalid(error)[:5])}") from None
    chat, writer = chats.Chat(ctx, name, agent, sent.thread_id), _Writer(sent, ctx.caller)
    if request.message or request.answers:
        return EventStream(writer.stream((await chat.take(request))[1]))
    # A page that has no user message gets the thread so far, and then follows its last turn.
    turns = await chat.history()
    for turn in turns:
        writer.remember(turn, with_parts=turn is not turns[-1])
    held = {part.reply: part.text for turn in turns[:-1] for part in turn.parts if isinstance(part, Text)}
    return EventStream(writer.stream(chat.rejoin([turn.run for turn in turns], held)) if turns else writer.empty_run())


def _read(sent: ui.RunAgentInput, agent: Runnable) -> chats.PageRequest:
    messages, answers = sent.messages, list(map(_answer, sent.resume or ()))
    last = next((each for each in reversed(messages) if isinstance(each, ui.UserMessage)), None)
    spoken = [each for each in messages if each.role in ("user", "assistant", "tool")]
    # Beside answers, a message is new only if it follows what the interrupted turn said.
    asking = tuple(f"{answer.to.rpartition(':')[0]}:" for answer in answers)
    follows = not answers or any(each.id.startswith(asking) for each in spoken[:-1])
    return chats.PageRequest(
        _user_message(last) if last else None,
        may_start=bool(spoken) and spoken[-1] is last and follows,
        answers=answers,
        params=_params(sent, agent),
        held={each.id: each.content or "" for each in messages if isinstance(each, ui.AssistantMessage)},
    )


def _answer(entry: ui.ResumeEntry) -> chats.Answer:
    if entry.status == "cancelled":
        return chats.Answer(entry.interrupt_id)
    short_for = {bool: "approved", str: "text"}.get(type(entry.payload))
    given = _Payload.model_validate({short_for: entry.payload} if short_for else entry.payload or {})
    if given.approved is None and given.text is None:
        raise UsageError("a resolved interrupt's payload needs `approved` for an approval, or `text` for a question")
    return chats.Answer(entry.interrupt_id, given.approved, given.comment, given.edited_args, given.text)


def _user_message(message: ui.UserMessage) -> chats.UserMessage:
    if isinstance(message.content, str):
        return chats.UserMessage(message.id, message.content)
    texts, attachments = [], []
    for part in message.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
            continue
        name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
        make = Attachment.of_base64 if isinstance(part.source, ui.DataSource) else Attachment
        attachments.append(make(part.source.value, name if isinstance(name, str) else None, part.source.mime_type))
    return chats.UserMessage(message.id, "\n".join(texts), attachments)


def _params(sent: ui.RunAgentInput, agent: Runnable) -> JsonObject:
    """The page's `context` and `state` reach only an agent that declares params of those names."""
    params = sent.forwarded_props.get("params", {}) if isinstance(sent.forwarded_props, dict) else {}
    if not isinstance(params, dict):
        raise UsageError("forwardedProps.params must be a JSON object", code="bad_params")
    offered = {"context": [each.model_dump() for each in sent.context or ()], "state": sent.state}
    declared = (agent.params or {}).get("properties", {})
    return {name: value for name, value in offered.items() if name in declared and value is not None} | params


class _Writer:
    """It keeps a copy of the page's messages, to leave out what the page has and to take back a failed draft."""

    def __init__(self, sent: ui.RunAgentInput, caller: Caller) -> None:
        self._sent = sent
        self._caller = caller
        self._messages: dict[str, ui.Message] = {each.id: each for each in sent.messages}
        self._texts: dict[str, list[str]] = {}  # The pieces that are yet to be added to that copy.
        # CopilotKit records an interrupt's answer as the call's result. The real result takes that message's place.
        self._result_ids = {each.tool_call_id: each.id for each in sent.messages if isinstance(each, ui.ToolMessage)}
        self._has_history = False
        self._open_text: str | None = None
        self._open_reasoning: str | None = None
        self._reasonings = 0

    def remember(self, turn: chats.PastTurn, *, with_parts: bool) -> None:
        """Add a turn to the snapshot with which the stream opens."""
        id, self._has_history = turn.run.id + chats.USER_MESSAGE, True
        self._messages[id] = ui.UserMessage(id=id, content=turn.message)
        for part in turn.parts if with_parts else ():
            if not isinstance(part, Rest | Quiet):
                list(self._events(part))
        list(self._close())

    async def stream(self, parts: AsyncIterator[Part]) -> AsyncIterator[bytes]:
        thread, run = self._sent.thread_id, self._sent.run_id
        yield _encode(ui.RunStartedEvent(thread_id=thread, run_id=run))
        if self._has_history:
            yield _encode(self._snapshot())
        last: ui.BaseEvent = ui.RunErrorEvent(message=chats.CUT_SHORT, code="interrupted")
        async for part in parts:
            if isinstance(part, Quiet):
                yield KEEP_ALIVE
            elif isinstance(part, Rest):
                last = self._ending(part)
            elif events := b"".join(map(_encode, self._events(part))):
                yield events
        yield b"".join(map(_encode, [*self._close(), last]))

    async def empty_run(self) -> AsyncIterator[bytes]:
        thread, run = self._sent.thread_id, self._sent.run_id
        yield _encode(ui.RunStartedEvent(thread_id=thread, run_id=run))
        yield _encode(ui.RunFinishedEvent(thread_id=thread, run_id=run, outcome=ui.RunFinishedSuccessOutcome()))

    def _events(self, part: Text | Reasoning | Retract | Call | Asked | Result | Progress) -> Iterator[ui.BaseEvent]:
        match part:
            case Text():
                yield from self._text(part)
            case Reasoning():
                yield from self._reasoning(part)
            case Retract():
                yield from self._close()
                self._texts.pop(part.reply, None)
                self._reply(part.reply).content = ""
                yield self._snapshot()
            case Call():
                yield from self._call(part)
            case Result():
                yield from self._result(part)
            case Progress():
                id, content = f"{part.call or self._sent.run_id}:progress", {"value": part.value}
                content |= {"toolCallId": part.call} if part.call else {}
                yield ui.ActivitySnapshotEvent(message_id=id, activity_type="progress", content=content)
            case Asked():
                pass  # It becomes an interrupt if it is still open when the turn comes to rest.
            case _:
                assert_never(part)

    def _text(self, part: Text) -> Iterator[ui.BaseEvent]:
        if self._open_text != part.reply:
            yield from self._close()
            self._open_text = self._reply(part.reply).id
            yield ui.TextMessageStartEvent(message_id=part.reply, role="assistant")
        self._texts.setdefault(part.reply, []).append(part.text)
        yield ui.TextMessageContentEvent(message_id=part.reply, delta=part.text)

    def _reasoning(self, part: Reasoning) -> Iterator[ui.BaseEvent]:
        if self._open_reasoning is None:
            yield from self._close()
            self._reasonings += 1
            self._open_reasoning = f"{part.reply}:reasoning:{self._sent.run_id}:{self._reasonings}"
            yield ui.ReasoningStartEvent(message_id=self._open_reasoning)
            yield ui.ReasoningMessageStartEvent(message_id=self._open_reasoning, role="reasoning")
        yield ui.ReasoningMessageContentEvent(message_id=self._open_reasoning, delta=part.text)

    def _call(self, call: Call) -> Iterator[ui.BaseEvent]:
        reply, args = self._reply(call.reply), as_text(call.args) if isinstance(call.args, dict) else "{}"
        made = ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.tool, arguments=args))
        if any(each.id == call.id and each.function.arguments for each in reply.tool_calls or ()):
            return
        reply.tool_calls = [*(each for each in reply.tool_calls or () if each.id != call.id), made]
        yield from self._close()
        yield ui.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.tool, parent_message_id=call.reply)
        yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=args)
        yield ui.ToolCallEndEvent(tool_call_id=call.id)

    def _result(self, result: Result) -> Iterator[ui.BaseEvent]:
        id = self._result_ids.get(result.call, f"{result.call}:result")
        content = as_text({"error": result.error} if result.error else result.output)
        if getattr(self._messages.get(id), "content", None) != content:
            self._messages[id] = ui.ToolMessage(id=id, tool_call_id=result.call, content=content)
            yield from self._close()
            yield ui.ToolCallResultEvent(message_id=id, tool_call_id=result.call, content=content, role="tool")

    def _close(self) -> Iterator[ui.BaseEvent]:
        if self._open_text:
            yield ui.TextMessageEndEvent(message_id=self._open_text)
        if self._open_reasoning:
            yield ui.ReasoningMessageEndEvent(message_id=self._open_reasoning)
            yield ui.ReasoningEndEvent(message_id=self._open_reasoning)
        self._open_text = self._open_reasoning = None

    def _reply(self, id: str) -> ui.AssistantMessage:
        if not isinstance(reply := self._messages.get(id), ui.AssistantMessage):
            reply = self._messages[id] = ui.AssistantMessage(id=id)
        return reply

    def _snapshot(self) -> ui.MessagesSnapshotEvent:
        while self._texts:
            id, pieces = self._texts.popitem()
            self._reply(id).content = "".join([self._reply(id).content or "", *pieces])
        # A client keeps its own reasoning and activity, unless the snapshot has some.
        kept = [each for each in self._messages.values() if each.role not in ("reasoning", "activity")]
        return ui.MessagesSnapshotEvent(messages=kept)

    def _ending(self, rest: Rest) -> ui.BaseEvent:
        run = rest.run
        about = {"hames": {name: run[name] for name in ("id", "status", "usage", "citations") if name in run}}
        if chats.is_failure(rest):
            return ui.RunErrorEvent(message=run["error"]["message"], code=run["error"]["code"], metadata=about)
        finished = ui.RunFinishedEvent(thread_id=self._sent.thread_id, run_id=self._sent.run_id, metadata=about)
        if rest.asks:
            interrupts = [self._interrupt(rest, ask) for ask in rest.asks]
            finished.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif run["status"] == "cancelled":
            finished.outcome = ui.RunFinishedCancelledOutcome()
        else:
            finished.outcome = ui.RunFinishedSuccessOutcome()
            finished.result = run["output"] if run["status"] == "succeeded" else None
        return finished

    def _interrupt(self, rest: Rest, ask: JsonObject) -> ui.Interrupt:
        is_approval = ask["kind"] == "approval"
        fields: JsonObject = {"text": {"type": "string"}}
        if is_approval:
            fields = {"approved": {"type": "boolean"}, "comment": {"type": "string"}}
            fields |= {"editedArgs": {"type": "object"}} if "tool" in ask else {}
        return ui.Interrupt(
            id=chats.ask_id(rest, ask),
            reason="tool_call" if is_approval else "input_required",
            message=ask.get("message") or f"Approve {ask.get('tool') or ask['path']}?",
            tool_call_id=ask["call"],
            response_schema={"type": "object", "properties": fields, "required": list(fields)[:1]},
            expires_at=ask.get("until"),
            metadata=chats.describe_ask(rest, ask, self._caller),
        )


def _encode(event: ui.BaseEvent) -> bytes:
    """The library's own encoder fails on a lone surrogate, which models do produce."""
    return sse(event.model_dump(by_alias=True))
