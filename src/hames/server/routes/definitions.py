"""Routes that describe the caller, the definitions that they may start, and the graphs of workflows."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from hames.definitions.base import label_of
from hames.definitions.workflow.spec import WorkflowSpec
from hames.errors import NotFound
from hames.journal.values import JsonObject
from hames.runtime.catalog import Runnable
from hames.server.dependencies import Segment, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse
from hames.server.shapes import Page
from hames.workflows.drawing import as_json

router = APIRouter(prefix="/v1", tags=["definitions"])


class Me(BaseModel):
    user: str
    tenant: str
    roles: list[str]
    permissions: list[str]


class Definition(BaseModel):
    name: str
    kind: str = Field(description="workflow, agent or python")
    version: str | None
    description: str
    params: dict[str, Any] | None = Field(description="A JSON Schema")


class Definitions(Page[Definition]):
    problems: list[str] = Field(description="For admins: why the files as they are now are not in use")


@router.get("/me", response_model=Me)
async def who_am_i(ctx: ThisRequest) -> JsonResponse:
    return JsonResponse({name: getattr(ctx.caller, name) for name in Me.model_fields})


@router.get("/definitions", response_model=Definitions)
async def list_definitions(ctx: ThisRequest) -> JsonResponse:
    """The workflows and agents that the caller may start."""
    items = list(map(_describe, await ctx.runs.definitions()))
    problems = ctx.server.reloader.problems if ctx.caller.is_admin else []
    return JsonResponse({"items": items, "next": None, "problems": problems})


@router.get("/definitions/{name}", response_model=Definition)
async def get_definition(ctx: ThisRequest, name: Segment) -> JsonResponse:
    return JsonResponse(_describe(await ctx.runs.definition(name)))


@router.get("/definitions/{name}/graph", response_model=dict[str, Any])
async def get_graph(ctx: ThisRequest, name: Segment) -> JsonResponse:
    """A workflow file's tasks and edges."""
    return _graph(await ctx.runs.definition(name))


@router.get("/runs/{id}/graph", response_model=dict[str, Any])
async def get_run_graph(ctx: ThisRequest, run: VisibleRun) -> JsonResponse:
    """The graph of the definition that the run started on."""
    if run.kind != "workflow":
        raise NotFound(f"run {run.id} is not of a workflow file, so it has no graph")
    return _graph((await ctx.engine.catalogs.of_snapshot(run.snapshot)).find(label_of(run.name, run.version)))


def _describe(entry: Runnable) -> JsonObject:
    return {name: getattr(entry, name) for name in Definition.model_fields}


def _graph(entry: Runnable) -> JsonResponse:
    if not isinstance(entry.spec, WorkflowSpec):
        raise NotFound(f"{entry.name} is not a workflow file, so it has no graph")
    return JsonResponse(as_json(entry.spec))
