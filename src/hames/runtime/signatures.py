"""The signatures of webhooks. Each scheme is an HMAC-SHA256 over the raw body, which is compared in constant time."""

import base64
import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping

from hames.definitions.webhooks import Scheme, standard_key
from hames.errors import Unauthorized

WINDOW_S = 300  # Standard Webhooks and Stripe both recommend this.


def standard_headers(secret: str | None, id: str, now: float, body: bytes) -> dict[str, str]:
    """The headers of an outgoing webhook."""
    headers = {"webhook-id": id, "webhook-timestamp": (timestamp := str(int(now)))}
    return headers | ({"webhook-signature": _standard_signature(secret, id, timestamp, body)} if secret else {})


def verify(scheme: Scheme, secret: str, headers: Mapping[str, str], body: bytes, now: float) -> None:
    """Raise `Unauthorized` unless the secret's holder sent this body just now. Header names are in lower case."""
    match scheme:
        case "standard":
            id, timestamp = _header(headers, "webhook-id"), _header(headers, "webhook-timestamp")
            given = _header(headers, "webhook-signature").split()
            _require_match(_standard_signature(secret, id, timestamp, body), given)
            _require_recent(timestamp, now)
        case "github":
            expected = hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
            _require_match(f"sha256={expected}", [_header(headers, "x-hub-signature-256")])
        case "stripe":
            fields = [field.strip().partition("=") for field in _header(headers, "stripe-signature").split(",")]
            timestamp = next((value for name, _, value in fields if name == "t"), "")
            expected = hmac.new(secret.encode(), f"{timestamp}.".encode() + body, hashlib.sha256).hexdigest()
            _require_match(expected, (value for name, _, value in fields if name == "v1"))
            _require_recent(timestamp, now)


def _standard_signature(secret: str, id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(standard_key(secret), f"{id}.{timestamp}.".encode() + body, hashlib.sha256)
    return f"v1,{base64.b64encode(digest).decode()}"


def _header(headers: Mapping[str, str], name: str) -> str:
    if not (value := headers.get(name)):
        raise _refusal(f"the header {name} is missing")
    return value


def _require_match(expected: str, given: Iterable[str]) -> None:
    """A sender that is changing its secret signs with both the old and the new one."""
    if not any(hmac.compare_digest(expected.encode(), each.encode()) for each in given):
        raise _refusal("the signature does not match the body")


def _require_recent(timestamp: str, now: float) -> None:
    if not re.fullmatch(r"[0-9]{1,12}", timestamp) or abs(now - int(timestamp)) > WINDOW_S:
        raise _refusal(f"the signature's timestamp is not within {WINDOW_S} s of this server's clock")


def _refusal(reason: str) -> Unauthorized:
    return Unauthorized(reason, code="bad_signature")
