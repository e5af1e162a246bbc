"""Builds the request of an HTTP tool, by placing each argument in the path, query, headers or body."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import quote, quote_plus, urlsplit

from yarl import URL

from hames.definitions.base import Effect
from hames.definitions.schema.checks import Violation
from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import off_loop, references, render, render_text
from hames.definitions.tools import PLACEHOLDER, SAFE_METHODS, OAuth, ToolSpec
from hames.journal.values import Json, JsonObject, encode, files_in, is_file
from hames.kernel.steps import Attempt
from hames.kernel.view import RunView
from hames.tools.contract import BadArguments, Transport, preparing_to_send, violation_details
from hames.tools.transports.http import HttpClient, HttpRequest, header_value
from hames.tools.transports.styles import Style, in_header, in_path, in_query
from hames.typed_call import load_files

_URL_PUNCTUATION = "%/:?#[]@!$&'()*+,;={}"


class ArgumentPlace(NamedTuple):
    where: str  # One of query, header, cookie and body. With body, the argument is the whole body.
    name: str
    style: Style | None = None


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
    path_styles: Mapping[str, Style] = field(default_factory=dict)
    field_styles: Mapping[str, Style] = field(default_factory=dict)  # For a form's fields.
    part_types: Mapping[str, str] = field(default_factory=dict)  # The content types of a multipart body's parts.
    file_encoding: str | None = None  # For a body that holds a file: multipart, or base64 inside JSON.
    cookies: Mapping[str, str] = field(default_factory=dict)
    auth: OAuth | None = None
    # The fields that a whole body declares, or that its items do if it is a list.
    body_fields: frozenset[str] = frozenset()
    body_is_list: bool = False
    bound: Mapping[str, Json] = field(default_factory=dict)  # Templates, by the name that a value is sent under.

    def binding(self, bind: Mapping[str, Json]) -> "HttpEndpoint":
        """The gate binds arguments by name. This binds what has none: a whole body's fields, and renamed parameters."""
        renamed = {place.name for name, place in self.places.items() if place.name != name}
        return replace(self, bound={name: each for name, each in bind.items() if name in renamed | self.body_fields})


def http_transport(client: HttpClient, endpoint: HttpEndpoint, effect: Effect) -> Transport:
    builder = _RequestBuilder(endpoint, effect)

    async def send(attempt: Attempt, args: JsonObject) -> object:
        with preparing_to_send():
            request = await builder.build(attempt.run, await with_bound(endpoint, attempt.run, args))
        return await client.call(attempt, request)

    return send


async def rendered_headers(endpoint: HttpEndpoint, run: RunView, args: JsonObject) -> Mapping[str, Json]:
    headers: JsonObject = await off_loop(render, endpoint.headers, {"args": args, "run": run.facts()})
    return headers


async def with_bound(endpoint: HttpEndpoint, run: RunView, args: JsonObject) -> JsonObject:
    if not endpoint.bound:
        return args
    values: JsonObject = await off_loop(render, endpoint.bound, {"args": args, "run": run.facts()})
    fields, args = {name: value for name, value in values.items() if name in endpoint.body_fields}, dict(args)
    for name, place in endpoint.places.items():
        if place.where != "body":
            args |= {name: values[place.name]} if place.name in values else {}
        elif fields and isinstance(body := args.get(name), list):
            args[name] = [item | fields if isinstance(item, dict) else item for item in body]
        elif fields and (isinstance(body, dict) or (body is None and not endpoint.body_is_list)):
            args[name] = (body or {}) | fields
    return args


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
        query = [pair for place, value in placed["query"] for pair in in_query(place.name, value, place.style)]
        headers = {**_placed_headers(placed["header"], placed["cookie"], endpoint.cookies), **headers}
        sent = {name: header_value(name, value) for name, value in headers.items() if value is not None}
        request = HttpRequest(endpoint.method, self._origin, sent, None, self._effect, auth=endpoint.auth)
        if endpoint.method in SAFE_METHODS:
            query += [pair for name, value in rest.items() for pair in in_query(name, value)]
        elif placed["body"] or rest or not endpoint.bodiless:
            content = placed["body"][0][1] if placed["body"] else rest
            request.body, content_type = await _encode_body(run, content, endpoint)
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

    def _url(self, args: JsonObject, query: list[str]) -> URL:
        pieces = PLACEHOLDER.split(self._target)
        target = "".join(
            _segment(piece, args, self._endpoint.path_styles.get(piece))
            if index % 2
            else quote(piece, _URL_PUNCTUATION)
            for index, piece in enumerate(pieces)
        )
        if query:
            target += ("&" if "?" in target else "?") + "&".join(query)
        return URL(f"{self._origin}{target}", encoded=True)


def _segment(name: str, args: JsonObject, style: Style | None) -> str:
    """Escape an argument as one path segment. "", "." and ".." are refused, because they would change the path."""
    text = in_path(name, args[name], style) if args.get(name) is not None else ""
    if text in ("", ".", ".."):
        reason = f"is part of the URL, so it may not be {repr(text) if text else 'missing or empty'}"
        raise BadArguments(f"{name} {reason}", details=violation_details([Violation(name, reason)]))
    return text


def _placed_headers(
    headers: list[tuple[ArgumentPlace, Json]], cookies: list[tuple[ArgumentPlace, Json]], fixed: Mapping[str, str]
) -> dict[str, str]:
    placed = {place.name: in_header(value, place.style) for place, value in headers if value is not None}
    pairs = [pair for place, value in cookies for pair in in_query(place.name, value, place.style)]
    if pairs := [*pairs, *(f"{name}={value}" for name, value in fixed.items())]:
        placed["Cookie"] = "; ".join(pairs)
    return placed


async def _encode_body(run: RunView, content: Json, endpoint: HttpEndpoint) -> tuple[bytes, str]:
    """Return the body and its content type."""

    async def as_base64(file: JsonObject) -> str:
        return base64.b64encode((await run.read_file(file)).data).decode()

    encoding = endpoint.encoding
    if endpoint.file_encoding and any(files_in(content)):
        if endpoint.file_encoding == "multipart":
            return await _multipart(run, content, endpoint)
        content = await load_files(content, as_base64)
    if encoding == "json" or encoding.endswith(("/json", "+json")):
        return encode(content), "application/json" if encoding == "json" else encoding
    if encoding == "form":
        styles = endpoint.field_styles
        pairs = [
            pair for name, value in content.items() for pair in in_query(name, value, styles.get(name), quote_plus)
        ]
        return "&".join(pairs).encode(), "application/x-www-form-urlencoded"
    if encoding == "multipart":
        return await _multipart(run, content, endpoint)
    if is_file(content):
        file = await run.read_file(content)
        return file.data, file.content_type if "*" in encoding else encoding
    return as_text(content).encode("utf-8", "replace"), encoding


async def _multipart(run: RunView, fields: JsonObject, endpoint: HttpEndpoint) -> tuple[bytes, str]:
    from aiohttp import FormData  # See the note on aiohttp in http.py.

    form = FormData(default_to_multipart=True, quote_fields=False)
    for name, value in fields.items():
        declared = endpoint.part_types.get(name)
        is_one_part = not isinstance(value, list) or (declared or "").endswith("json")
        for item in [value] if is_one_part else value:
            if is_file(item):
                file = await run.read_file(item)
                filename = _part_name(file.name)
                form.add_field(
                    _part_name(name), file.data, filename=filename, content_type=declared or file.content_type
                )
            elif item is not None:
                content_type = declared or ("application/json" if isinstance(item, dict | list) else None)
                form.add_field(_part_name(name), as_text(item), content_type=content_type)
    payload = form()
    return await payload.as_bytes(), payload.content_type


def _part_name(name: str) -> str:
    """Escape the name as browsers do, which keeps non-ASCII text readable."""
    return name.replace('"', "%22").replace("\r", "%0D").replace("\n", "%0A")


def fixed_headers(spec: ToolSpec) -> dict[str, str]:
    """The tool's headers that do not depend on a call's arguments or run."""
    return {name: render_text(value, {}) for name, value in spec.headers.items() if not references(value)}
