"""The files that come with a user's message.

Each becomes one of the turn's `attachments` param, through which the model sees pictures and a workspace gets them all.
A document's text is added to the message, so that any model can read it. What cannot be shown is named there with the
reason and is no error, since clients send a conversation's old files again with every request.
"""

import asyncio
import base64
import mimetypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypeAlias
from urllib.parse import unquote_to_bytes

from starlette.exceptions import HTTPException

from hames.definitions.agents import AgentSpec
from hames.errors import UsageError
from hames.journal.secrets import shorten
from hames.journal.values import File, JsonObject
from hames.retrieval.documents import READERS, Unreadable, read_document
from hames.runtime.catalog import Runnable
from hames.runtime.objects import PythonAgent
from hames.server.dependencies import RequestContext
from hames.server.responses import safe_type

PARAM = "attachments"
MAX_FILES = 20
MAX_NAME_CHARS = 200
_UPLOAD = re.compile(r"(?:.*/v1/files/)?([0-9a-f]{64})(?:\?.*)?")
_DOCUMENT = re.compile(r'\n*<attachment name="([^"]*)">\n.*?\n</attachment>', re.DOTALL)


@dataclass(frozen=True, slots=True)
class Attachment:
    source: str  # A data URL, the id or address of an upload, or any other address.
    name: str | None = None
    content_type: str | None = None

    @classmethod
    def of_base64(cls, data: str, name: str | None, content_type: str | None) -> "Attachment":
        return cls(data if data.startswith("data:") else f"data:;base64,{data}", name, content_type)


Loaded: TypeAlias = File | str  # An address is passed on as text. Hames fetches nothing that a caller names.


async def with_attachments(
    ctx: RequestContext, agent: Runnable, text: str, params: Mapping[str, object] | None, sent: Sequence[Attachment]
) -> tuple[str, Mapping[str, object] | None]:
    """Return the message and the params with which to start the turn."""
    if len(sent) > MAX_FILES:
        raise UsageError(f"a message may have {MAX_FILES} files, and this one has {len(sent):,}")
    limit, max_bytes = ctx.engine.settings.server.max_body_bytes, ctx.engine.settings.server.max_upload_bytes
    if len(text) > limit:  # The body's own limit is larger on these routes, for the sake of files.
        raise HTTPException(413, f"the message's text is over the limit of {limit:,} characters")
    loaded: list[Loaded] = []
    for number, each in enumerate(sent, 1):
        loaded.append(await _load(ctx, each, number))
        if sum(len(file.data) for file in loaded if isinstance(file, File)) > max_bytes:
            raise HTTPException(413, f"the message's files are over the limit of {max_bytes:,} bytes")
    notes = [await asyncio.to_thread(_describe, each, _sees_pictures(agent), limit) for each in loaded]
    files = [each for each in loaded if isinstance(each, File)]
    return "\n\n".join(filter(None, [text, *notes])), {**(params or {}), PARAM: files} if files else params


def as_typed(request: JsonObject) -> str:
    """A turn's message as its user knows it, with only the name of each document."""
    return _DOCUMENT.sub(r"\n\n[\1]", request.get("message") or "").lstrip()


async def _load(ctx: RequestContext, sent: Attachment, number: int) -> Loaded:
    if sent.source.startswith("data:"):
        data, content_type = _read_data_url(sent.source, sent.name or f"file {number}")
    elif upload := _UPLOAD.fullmatch(sent.source):
        content_type, data = await ctx.runs.file_type(upload[1]), await ctx.runs.download({"file": upload[1]})
    else:
        return shorten(sent.source, 2000)
    content_type = safe_type(sent.content_type or content_type or mimetypes.guess_type(sent.name or "")[0])
    name = sent.name or f"file{number}{mimetypes.guess_extension(content_type) or ''}"
    return File(data, "".join(filter(str.isprintable, name)).replace('"', "'")[-MAX_NAME_CHARS:], content_type)


def _read_data_url(url: str, name: str) -> tuple[bytes, str]:
    header, _, body = url.removeprefix("data:").partition(",")
    try:
        data = base64.b64decode("".join(body.split()), validate=True) if header.endswith(";base64") else None
    except ValueError as error:
        raise UsageError(f"{shorten(name, MAX_NAME_CHARS)} is not valid base64: {error}") from None
    return unquote_to_bytes(body) if data is None else data, header.partition(";")[0]


def _sees_pictures(agent: Runnable) -> bool:
    is_adapted = isinstance(agent.source, PythonAgent) and agent.source.own_turn is not None
    return isinstance(agent.spec, AgentSpec) and agent.spec.agent.context.images and not is_adapted


def _describe(file: Loaded, sees_pictures: bool, max_chars: int) -> str:
    if isinstance(file, str):
        return f"[Linked, and not fetched: {file}]"
    if file.content_type.startswith("image/"):
        return f"[Attached: {file.name}]" if sees_pictures else f"[Attached: {file.name}. You cannot see pictures.]"
    suffixes = PurePosixPath(file.name).suffix.lower(), mimetypes.guess_extension(file.content_type)
    try:
        sections = read_document(next((each for each in suffixes if each in READERS), ".txt"), file.data)
    except (Unreadable, UsageError) as error:
        return f"[Attached: {file.name}. You cannot read it: {error}]"
    text = "\n\n".join("\n".join([*section.headings[-1:], section.text]).strip() for section in sections)
    return f'<attachment name="{file.name}">\n{shorten(text, max_chars)}\n</attachment>'
