"""Uploads and downloads."""

import asyncio
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.datastructures import UploadFile

from hames.errors import UsageError
from hames.journal.blobs import file_to_blob
from hames.journal.values import File
from hames.server.auth import UPLOADS
from hames.server.dependencies import Segment, ThisRequest
from hames.server.responses import BYTES, JsonResponse, safe_type
from hames.server.shapes import Label
from hames.store.tables.blobs import uploader

router = APIRouter(prefix=UPLOADS, tags=["files"])

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_FORM = {"schema": {"type": "object", "required": ["file"], "properties": {"file": _BINARY["schema"]}}}
# A browser must never run a file from a user or a tool as a page of this server.
_DOWNLOAD_HEADERS = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox; default-src 'none'"}


class FileValue(BaseModel):
    file: str
    name: str
    content_type: str
    size: int


@router.post(
    "",
    response_model=FileValue,
    openapi_extra={"requestBody": {"content": {"multipart/form-data": _FORM, BYTES: _BINARY}}},
)
async def upload_file(ctx: ThisRequest, name: Label | None = None) -> JsonResponse:
    """The body is the file, or a form with one file. Put the response in a run's params to use the file."""
    data, sent_name, content_type, is_for_openai = await _read_upload(ctx.request)
    file = File(data, name or sent_name or "file", safe_type(content_type))
    value, blob = await asyncio.to_thread(file_to_blob, file)
    await ctx.engine.store.blobs.put(ctx.caller.tenant, uploader(ctx.caller.user), blob)
    if is_for_openai:
        now = int(ctx.engine.host.clock.now())
        value |= {"id": value["file"], "object": "file", "filename": file.name, "bytes": len(data), "created_at": now}
    return JsonResponse(value)


@router.get("/{file}", response_class=Response, responses={200: {"content": {"*/*": _BINARY}}})
async def download_file(ctx: ThisRequest, file: Segment, name: Label | None = None) -> Response:
    """`name` is the name under which a browser saves the file."""
    content_type = await ctx.runs.file_type(file)
    data = await ctx.engine.store.blobs.get(ctx.caller.tenant, file)
    disposition = f"attachment; filename*=UTF-8''{quote(name or file, safe='')}"
    headers = {"Content-Type": safe_type(content_type), "Content-Disposition": disposition, **_DOWNLOAD_HEADERS}
    return Response(data, headers=headers)


async def _read_upload(request: Request) -> tuple[bytes, str | None, str | None, bool]:
    """The last value says whether the form has a `purpose`, as from OpenAI's clients, which expect an `id`."""
    content_type = request.headers.get("content-type", "")
    if not content_type.startswith("multipart/form-data"):
        return await request.body(), None, None if "x-www-form" in content_type else content_type, False
    async with request.form(max_files=1) as form:
        for part in form.values():
            if isinstance(part, UploadFile):
                return await part.read(), part.filename, part.content_type, "purpose" in form
    raise UsageError("the form holds no file")
