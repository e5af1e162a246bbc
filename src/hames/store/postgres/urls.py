"""libpq's connection parameters. asyncpg would send those that it does not know to the server, as settings."""

import socket
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit

from hames.errors import UsageError

CONNECT_TIMEOUT_S = 10
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_NUMBERS = ("connect_timeout", "keepalives", *_TCP_OPTIONS)
# The driver lacks these features. Each may stand in a URL with a value that does not insist on it.
_LACKING = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "sslcompression": ("0",),
    "sslsni": ("1",),
    "sslcertmode": ("allow",),
    "load_balance_hosts": ("disable",),
    "client_encoding": ("utf8", "utf-8", "auto"),
    **dict.fromkeys(("hostaddr", "require_auth", "requirepeer", "requiressl", "sslcrldir", "replication"), ()),
}
# Hames finds its own stalled connections by their name, so it sets that itself.
_REPLACED = ("application_name", "fallback_application_name")


@dataclass(frozen=True, slots=True)
class Address:
    url: str  # with only the parameters that asyncpg or the server knows
    connect_timeout_s: float
    socket_options: list[tuple[int, int, int]]


def parse_url(url: str) -> Address:
    base, _, query = url.partition("?")
    parameters = dict(parse_qsl(query))
    numbers = {name: _number(name, parameters.pop(name)) for name in _NUMBERS if name in parameters}
    for name in _LACKING.keys() & parameters.keys():
        if (value := parameters.pop(name)).lower() not in _LACKING[name]:
            remedy = "; sslmode=verify-full also proves who the server is" if name == "channel_binding" else ""
            message = f"the store's URL has {name}={value}, which Hames does not support. Remove it{remedy}"
            raise UsageError(message, code="bad_store")
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, min(numbers.get("keepalives", 1), 1))] + [
        (socket.IPPROTO_TCP, getattr(socket, option), numbers[name])
        for name, option in _TCP_OPTIONS.items()
        if numbers.get(name) and hasattr(socket, option)
    ]
    kept = urlencode({name: value for name, value in parameters.items() if name not in _REPLACED})
    return Address(f"{base}?{kept}" if kept else base, numbers.get("connect_timeout") or CONNECT_TIMEOUT_S, options)


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise UsageError(f"{name} in the store's URL must be a whole number, not {text!r}", code="bad_store")
    return int(text)
