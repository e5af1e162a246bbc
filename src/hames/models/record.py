"""The record of a model call, which is the `detail` of its step. Its fields are a stored format.

`attempts` has one object for each request sent. In a conversation, the long lists in a request body move to `sent`
and `tools`. The journal stores their items once, however many calls repeat them. `exact_request` rebuilds the body.
"""

import base64

from hames.errors import ModelError
from hames.journal.frozen import once_if_frozen
from hames.journal.secrets import Secrets, shorten
from hames.journal.values import Json, JsonObject, Usage, decode, encode, encode_item
from hames.models.endpoint import ModelEndpoint
from hames.models.provider import Completion, Request

MAX_RAW_CHARS = 1_000_000
ITEMIZED = ("messages", "tools", "sent")
_LONG_LISTS = ("messages", "tools", "contents", "input")


class CallRecord:
    def __init__(self, detail: JsonObject, *, itemized: bool) -> None:
        self._detail = detail
        self._itemized = itemized
        self._attempts: list[JsonObject] = detail.setdefault("attempts", [])

    def add(self, endpoint: ModelEndpoint, request: Request, took_s: float, waited_s: float) -> None:
        raw = request.raw_reply and shorten(request.raw_reply, MAX_RAW_CHARS)
        body = request.body and _without_files(request.body, request)
        fields = {
            "request_id": request.id,
            **endpoint.labels(),
            "url": request.url,
            "request": body,
            "status": request.status,
            "raw_reply": raw,
            "quirks": sorted(request.dialect.quirks) or None,
            "took": round(took_s, 6),
            "waited": round(waited_s, 3) or None,
        }
        attempt = {name: value for name, value in fields.items() if value is not None}
        if self._itemized and body:
            self._move_lists(attempt, endpoint.secrets)
        self._attempts.append(endpoint.secrets.redact(attempt))

    def add_skipped(self, endpoint: ModelEndpoint, error: ModelError) -> None:
        self._attempts.append(endpoint.labels())
        self.note_error(error)

    def note(self, **fields: object) -> None:
        """Add fields to the latest attempt."""
        self._attempts[-1] |= fields

    def note_error(self, error: ModelError) -> None:
        self.note(code=error.code, message=error.message)

    def note_reply(self, completion: Completion, usage: Usage) -> None:
        self.note(stop_reason=completion.stop_reason)
        self.note_usage(completion, usage)

    def note_usage(self, completion: Completion, usage: Usage) -> None:
        self.note(usage=usage.to_json())
        if completion.input_tokens != usage.input_tokens or completion.output_tokens != usage.output_tokens:
            self.note(usage_estimated=True)

    def note_mended(self, completion: Completion) -> None:
        if completion.mended:
            self.note(mended=list(completion.mended))

    def _move_lists(self, attempt: JsonObject, secrets: Secrets) -> None:
        body = attempt["request"] = dict(attempt["request"])
        spans = attempt["spans"] = {}
        for name in _LONG_LISTS:
            if isinstance(body.get(name), list):
                items = [_redacted(item, secrets) or item for item in body[name]]
                kept = self._detail.setdefault("tools" if name == "tools" else "sent", [])
                earlier = (each["spans"][name] for each in self._attempts if name in each.get("spans", ()))
                spans[name] = next((span for span in earlier if kept[span[0] : span[1]] == items), None)
                if spans[name] is None:
                    spans[name] = [len(kept), len(kept) + len(items)]
                    kept += items
                body[name] = None


@once_if_frozen
def _redacted(item: Json, secrets: Secrets) -> Json:
    """Return None if the item holds no secret, so that it does not keep a reference to itself."""
    return secrets.redact(item) if secrets.may_change(encode_item(item)) else None


def exact_request(detail: JsonObject, attempt: JsonObject) -> JsonObject | None:
    """Return the body that one attempt sent, or None if it sent nothing. Format 1 has the tools in `sent` too."""
    spans = attempt.get("spans", {}).items()
    lists = {name: detail[name if name in detail else "sent"][start:stop] for name, (start, stop) in spans}
    return attempt["request"] | lists if "request" in attempt else None


def _without_files(body: JsonObject, request: Request) -> JsonObject:
    """Replace each file's bytes with its digest, because the file is already in the store."""
    if not request.files:
        return body
    data = encode(body)
    for digest, file in request.files.items():
        for encoded in (base64.b64encode(file.data), base64.urlsafe_b64encode(file.data)):
            data = data.replace(encoded + b'"', f'<file {digest}>"'.encode()) if encoded else data
    shortened: JsonObject = decode(data)
    return shortened
