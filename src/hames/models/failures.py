"""Classifies provider failures: by the provider's error code first, then by HTTP status, then by message text."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping

from hames.clock import retry_after_s
from hames.errors import ModelError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject

MAX_QUOTED_CHARS = 600
LONGEST_RETRY_AFTER_S = 300.0
# The exceptions that reading a reply of an unexpected shape can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

# These codes mean that the provider is failing, not that it refused one request.
OUTAGES = frozenset({"overloaded", "unreachable", "timeout", "stream_stalled", "stream_broken", "bad_reply"})
_RETRYABLE = OUTAGES | {"throttled", "invalid_output"}

_CODES = {
    "out_of_quota": "insufficient_quota billing_hard_limit_reached billing_not_active billing_error arrearage "
    "insufficient_balance insufficient_credits exceeded_current_quota_error budget_exceeded",
    "context_overflow": "context_length_exceeded exceed_context_size_error request_too_large string_above_max_length",
    "content_filter": "content_filter content_policy_violation responsibleaipolicyviolation data_inspection_failed "
    "invalid_prompt",
    "bad_key": "invalid_api_key api_key_invalid authentication_error permission_error unauthenticated "
    "permission_denied accessdeniedexception unrecognizedclientexception expiredtokenexception",
    "model_not_found": "model_not_found deploymentnotfound model_decommissioned resourcenotfoundexception",
    "invalid_output": "tool_use_failed json_validate_failed output_parse_failed",
    "throttled": "rate_limit_exceeded rate_limit_error resource_exhausted throttlingexception",
    "overloaded": "overloaded_error engine_overloaded engine_overloaded_error unavailable serviceunavailableexception",
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_STATUSES = {
    401: "bad_key",
    402: "out_of_quota",
    403: "bad_key",
    404: "model_not_found",
    408: "timeout",
    409: "overloaded",
    429: "throttled",
    498: "overloaded",
    501: "bad_request",
    504: "timeout",
}
_MESSAGE_PATTERNS = {
    "context_overflow": re.compile(
        r"maximum (context|prompt|model) length|context (length|window|size)|(prompt|input) is too long"
        r"|too many (input )?tokens|exceeds the maximum number of tokens|range of input length|reduce the length",
        re.IGNORECASE,
    ),
    "out_of_quota": re.compile(r"credit balance|insufficient (balance|credits|funds)", re.IGNORECASE),
}
NEEDS_RESPONSES = 'set provider = "openai-responses" in its entry'
_HINTS = {
    "bad_key": "check its api_key",
    "model_not_found": "check its model and base_url",
    "context_overflow": 'shorten the input, or set on_overflow to "truncate" or "summarize"',
}


def failure(code: str, message: str, retry_after_s: float | None = None) -> ModelError:
    hinted = f"{message} ({_HINTS[code]})" if code in _HINTS else message
    retryable = code in _RETRYABLE and (retry_after_s or 0) <= LONGEST_RETRY_AFTER_S
    return ModelError(hinted, code=code, retryable=retryable, retry_after_s=retry_after_s)


def refusal(status: int | None, body: Json, headers: Mapping[str, str] | None = None, now: float = 0.0) -> ModelError:
    """Build the error for a refused request. `status` is None if the error came inside a stream or a 200 reply."""
    error = _error_object(body)
    text = shorten(" ".join(str(error.get("message") or error.get("detail") or body).split()), MAX_QUOTED_CHARS)
    if "v1/responses" in text:  # OpenAI serves some models, and tools with reasoning, only there.
        text += f" ({NEEDS_RESPONSES})"
    status = status or next((error[key] for key in ("status_code", "code") if _is_status(error.get(key))), None)
    message = f"HTTP {status}: {text}".removesuffix(": ") if status else text
    found = failure(_kind(status or 500, error, text), message, _requested_pause_s(headers or {}, error, now))
    found.details = {"status": status} if status else {}
    return found


def input_was_cut(counted: int) -> ModelError:
    message = (
        f"the server read only {counted:,} tokens of a longer prompt, and dropped the rest. Enlarge its window "
        "(OLLAMA_CONTEXT_LENGTH on Ollama), and give the entry that context_window"
    )
    return ModelError(message, code="context_overflow")


def invisible_characters(texts: Iterable[str]) -> list[str]:
    """List unprintable characters. Pasted text often has them, and some servers refuse them without saying why."""
    found = {char for text in texts for char in set(text) if not char.isprintable() and char not in "\t\n\r"}
    return [f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip() for char in sorted(found)[:10]]


def _error_object(body: Json) -> JsonObject:
    try:
        parsed = json.loads(body) if isinstance(body, str) else body
    except (ValueError, RecursionError):
        return {}
    if isinstance(parsed, list) and parsed:
        parsed = parsed[0]
    if not isinstance(parsed, dict):
        return {}
    error = parsed.get("error") or parsed
    if not isinstance(error, dict):
        return parsed | {"message": parsed.get("message") or error}
    return _with_upstream_cause(error)


def _with_upstream_cause(error: JsonObject) -> JsonObject:
    """OpenRouter says only that a provider failed, and has that provider's own error under `metadata.raw`."""
    metadata = error.get("metadata")
    if not (isinstance(metadata, dict) and (raw := metadata.get("raw"))):
        return error
    cause = _error_object(raw)
    message = f"{error.get('message')} ({metadata.get('provider_name', 'upstream')}): {cause.get('message') or raw}"
    return cause | {"message": message, "status_code": error.get("code")}


def _kind(status: int, error: JsonObject, text: str) -> str:
    details = _details(error)
    quotas = [str(each.get("violations")) for each in details]
    if any("PerDay" in quota for quota in quotas):
        return "out_of_quota"
    if status == 413 or (status == 429 and text.startswith("Request too large")):
        return "context_overflow"  # Such a 429 exceeds a whole minute's limit, so waiting cannot help.
    labels = [*(each.get("reason") for each in details), error.get("code"), error.get("type"), error.get("status")]
    if kind := next((_KINDS[label] for label in map(str.lower, map(str, labels)) if label in _KINDS), None):
        return kind
    if status in _STATUSES:
        return _STATUSES[status]
    otherwise = "overloaded" if status >= 500 else "bad_request"
    return next((kind for kind, pattern in _MESSAGE_PATTERNS.items() if pattern.search(text)), otherwise)


def _details(error: JsonObject) -> list[JsonObject]:
    details = error.get("details")
    return [each for each in details if isinstance(each, dict)] if isinstance(details, list) else []


def _is_status(value: Json) -> bool:
    return isinstance(value, int) and 400 <= value < 600


def _requested_pause_s(headers: Mapping[str, str], error: JsonObject, now: float) -> float | None:
    if (milliseconds := retry_after_s(headers.get("retry-after-ms", ""), now)) is not None:
        return milliseconds / 1000
    delays = (str(each["retryDelay"]) for each in _details(error) if "retryDelay" in each)
    return retry_after_s((headers.get("retry-after") or next(delays, "")).removesuffix("s"), now)
