"""Parses whole and streamed Chat Completions replies, allowing for the quirks of many servers. It does no I/O."""

import contextlib
import json
import math
from dataclasses import dataclass, field

from hames.journal.values import Json, JsonObject
from hames.models.failures import MALFORMED, failure, refusal
from hames.models.live import LiveOutput
from hames.models.mending import MALFORMED_CALL
from hames.models.outputs import json_text
from hames.models.provider import MAX_REPLY_BYTES, Completion, RawCall

REASONING_FIELDS = ("reasoning_content", "reasoning")
_TEXT_FIELDS = ("content", "refusal", *REASONING_FIELDS)
_PRIVATE_FIELDS = (*REASONING_FIELDS, "reasoning_details", "extra_content")
_HEAD_FIELDS = ("id", "model", "system_fingerprint")
_STOP_REASONS = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
}
_CACHE_READS = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_input_tokens")
_ABORTED = ("error", "abort", "insufficient_system_resource", "network_error")
MAX_EVENT_LINES = 1000


def read_reply(reply: JsonObject) -> Completion:
    """Parse a whole reply. A reply of an unexpected shape raises one of `failures.MALFORMED`."""
    if reply.get("error") or reply.get("object") == "error":
        raise refusal(None, reply)
    choice = reply["choices"][0]
    finish = str(choice.get("finish_reason")).lower()
    if "malformed" in f"{finish} {choice.get('native_finish_reason')}".lower():  # Gemini, also through a gateway.
        malformed = Completion("", unusable=MALFORMED_CALL)
        _read_usage(malformed, reply.get("usage") or {})
        return malformed
    if choice.get("error"):
        raise refusal(None, choice)
    if finish in _ABORTED or choice.get("native_finish_reason") == "OTHER":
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
        may_be_unfinished=not choice.get("finish_reason"),
        model=_model_of(reply),
    )
    if finish in ("tool_calls", "function_call") and not calls:
        completion.stop_reason = "tool_calls"
    if message.get("refusal"):
        completion.text, completion.stop_reason = str(message["refusal"]), "content_filter"
    if usage := reply.get("usage"):
        _read_usage(completion, usage)
    return completion


def billed_part(reply: JsonObject) -> Completion | None:
    """What a failed reply has used. It is None if nothing shows that the model began to work."""
    billed = Completion("", model=_model_of(reply))
    with contextlib.suppress(*MALFORMED):
        _read_usage(billed, reply.get("usage") or {})
        message = reply["choices"][0]["message"]
        billed.text = "".join(text_of(message.get(name)) for name in _TEXT_FIELDS)
        billed.calls = [_call(call) for call in message.get("tool_calls") or ()]
    return billed if billed.text or billed.calls or billed.input_tokens or billed.output_tokens else None


def _model_of(reply: JsonObject) -> str | None:
    return name if isinstance(name := reply.get("model"), str) else None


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
    counts = usage | {name: count for name, count in details.items() if count}
    completion.cached_tokens = next(filter(None, (_count(counts.get(name)) for name in _CACHE_READS)), 0)
    completion.cache_write_tokens = next(filter(None, (_count(counts.get(name)) for name in _CACHE_WRITES)), 0)
    completion.reasoning_tokens = _count((usage.get("completion_tokens_details") or {}).get("reasoning_tokens")) or 0
    if completion.input_tokens is not None and (total := _count(usage.get("total_tokens"))):
        # xAI and Gemini bill reasoning as output, but count it only in the total.
        if (uncounted := total - completion.input_tokens - (completion.output_tokens or 0)) > 0:
            completion.reasoning_tokens = completion.reasoning_tokens or (uncounted if completion.output_tokens else 0)
            completion.output_tokens = total - completion.input_tokens
    elif completion.output_tokens is not None and completion.reasoning_tokens > completion.output_tokens:
        completion.output_tokens += completion.reasoning_tokens
    costs = [usage.get("cost")]
    if usage.get("is_byok"):  # OpenRouter's `cost` is then only its fee, and the vendor bills the rest.
        costs.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    known = [cost for cost in costs if isinstance(cost, int | float) and 0 <= cost < math.inf]
    if len(known) == len(costs):
        completion.usd = float(sum(known))


def _count(value: Json) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**40 else None


class ChatStream:
    """Assembles a reply from server-sent events. `feed` accepts their bytes split at any point."""

    def __init__(self, live: LiveOutput | None = None) -> None:
        self.started = False
        self.done = False
        self._live = live
        self._partial_line: list[bytes] = []
        self._partial_event: list[bytes] = []
        self._head: JsonObject = {}
        self._finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {}
        self._other_parts: list[JsonObject] = []
        self._reasoning_details: list[JsonObject] = []
        self._calls: list[_StreamedCall] = []

    @property
    def is_whole(self) -> bool:
        return self.started and not self._partial_event and (self.done or self._finish_reason is not None)

    def feed(self, chunk: bytes) -> None:
        *lines, rest = chunk.replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        self._partial_line.append(rest)
        for line in lines:
            if line and not self.done:
                self._read_line(line.removeprefix(b"\xef\xbb\xbf"))

    def reply(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", **{name: _joined(pieces) for name, pieces in self._texts.items()}}
        if self._other_parts:
            message["content"] = [*self._other_parts, {"type": "text", "text": message.get("content", "")}]
        if self._reasoning_details:
            message["reasoning_details"] = self._reasoning_details
        if self._calls:
            message["tool_calls"] = [call.to_json() for call in self._calls]
        return self._head | {"choices": [{"message": message, "finish_reason": self._finish_reason}]}

    def _read_line(self, line: bytes) -> None:
        # Not every server puts a blank line between events, so an event ends where its JSON does.
        name, _, data = line.partition(b":")
        if name not in (b"data", b"error"):
            return
        if data.strip() == b"[DONE]":
            self.done = True
        elif self._partial_event or data.lstrip().startswith(b"{"):
            self._partial_event.append(data)
            try:
                event = json.loads(b"\n".join(self._partial_event).decode("utf-8", "replace"))
            except ValueError:
                self.done = len(self._partial_event) > MAX_EVENT_LINES
                return
            self._partial_event.clear()
            self._read_event(event if name == b"data" else {"error": event})

    def _read_event(self, event: JsonObject) -> None:
        # Azure's first event names no model.
        self._head = {name: event[name] for name in _HEAD_FIELDS if event.get(name)} | self._head
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._head["usage"] = usage
        if event.get("error") or event.get("object") == "error":
            raise refusal(None, event)
        for choice in (event.get("choices") or ())[:1]:
            if choice.get("error"):
                raise refusal(None, choice)
            self._read_delta(choice.get("delta") or ({} if self.started else choice.get("message")) or {})
            self.started = True
            self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _read_delta(self, delta: JsonObject) -> None:
        if isinstance(parts := delta.get("content"), list):
            self._other_parts += [part for part in parts if part.get("type") != "text"]
            delta["content"] = text_of(parts)
        for name in _TEXT_FIELDS:
            if piece := delta.get(name):
                self._texts.setdefault(name, []).append(piece)
        if self._live:
            self._live.reasoning(delta.get("reasoning_content") or delta.get("reasoning") or "")
            self._live.text(delta.get("content") or "")
        for detail in delta.get("reasoning_details") or ():
            self._add_reasoning_detail(detail)
        legacy = delta.get("function_call") or {}
        for call in delta.get("tool_calls") or ([{"function": legacy}] if any(legacy.values()) else ()):
            self._read_call(call)

    def _add_reasoning_detail(self, detail: JsonObject) -> None:
        """Join the pieces of one reasoning block, because its signature covers the whole block."""
        last = self._reasoning_details[-1] if self._reasoning_details else None
        if not last or "data" in detail or any(last.get(key) != detail.get(key) for key in ("type", "index")):
            self._reasoning_details.append(detail)
            return
        for key, value in detail.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value

    def _read_call(self, delta: JsonObject) -> None:
        function = delta.get("function") or {}
        arguments = function.get("arguments")
        text = arguments if isinstance(arguments, str) else "" if arguments is None else json_text(arguments)
        piece = _StreamedCall(
            delta.get("index"), delta.get("id") or None, function.get("name") or "", [text] if text else []
        )
        call = self._call_continued_by(piece)
        if call is None and not (piece.id or piece.name or text):
            return
        if call is None or call.is_followed_by(piece):
            piece.name = piece.name or (call.name if call else "")
            self._calls.append(call := piece)
        else:
            call.extend(piece)
        call.extra = delta.get("extra_content") or call.extra
        if self._live:
            self._live.tool_call(call.name, text)

    def _call_continued_by(self, piece: "_StreamedCall") -> "_StreamedCall | None":
        same_index = [call for call in self._calls if piece.index in (None, call.index)]
        if same_index:
            return next((call for call in reversed(same_index) if piece.id and call.id == piece.id), same_index[-1])
        # A few servers increase the index with every chunk of the same call.
        return self._calls[-1] if self._calls and not (piece.id or piece.name or self._calls[-1].is_whole) else None


@dataclass(slots=True)
class _StreamedCall:
    index: Json
    id: str | None
    name: str
    arguments: list[str] = field(default_factory=list)
    extra: Json = None

    @property
    def is_whole(self) -> bool:
        if not (self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        try:
            json.loads("".join(self.arguments))
        except ValueError:
            return False
        return True

    def is_followed_by(self, piece: "_StreamedCall") -> bool:
        """Whether `piece` starts a new call, even though it has the same index as this call or no index."""
        if piece.name and piece.id and self.id and piece.id != self.id:
            return True
        if piece.name and self.name and piece.name != self.name:
            return bool(self.arguments) or piece.index is None
        if not (piece.arguments and piece.arguments[0].lstrip().startswith("{") and self.is_whole):
            return False
        repeats = piece.id is not None and piece.id == self.id and piece.arguments == ["".join(self.arguments)]
        return not repeats and (self.arguments != ["{}"] or bool(piece.name))

    def extend(self, piece: "_StreamedCall") -> None:
        self.id = self.id or piece.id
        if piece.name != self.name:
            self.name += piece.name
        if piece.arguments and piece.arguments[0].lstrip().startswith("{") and self.is_whole:
            self.arguments.clear()  # The old arguments were a placeholder, or the server is resending the call.
        self.arguments += piece.arguments

    def to_json(self) -> JsonObject:
        function = {"name": self.name, "arguments": _joined(self.arguments)}
        call = {"id": self.id, "type": "function", "function": function}
        return call | {"extra_content": self.extra} if self.extra else call


def _joined(pieces: list[str]) -> str:
    text = "".join(pieces)
    if len(text) > MAX_REPLY_BYTES:
        raise failure("reply_too_large", f"the reply is over {MAX_REPLY_BYTES:,} characters")
    # An emoji's two escapes may come in different chunks.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
