"""Writes a value into a path, a query, a form or a header, in the styles that OpenAPI defines."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from hames.definitions.templates.engine import as_text
from hames.journal.values import Json, encode

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
_RESERVED = ":/?@!$'()*,;"  # Those that `allowReserved` lets through, and that mean nothing in a query.


class Style(NamedTuple):
    name: str  # One of OpenAPI's styles, or `json` for a parameter that has `content`.
    explode: bool = False
    allow_reserved: bool = False


def in_path(name: str, value: Json, style: Style | None) -> str:
    escape = partial(quote, safe="", errors="replace")
    if style is None:  # Without a document, an object is sent as JSON.
        style = Style("json" if isinstance(value, dict) else "simple")
    pieces = _pieces(value, style, escape)
    if style.name == "label":
        return "." + ("." if style.explode else ",").join(pieces)
    if style.name != "matrix":
        return ",".join(pieces)
    if style.explode and isinstance(value, dict):
        return "".join(f";{piece}" for piece in pieces)
    values = pieces if style.explode else [",".join(pieces)]
    return "".join(f";{escape(name)}={each}".removesuffix("=") for each in values)


def in_header(value: Json, style: Style | None) -> str:
    return ",".join(_pieces(value, style or Style("simple"), str))


def in_query(name: str, value: Json, style: Style | None = None, quoting: Callable[..., str] = quote) -> Iterator[str]:
    """Yield escaped `name=value` pairs. With no style, a list repeats its name and an object is sent as JSON."""
    escape = partial(quoting, safe=_RESERVED if style and style.allow_reserved else "", errors="replace")
    if value is None:
        return
    if style is None:
        yield from (
            f"{escape(name)}={escape(as_text(each))}" for each in (value if isinstance(value, list) else [value])
        )
    elif style.name == "deepObject" and isinstance(value, dict | list):
        # OpenAPI defines only one level. Deeper ones are written as Stripe, Rails and PHP read them.
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from in_query(f"{name}[{key}]", item, style, quoting)
    elif style.explode and isinstance(value, dict):
        for key, item in value.items():
            yield from in_query(key, item, style, quoting)
    elif style.explode:
        yield from (f"{escape(name)}={piece}" for piece in _pieces(value, style, escape))
    else:
        yield f"{escape(name)}={_DELIMITERS.get(style.name, ',').join(_pieces(value, style, escape))}"


def _pieces(value: Json, style: Style, escape: Callable[[str], str]) -> list[str]:
    """The escaped parts that a style's delimiter joins."""
    if style.name == "json":
        return [escape(encode(value).decode("utf-8", "replace"))]
    if isinstance(value, dict):
        pairs = [(escape(key), escape(as_text(item))) for key, item in value.items() if item is not None]
        return [f"{key}={text}" for key, text in pairs] if style.explode else [each for pair in pairs for each in pair]
    return [escape(as_text(item)) for item in (value if isinstance(value, list) else [value])]
