"""What particular vendors refuse, as one table, and the changes to a request that each quirk calls for.

A quirk applies from the start if the entry's provider, host or model matches its row. Behind a gateway or an alias
none of those may show the vendor, so a quirk is also learned from the vendor's refusal. Only the request changes. The
conversation in the journal stays as it is, so it can go on with any other model.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from hames.definitions.models import ModelSpec
from hames.journal.values import Json, JsonObject
from hames.models.messages import Message, assistant_message, user_message, with_instructions
from hames.models.outputs import json_text

Quirk: TypeAlias = Literal[
    "short_call_ids",
    "plain_call_ids",
    "no_user_after_tool",
    "reasoning_on_calls",
    "signature_on_calls",
    "history_needs_tools",
    "plain_tool_roots",
    "plain_property_names",
    "closed_outputs",
    "explicit_cache",
    "max_tokens_required",
    "streams_only",
    "fixed_temperature",
    "calls_in_tags",
    "calls_after_token",
    "instructions_hide_calls",
]


class _Row(NamedTuple):
    entries: str | None  # A pattern for "PROVIDER HOST MODEL".
    refusal: str | None  # A pattern for the vendor's error message.


_MISTRAL = r"mistral|mixtral|(code|dev|magi|mini)stral|pixtral"
_CLAUDE = r"^anthropic |claude"
_OPENAI = r"^openai\S* (|api\.openai\.com|\S+\.azure\.com) "
_TABLE: dict[Quirk, _Row] = {
    # A call's id is nine letters and digits.
    "short_call_ids": _Row(rf"^openai .*({_MISTRAL})", r"length of 9"),
    # A call's id is at most 40 letters, digits, `_` and `-`. Kimi's and Gemini's ids need not be.
    "plain_call_ids": _Row(rf"{_CLAUDE}|^bedrock |{_OPENAI}", r"(tool_use\.id|tool_calls\[\d+\]\.id).*(pattern|long)"),
    # A user's message may not follow a tool's result.
    "no_user_after_tool": _Row(rf"^openai .*({_MISTRAL})", r"role 'user' after role 'tool'"),
    # In thinking mode, every message with calls has `reasoning_content`, even one that another model wrote.
    "reasoning_on_calls": _Row(r"^openai (\S*deepseek|\S* deepseek-)", r"reasoning_content"),
    # Likewise for Gemini's signatures, on its Chat Completions endpoint.
    "signature_on_calls": _Row(r"^openai generativelanguage\.", r"missing a .?thought_signature"),
    # A request whose history has calls must also offer tools.
    "history_needs_tools": _Row(
        r"^(anthropic|bedrock) ", r"toolConfig field must be|must define .?tools|without .tools="
    ),
    # A tool's schema has no `oneOf`, `anyOf` or `allOf` at its root.
    "plain_tool_roots": _Row(rf"{_CLAUDE}|^bedrock |{_OPENAI}", r"oneOf.*at the top level"),
    # A tool's property names are at most 64 letters, digits, `_`, `.` and `-`.
    "plain_property_names": _Row(_CLAUDE, r"Property keys should match pattern"),
    # An enforced output schema closes every object, so a map could only be empty.
    "closed_outputs": _Row(rf"{_CLAUDE}|^bedrock ", None),
    # Nothing is cached unless the request asks for it, and a write costs more than plain input.
    "explicit_cache": _Row(r"^anthropic |^bedrock .*(claude|nova)", None),
    "max_tokens_required": _Row(r"^anthropic |^bedrock .*claude", None),
    # DashScope's thinking models.
    "streams_only": _Row(
        None, r"only supports? stream|stream(ing)?[ -]only|for non-streaming|stream\S* must be (set to )?true"
    ),
    # OpenAI's reasoning models.
    "fixed_temperature": _Row(None, r"unsupported (value|parameter): .temperature|temperature.? is deprecated"),
    # These models' chat templates leave out the calls in the history, so the calls go in the message's text.
    "calls_in_tags": _Row(r"^local .*smollm3", None),
    "calls_after_token": _Row(r"^local .*granite-3", None),
    # Its template says how to call a tool only in the default instructions, which a system message replaces.
    "instructions_hide_calls": _Row(r"^local .*granite-3", None),
}
_HOW_TO_CALL = "To use one of the available tools, reply only with <|tool_call|> followed by a JSON list of your calls."
_ID_SHAPES: dict[Quirk, re.Pattern[str]] = {
    "short_call_ids": re.compile(r"[A-Za-z0-9]{9}"),
    "plain_call_ids": re.compile(r"[A-Za-z0-9_-]{1,40}"),
}


def quirks_of(spec: ModelSpec) -> frozenset[Quirk]:
    entry = f"{spec.provider} {urlsplit(spec.base_url or '').hostname or ''} {spec.model}"
    return frozenset(name for name, row in _TABLE.items() if row.entries and re.search(row.entries, entry, re.I))


def quirks_shown_by(refusal: str) -> frozenset[Quirk]:
    return frozenset(name for name, row in _TABLE.items() if row.refusal and re.search(row.refusal, refusal, re.I))


def adapt_history(messages: Sequence[Message], quirks: Collection[Quirk], *, has_tools: bool) -> Sequence[Message]:
    if "instructions_hide_calls" in quirks and has_tools and messages[0]["role"] == "system":
        messages = with_instructions(messages, _HOW_TO_CALL)
    if not quirks or not any(message["role"] == "tool" for message in messages):
        return messages
    if "history_needs_tools" in quirks and not has_tools:
        return [_without_calls(message) for message in messages]
    if "calls_in_tags" in quirks:
        return [_with_result_in_tags(_with_calls_as_text(message, _in_tags)) for message in messages]
    if "calls_after_token" in quirks:
        return [_with_calls_as_text(message, lambda calls: f"<|tool_call|>{json_text(calls)}") for message in messages]
    if shape := next((shape for quirk, shape in _ID_SHAPES.items() if quirk in quirks), None):
        messages = [_with_ids_like(shape, message) for message in messages]
    return _with_reply_after_results(messages) if "no_user_after_tool" in quirks else messages


def _without_calls(message: Message) -> Message:
    if message["role"] == "tool":
        return user_message(f"[The result of {message['name']}] {message['content']}")
    if calls := message.get("tool_calls"):
        made = [f"[I called {call['name']} with {json_text(call['args'])}]" for call in calls]
        return assistant_message("\n".join([message["content"], *made]).strip())
    return message


def _with_calls_as_text(message: Message, spell: Callable[[list[JsonObject]], str]) -> Message:
    if calls := message.get("tool_calls"):
        return assistant_message(spell([{"name": call["name"], "arguments": call["args"]} for call in calls]))
    return message


def _in_tags(calls: list[JsonObject]) -> str:
    return "\n".join(f"<tool_call>\n{json_text(call)}\n</tool_call>" for call in calls)


def _with_result_in_tags(message: Message) -> Message:
    """The template shows a result as a user's turn. Without its tags, the model takes it for the user's words."""
    if message["role"] != "tool":
        return message
    return message | {"content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _with_ids_like(shape: re.Pattern[str], message: Message) -> Message:
    def fitted(id: str) -> str:
        return id if shape.fullmatch(id) else hashlib.sha256(id.encode("utf-8", "surrogatepass")).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": fitted(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": fitted(call["id"])} for call in calls]}
    return message


def _with_reply_after_results(messages: Sequence[Message]) -> list[Message]:
    spaced: list[Message] = []
    for message in messages:
        if message["role"] == "user" and spaced and spaced[-1]["role"] == "tool":
            spaced.append(assistant_message("I have the results."))
        spaced.append(message)
    return spaced


def has_open_part(schema: Json) -> bool:
    """Whether a schema allows keys that it does not name, or values of any type."""
    if not isinstance(schema, dict):
        return schema is True
    kinds = schema.get("type", [])
    if "object" in kinds and (schema.get("additionalProperties", not schema.get("properties")) is not False):
        return True
    if "patternProperties" in schema or schema.keys().isdisjoint(_SAY_A_TYPE):
        return True
    named = [each for key in ("properties", "$defs", "definitions") for each in schema.get(key, {}).values()]
    listed = [each for key in ("anyOf", "oneOf", "allOf", "prefixItems") for each in schema.get(key, ())]
    return any(map(has_open_part, [*named, *listed, schema.get("items")]))


_SAY_A_TYPE = ("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const")
