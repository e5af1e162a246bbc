"""A reply's bytes as a value: JSON, text or a file."""

import json
from contextlib import suppress
from pathlib import PurePosixPath

import aiohttp

from hames.journal.values import File
from hames.tools.contract import UnusableReply

_TEXT_SUFFIXES = ("/xml", "+xml", "/yaml", "/x-yaml", "/javascript", "/x-ndjson", "/x-www-form-urlencoded")


def decode_reply(response: aiohttp.ClientResponse, body: bytes) -> object:
    declared = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    is_text = declared.startswith("text/") or (declared.endswith(_TEXT_SUFFIXES) and not declared.startswith("image/"))
    if not body:
        return "" if is_text else None
    if declared.endswith(("/json", "+json")):
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UnusableReply(f"the reply is declared as JSON, and is not: {error}") from None
    disposition = response.content_disposition
    if is_text and not (disposition and disposition.type == "attachment"):
        with suppress(LookupError, ValueError):  # an unknown or wrong charset leaves a file, so nothing is garbled
            return body.decode(response.charset or "utf-8").removeprefix("\ufeff")
    if not declared:
        with suppress(UnicodeDecodeError):
            return json_or_text(body.decode("utf-8-sig"))
    name = (disposition and disposition.filename) or response.url.name
    return File(body, PurePosixPath(name.replace("\\", "/")).name or "file", response.content_type)


def json_or_text(text: str) -> object:
    """For output that comes with no word of its type."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
