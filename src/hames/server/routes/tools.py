"""Routes to list tools with their health, and to call a tool directly."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body

from hames.server.dependencies import RunReply, Segment, TagsInQuery, ThisRequest, WaitSeconds
from hames.server.responses import JsonResponse
from hames.server.shapes import Label, Page, Priority, Run, timestamp
from hames.tools.contract import BadArguments

router = APIRouter(prefix="/v1/tools", tags=["tools"])


class ToolPage(Page[dict[str, Any]]):
    pass


@router.get("", response_model=ToolPage)
async def list_tools(ctx: ThisRequest) -> JsonResponse:
    """Each version of each tool that the caller may use or oversee, with its state and recent latency."""
    return JsonResponse({"items": await ctx.runs.tools(), "next": None})


@router.get("/{name}", response_model=dict[str, Any])
async def get_tool(ctx: ThisRequest, name: Segment) -> JsonResponse:
    """Get a tool that the caller may call directly, with its `input_schema`."""
    return JsonResponse(vars(await ctx.runs.tool(name)))


@router.post("/{name}/call", response_model=Run)
async def call_tool(
    ctx: ThisRequest,
    name: Segment,
    tags: TagsInQuery,
    body: Annotated[dict[str, Any] | None, Body()] = None,
    id: Label | None = None,
    priority: Priority | None = None,
    start_at: datetime | None = None,
    wait_s: WaitSeconds = 60,
) -> JsonResponse:
    """The body is the arguments, bare or as `{args}`. The call is a run, and `id` makes it safe to repeat."""
    reply, tool, args = RunReply(ctx, wait_s), await ctx.runs.tool(name), body or {}
    is_wrapped = list(args) == ["args"] and isinstance(args["args"], dict)
    if is_wrapped and "args" not in tool.input_schema.get("properties", ()):
        args = args["args"]
    started = await ctx.runs.call_tool(name, args, id=id, tags=tags, priority=priority, start_at=timestamp(start_at))
    run = await reply.view(started.id)
    # Arguments can fit the schema but not the tool's URL, headers or key. Only the call itself finds that out.
    if run["error"] and run["error"]["code"] == BadArguments.code:
        raise BadArguments(run["error"]["message"])
    return JsonResponse(run)
