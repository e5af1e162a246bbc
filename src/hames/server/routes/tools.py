"""Tools: their health, and calling one directly."""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from hames.server.dependencies import RunReply, Segment, ThisRequest, WaitSeconds
from hames.server.responses import JsonResponse
from hames.server.shapes import Label, Page, Run
from hames.tools.contract import BadArguments

router = APIRouter(prefix="/v1/tools", tags=["tools"])


class ToolPage(Page[dict[str, Any]]):
    pass


@router.get("", response_model=ToolPage)
async def list_tools(call: ThisRequest) -> JsonResponse:
    """Each version of each tool that the caller may use or oversee, with its state and recent latency."""
    return JsonResponse({"items": await call.runs.tools(), "next": None})


@router.get("/{name}", response_model=dict[str, Any])
async def get_tool(call: ThisRequest, name: Segment) -> JsonResponse:
    """One that the caller may call directly, with its `input_schema`."""
    return JsonResponse(vars(await call.runs.tool(name)))


@router.post("/{name}/call", response_model=Run)
async def call_tool(
    call: ThisRequest,
    name: Segment,
    body: Annotated[dict[str, Any] | None, Body()] = None,
    id: Label | None = None,
    wait_s: WaitSeconds = 60,
) -> JsonResponse:
    """The body is the arguments, bare or as `{args}`. The call is a run, and `id` makes it safe to repeat."""
    reply, tool, args = RunReply(call, wait_s), await call.runs.tool(name), body or {}
    is_wrapped = list(args) == ["args"] and isinstance(args["args"], dict)
    if is_wrapped and "args" not in tool.input_schema.get("properties", ()):
        args = args["args"]
    run = await reply.view((await call.runs.call_tool(name, args, id=id)).id)
    # Some show only as the call is made: those that fit the schema, but not the tool's URL, headers or key.
    if run["error"] and run["error"]["code"] == BadArguments.code:
        raise BadArguments(run["error"]["message"])
    return JsonResponse(run)
