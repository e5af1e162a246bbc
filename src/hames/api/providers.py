"""`hames.Provider`: the protocol for a model provider of your own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal, NotRequired, Protocol, TypedDict, runtime_checkable

from hames.errors import ModelError
from hames.journal.values import File, JsonObject, to_json
from hames.models.outputs import json_text
from hames.models.provider import Completion, RawCall, Request


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """What a `Provider` is asked. It is a copy, so the provider may change it."""

    # Each has `role` and `content`, and may have `tool_calls`, `tool_call_id` or `files`.
    messages: Sequence[JsonObject]
    tools: Sequence[JsonObject] = ()  # Each has `name`, `description` and `input_schema`.
    output_schema: JsonObject | None = None  # The JSON Schema that the reply's text must fit.
    temperature: float | None = None
    max_tokens: int | None = None  # A budget relies on this limit being kept.
    files: Mapping[str, File] = field(default_factory=dict)  # The messages' files, by their `file` field.
    on_text: Callable[[str], None] | None = None  # If set, someone reads along. Give it each piece of text as it comes.


class RequestedToolCall(TypedDict):
    name: str
    args: JsonObject | str  # An object, or its JSON text.
    id: NotRequired[str]


@dataclass(frozen=True, slots=True)
class ModelReply:
    """What a `Provider` answers: text, calls of tools, or both."""

    text: str = ""
    tool_calls: Sequence[RequestedToolCall] = ()
    input_tokens: int | None = None  # Counts that are left out are estimated.
    output_tokens: int | None = None
    usd: float | None = None
    stop_reason: Literal["stop", "length", "content_filter"] = "stop"


@runtime_checkable
class Provider(Protocol):
    """A model that Hames has no client for. Retries, fallbacks, budgets and the record are added around it."""

    async def complete(self, request: ModelRequest) -> ModelReply:
        """Make one attempt. To have it tried again, raise `hames.ModelError(message, retryable=True)`."""
        ...


class OwnProvider:
    """Adapts a user's `Provider` to the pipeline's."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    async def prepare(self) -> None:
        pass

    async def complete(self, request: Request) -> Completion:
        # The provider gets a copy, so that it cannot change the conversation or the record.
        messages = [{key: each[key] for key in each if key != "private"} for each in request.messages]
        request.body = {"messages": messages, "tools": list(request.tools)}
        sent, on_text = to_json(request.body), request.live.text if request.live else None
        limits = request.temperature, request.max_tokens
        try:
            reply = await self._provider.complete(
                ModelRequest(sent["messages"], sent["tools"], request.output_schema, *limits, request.files, on_text)
            )
            if not (isinstance(reply, ModelReply) and isinstance(reply.text, str)):
                raise TypeError(f"complete must return a hames.ModelReply with text, not {reply!r:.200}")
            calls = [RawCall(call.get("id"), call["name"], to_json(call["args"])) for call in reply.tool_calls]
        except (ModelError, TimeoutError):
            raise
        except Exception as error:
            raise ModelError(f"its provider raised {error!r}", code="provider_failed") from error
        request.raw_reply = json_text(to_json(asdict(reply)))
        return Completion(
            reply.text, calls, reply.stop_reason, None, reply.input_tokens, reply.output_tokens, usd=reply.usd
        )

    async def close(self) -> None:
        """The provider is the user's, and may outlive this engine."""
