"""Builds the request of an HTTP tool, by placing each argument in the path, query, headers or body."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
from yarl import URL

from hames.definitions.base import Effect
from hames.definitions.schema.checks import Violation
from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import off_loop, references, render, render_text
from hames.definitions.tools import PLACEHOLDER, SAFE_METHODS, ToolSpec
from hames.journal.values import Json, JsonObject, encode, is_file
from hames.kernel.steps import Attempt
from hames.kernel.view import RunView
from hames.tools.contract import BadArguments, Transport, preparing_to_send, violation_details
from hames.tools.transports.http import HttpClient, HttpRequest, header_value

_URL_PUNCTUATION = "%/:?#[]@!$&'()*+,;={}"


class ArgumentPlace(NamedTuple):
    where: str  # One of query, header, cookie and body. With body, the argument is the whole body.
    name: str
    style: str | None = None  # For a query: explode, deepObject, json, or the separator between a list's items.


@dataclass(frozen=True, slots=True)
class HttpEndpoint:
    method: str
    url: str  # It may contain {placeholders}.
    headers: Mapping[str, Json]  # The values are templates over `args` and `run`.
    encoding: str = "json"  # One of json, form and multipart, or the media type of a body that is sent unchanged.
    places: Mapping[str, ArgumentPlace] = field(
        default_factory=dict
    )  # Other arguments go in the body, or a GET's query.
    bodiless: bool = False  # If no argument is left for the body, send no body rather than an empty one.


def http_transport(client: HttpClient, endpoint: HttpEndpoint, effect: Effect) -> Transport:
    builder = _RequestBuilder(endpoint, effect)

    async def send(attempt: Attempt, args: JsonObject) -> object:
        with preparing_to_send():
            request = await builder.build(attempt.run, args)
        return await client.call(attempt, request)

    return send


async def rendered_headers(endpoint: HttpEndpoint, run: RunView, args: JsonObject) -> Mapping[str, Json]:
    headers: JsonObject = await off_loop(render, endpoint.headers, {"args": args, "run": run.facts()})
    return headers


class _RequestBuilder:
    def __init__(self, endpoint: HttpEndpoint, effect: Effect) -> None:
        self._endpoint = endpoint
        self._effect = effect
        parts = urlsplit(endpoint.url)
        self._origin = URL(f"{parts.scheme}://{parts.netloc}")
        self._target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
        self._placeholders = PLACEHOLDER.findall(self._target)
        self._fixed_url = None if self._placeholders else self._url({}, [])
        self._headers_vary = any("{" in as_text(value) for value in endpoint.headers.values())
        self._sets_content_type = "content-type" in map(str.lower, endpoint.headers)

    async def build(self, run: RunView, args: JsonObject) -> HttpRequest:
        endpoint = self._endpoint
        headers = await rendered_headers(endpoint, run, args) if self._headers_vary else endpoint.headers
        placed, rest = self._split_by_place(args)
        query = [pair for place, value in placed["query"] for pair in _pairs(place.name, value, place.style)]
        headers = {**_placed_headers(placed["header"], placed["cookie"]), **headers}
        sent = {name: header_value(name, value) for name, value in headers.items() if value is not None}
        request = HttpRequest(endpoint.method, self._origin, sent, None, self._effect)
        if endpoint.method in SAFE_METHODS:
            query += [pair for name, value in rest.items() for pair in _pairs(name, value)]
        elif placed["body"] or rest or not endpoint.bodiless:
            content = placed["body"][0][1] if placed["body"] else rest
            request.body, content_type = await _encode_body(run, content, endpoint.encoding)
            if not self._sets_content_type:
                sent["Content-Type"] = header_value("Content-Type", content_type)
        request.url = self._fixed_url if self._fixed_url and not query else self._url(args, query)
        return request

    def _split_by_place(self, args: JsonObject) -> tuple[dict[str, list[tuple[ArgumentPlace, Json]]], JsonObject]:
        placed: dict[str, list[tuple[ArgumentPlace, Json]]] = {"query": [], "header": [], "cookie": [], "body": []}
        rest = {}
        for name, value in args.items():
            if place := self._endpoint.places.get(name):
                placed[place.where].append((place, value))
            elif name not in self._placeholders:
                rest[name] = value
        return placed, rest

    def _url(self, args: JsonObject, query: list[tuple[str, str]]) -> URL:
        pieces = PLACEHOLDER.split(self._target)
        target = "".join(
            _segment(piece, args) if index % 2 else quote(piece, _URL_PUNCTUATION) for index, piece in enumerate(pieces)
        )
        if query:
            target += ("&" if "?" in target else "?") + urlencode(query, quote_via=quote, errors="replace")
        return URL(f"{self._origin}{target}", encoded=True)


def _segment(name: str, args: JsonObject) -> str:
    """Escape an argument as one path segment. "", "." and ".." are refused, because they would change the path."""
    text = _joined(args[name]) if args.get(name) is not None else ""
    if text in ("", ".", ".."):
        reason = f"is part of the URL, so it may not be {repr(text) if text else 'missing or empty'}"
        raise BadArguments(f"{name} {reason}", details=violation_details([Violation(name, reason)]))
    return quote(text, safe="," if isinstance(args[name], list) else "", errors="replace")


def _joined(value: Json, separator: str = ",") -> str:
    return separator.join(map(as_text, value)) if isinstance(value, list) else as_text(value)


def _pairs(name: str, value: Json, style: str | None = None) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and style in ("explode", "deepObject"):
        for key, item in value.items():
            yield from _pairs(key if style == "explode" else f"{name}[{key}]", item, style)
    elif isinstance(value, list) and style in (None, "explode", "deepObject"):
        yield from ((name, as_text(item)) for item in value)
    elif value is not None:
        yield name, as_text(value) if style == "json" else _joined(value, style or ",")


def _placed_headers(
    headers: list[tuple[ArgumentPlace, Json]], cookies: list[tuple[ArgumentPlace, Json]]
) -> dict[str, str]:
    placed = {place.name: _joined(value) for place, value in headers if value is not None}
    if pairs := [f"{place.name}={quote(_joined(value), safe='')}" for place, value in cookies if value is not None]:
        placed["Cookie"] = "; ".join(pairs)
    return placed


async def _encode_body(run: RunView, content: Json, encoding: str) -> tuple[bytes, str]:
    """Return the body and its content type."""
    if encoding == "json" or encoding.endswith(("/json", "+json")):
        return encode(content), "application/json" if encoding == "json" else encoding
    if encoding == "form":
        pairs = [pair for name, value in content.items() for pair in _pairs(name, value)]
        return urlencode(pairs, errors="replace").encode(), "application/x-www-form-urlencoded"
    if encoding == "multipart":
        return await _multipart(run, content)
    if is_file(content):
        file = await run.read_file(content)
        return file.data, file.content_type if "*" in encoding else encoding
    return as_text(content).encode("utf-8", "replace"), encoding


async def _multipart(run: RunView, fields: JsonObject) -> tuple[bytes, str]:
    form = aiohttp.FormData(default_to_multipart=True, quote_fields=False)
    for name, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if is_file(item):
                file = await run.read_file(item)
                filename = _part_name(file.name)
                form.add_field(_part_name(name), file.data, filename=filename, content_type=file.content_type)
            elif item is not None:
                form.add_field(_part_name(name), as_text(item))
    payload = form()
    return await payload.as_bytes(), payload.content_type


def _part_name(name: str) -> str:
    """Escape the name as browsers do, which keeps non-ASCII text readable."""
    return name.replace('"', "%22").replace("\r", "%0D").replace("\n", "%0A")


def fixed_headers(spec: ToolSpec) -> dict[str, str]:
    """The tool's headers that do not depend on a call's arguments or run."""
    return {name: render_text(value, {}) for name, value in spec.headers.items() if not references(value)}
