"""The messages and replies of a model call, for every provider. Messages are plain JSON and a stored format:

{role: "system" | "user", content, files?}
{role: "assistant", content, tool_calls?: [{id, name, args}], private?}
{role: "tool", content, tool_call_id, name}

`private` is data that a provider needs back unchanged, such as signed reasoning. No other provider ever receives it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from hames.journal.values import Json, JsonObject, Usage

Message: TypeAlias = JsonObject
ToolDefinition: TypeAlias = JsonObject  # {name, description, input_schema}


@dataclass(frozen=True, slots=True)
class RequestedCall:
    id: str  # Unique within the conversation.
    name: str  # The model chose this name, so there may be no such tool.
    args: JsonObject  # Not yet checked against the tool's schema.
    error: str | None = None  # Set if the call is incomplete. It must not run, and this text is its result.


@dataclass(frozen=True, slots=True)
class Reply:
    message: Message  # Ready to append to the conversation.
    text: str
    tool_calls: Sequence[RequestedCall]
    output: Json  # The validated JSON if there is an output schema and no tool call, or else the text.
    stop_reason: str  # "stop", "tool_calls" or "length".
    usage: Usage  # The total of all attempts.
    model: str  # The name of the entry that answered.

    @classmethod
    def from_json(cls, stored: JsonObject) -> "Reply":
        message = stored["message"]
        return cls(
            message,
            message["content"],
            [RequestedCall(**call) for call in message.get("tool_calls", ())],
            stored.get("output", message["content"]),
            stored["stop_reason"],
            Usage(**stored["usage"]),
            stored["model"],
        )


def system_message(text: str) -> Message:
    return {"role": "system", "content": text}


def user_message(text: str, files: Sequence[JsonObject] = ()) -> Message:
    return {"role": "user", "content": text, "files": list(files)} if files else {"role": "user", "content": text}


def assistant_message(text: str) -> Message:
    return {"role": "assistant", "content": text}


def tool_message(call: RequestedCall, result: str) -> Message:
    return {"role": "tool", "content": result, "tool_call_id": call.id, "name": call.name}


def with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    """Append `text` to the leading system message, because many chat templates allow only one."""
    if messages and messages[0]["role"] == "system":
        return [system_message(f"{messages[0]['content']}\n\n{text}"), *messages[1:]]
    return [system_message(text), *messages]
