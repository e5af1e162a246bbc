"""Reads a Chat Completions reply, in all the ways that servers bend it."""

import math

from hames.journal.values import Json, JsonObject
from hames.models.exchange import Completion, RawCall
from hames.models.failures import failure, refusal

REASONING_FIELDS = ("reasoning_content", "reasoning")
_PRIVATE_FIELDS = (*REASONING_FIELDS, "reasoning_details", "extra_content")
_STOP_REASONS = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
}
_ABORTED = ("error", "abort", "insufficient_system_resource", "network_error")


def read_reply(reply: JsonObject) -> Completion:
    """A reply of another shape raises one of `MALFORMED`."""
    if reply.get("error") or reply.get("object") == "error":
        raise refusal(None, reply)
    choice = reply["choices"][0]
    finish = str(choice.get("finish_reason")).lower()
    if choice.get("error"):
        raise refusal(None, choice)
    if finish in _ABORTED:
        raise failure("overloaded", f"the provider gave up in the middle of its reply ({finish})")
    message = choice["message"] if finish != "content_filter" else choice.get("message") or {}
    calls = message.get("tool_calls") or []
    if not calls and (message.get("function_call") or {}).get("name"):
        calls = [{"function": message["function_call"]}]
    completion = Completion(
        text_of(message.get("content")),
        [_call(call) for call in calls],
        _STOP_REASONS.get(finish, "stop"),
        _private(message, calls),
    )
    if message.get("refusal"):
        completion.text, completion.stop_reason = str(message["refusal"]), "content_filter"
    if usage := reply.get("usage"):
        _read_usage(completion, usage)
    return completion


def text_of(content: Json) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or () if part.get("type") == "text")


def _call(call: JsonObject) -> RawCall:
    function = call["function"]
    return RawCall(str(call.get("id") or "") or None, str(function.get("name") or ""), function.get("arguments"))


def _private(message: JsonObject, calls: list[JsonObject]) -> JsonObject | None:
    private: JsonObject = {}
    fields = {name: message[name] for name in _PRIVATE_FIELDS if message.get(name)}
    if isinstance(content := message.get("content"), list) and any(part.get("type") != "text" for part in content):
        fields["content"] = content
    if fields:
        private["fields"] = fields
    if any(call.get("extra_content") for call in calls):
        private["calls"] = [{name: call[name] for name in _PRIVATE_FIELDS if call.get(name)} for call in calls]
    return private or None


def _read_usage(completion: Completion, usage: JsonObject) -> None:
    details = usage.get("prompt_tokens_details") or {}
    completion.input_tokens = _count(usage.get("prompt_tokens"))
    completion.output_tokens = _count(usage.get("completion_tokens"))
    completion.cached_tokens = _count(details.get("cached_tokens")) or 0
    completion.cache_write_tokens = _count(details.get("cache_write_tokens")) or 0
    if isinstance(cost := usage.get("cost"), int | float) and 0 <= cost < math.inf and not usage.get("is_byok"):
        completion.usd = float(cost)


def _count(value: Json) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**40 else None
