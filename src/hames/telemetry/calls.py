"""A model call or tool call as the journal recorded it, in the form that both metrics and traces use."""

from dataclasses import dataclass

from hames.journal import blobs
from hames.journal.events import Event
from hames.journal.values import JsonObject
from hames.store.store import Store

MODEL_STEPS = frozenset({"model", "speech", "transcription"})
CALL_STEPS = MODEL_STEPS | {"tool", "http_get", "email_send"}

# Calls with these errors never reached a tool, and a model may have invented the tool's name.
REFUSALS = ("unknown_tool", "not_in_stage", "forbidden", "bad_arguments", "template")
_TOOL_OUTCOMES = {
    None: "ok",
    "bad_output": "invalid_output",
    "not_ok": "invalid_output",
    "timeout": "timeout",
    "tool_down": "skipped",
    "tool_busy": "skipped",
}


@dataclass(slots=True)
class RecordedCall:
    outcome: JsonObject  # The data of the call's outcome event.
    request: JsonObject
    detail: JsonObject

    @property
    def is_model(self) -> bool:
        return self.outcome["type"] in MODEL_STEPS

    @property
    def error_code(self) -> str | None:
        return self.outcome["error"]["code"] if "error" in self.outcome else None

    @property
    def tool(self) -> str:
        return str(self.request.get("tool") or self.outcome["type"])

    @property
    def tool_outcome(self) -> str:
        return "refused" if self.error_code in REFUSALS else _TOOL_OUTCOMES.get(self.error_code, "error")

    @property
    def retries(self) -> int:
        """A chat step records every attempt. Other steps record only the attempts that were retried."""
        noted = len(self.detail.get("attempts", ()))
        return max(noted - 1, 0) if self.outcome["type"] == "model" else noted

    @property
    def model_attempts(self) -> list[JsonObject]:
        """The recorded attempts. A speech or transcription step records less, and counts as one attempt."""
        if self.outcome["type"] == "model":
            return list(self.detail.get("attempts", ()))
        if not self.is_model or "entry" not in self.detail:
            return []
        fields = {"took": self.outcome.get("took"), "usage": self.outcome.get("usage"), "code": self.error_code}
        return [self.detail | {name: value for name, value in fields.items() if value is not None}]

    @property
    def met_content_filter(self) -> bool:
        return self.is_model and any(attempt_outcome(each) == "content_filter" for each in self.model_attempts)


def attempt_outcome(attempt: JsonObject) -> str:
    """A content filter may refuse the request (an error code) or cut off the reply (a stop reason)."""
    return "content_filter" if attempt.get("stop_reason") == "content_filter" else str(attempt.get("code", "ok"))


async def load_call(store: Store, tenant: str, outcome: Event, asked: Event | None) -> RecordedCall:
    """`asked` is the call's intent, if it had one. A conversation's messages are not loaded from their blobs."""
    request = await _field(store, tenant, (asked or outcome).data, "request")
    return RecordedCall(outcome.data, request, await _field(store, tenant, outcome.data, "detail"))


def holds_request(event: Event) -> bool:
    return "request" in event.data or "request" in event.data.get(blobs.REFERENCES, ())


async def _field(store: Store, tenant: str, data: JsonObject, name: str) -> JsonObject:
    if digest := data.get(blobs.REFERENCES, {}).get(name):
        data = await store.blobs.restore(tenant, {blobs.REFERENCES: {name: digest}})
    return data.get(name) or {}
