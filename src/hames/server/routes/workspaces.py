"""Listing, reading and changing the files that agents work on."""

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from hames.server.dependencies import Segment, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse
from hames.server.routes.files import FileValue

router = APIRouter(prefix="/v1", tags=["workspaces"])

_BYTES = "application/octet-stream"
_BINARY = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}
# A browser must never run a file from a user or a model as a page of this server.
_HEADERS = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}


class Workspace(BaseModel):
    files: dict[str, FileValue] = Field(description="By their paths")


class WorkspacePath(BaseModel):
    path: str


@router.get("/runs/{id}/files", response_model=Workspace)
async def list_run_files(ctx: ThisRequest, run: VisibleRun) -> JsonResponse:
    """The workspace as this run has left it so far. `GET /v1/files/{file}` gives a file's bytes."""
    return JsonResponse({"files": await ctx.runs.workspaces.of_run(run.id)})


@router.get("/threads/{thread}/files", response_model=Workspace)
async def list_thread_files(ctx: ThisRequest, thread: Segment) -> JsonResponse:
    """The workspace as the thread's agent would find it now."""
    return JsonResponse({"files": await ctx.runs.workspaces.of_thread(thread)})


@router.get("/threads/{thread}/files/{path:path}", response_class=Response, responses={200: _BINARY})
async def read_thread_file(ctx: ThisRequest, thread: Segment, path: Segment) -> Response:
    return Response(await ctx.runs.workspaces.read(thread, path), media_type=_BYTES, headers=_HEADERS)


@router.put("/threads/{thread}/files/{path:path}", response_model=WorkspacePath, openapi_extra={"requestBody": _BINARY})
async def write_thread_file(ctx: ThisRequest, thread: Segment, path: Segment) -> JsonResponse:
    """The body is the file. An agent finds it when it next uses the workspace, even in mid-turn."""
    await ctx.runs.workspaces.write(thread, path, await ctx.request.body())
    return JsonResponse({"path": path})


@router.delete("/threads/{thread}/files/{path:path}", response_model=WorkspacePath)
async def delete_thread_file(ctx: ThisRequest, thread: Segment, path: Segment) -> JsonResponse:
    """The journals of earlier turns keep the file until they are erased."""
    await ctx.runs.workspaces.write(thread, path, None)
    return JsonResponse({"path": path})
