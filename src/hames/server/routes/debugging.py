"""Routes to look into a run, to try one of its prompts again, and to save it as an eval case."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from hames.runs.debugging import MAX_TRIALS_SHOWN, DebuggingService
from hames.server.dependencies import Reply, ThisRequest, VisibleRun
from hames.server.responses import JsonResponse
from hames.server.shapes import Body, Label, Run, Status

MAX_SEQ = 2**53

router = APIRouter(prefix="/v1/runs/{id}", tags=["debugging"])

_SEQ = "The `seq` of the event with which the model call ended"


class ReadInFlight(BaseModel):
    path: str
    type: str
    offset: float = Field(description="Seconds from the run's creation to the start of this step")
    tool: str | None = None
    request: dict[str, Any] | None = Field(None, description="Of the step at `path`, unless it is very large")


class InFlight(BaseModel):
    items: list[ReadInFlight]


class OtherTurn(BaseModel):
    id: str
    status: Status


class Turn(BaseModel):
    previous: OtherTurn | None
    next: OtherTurn | None
    is_held: bool = Field(description="The run is queued behind an earlier turn")
    behind: OtherTurn | None = Field(description="That turn, if the caller sees it")


class EditedMessage(Body):
    index: int = Field(description="Its position in the recorded prompt, from 0")
    content: str


class NewTrial(Body):
    seq: int = Field(ge=0, le=MAX_SEQ, description=_SEQ)
    edits: list[EditedMessage] = Field([], description="With none, the same prompt is sent again")
    model: Label | None = Field(None, description="An entry of hames.toml. By default, the one that was asked")
    id: Label | None = Field(None, description="The same id with the same request gives the same trial")


class Trials(BaseModel):
    items: list[Run] = Field(description=f"The newest {MAX_TRIALS_SHOWN}")
    models: list[str] = Field(description="Those that a trial may use")


class DraftCase(BaseModel):
    case: dict[str, Any]
    datasets: list[str] | None = Field(description="Those in the project's `evals` folder; null if it may not save")


class NewCase(Body):
    dataset: str = Field(description="It is the file `evals/DATASET.jsonl`, which is made if need be")
    id: Label = Field("", description="By default, the run's")
    expected: Any = Field(None, description="In place of the run's output; null for none")
    expect: str | None = Field(None, description="An expression that must hold")


class SavedCase(BaseModel):
    file: str
    id: str
    added: bool = Field(description="False if the dataset already had this very case")


@router.get("/in-flight", response_model=InFlight)
async def list_reads_in_flight(
    ctx: ThisRequest, run: VisibleRun, path: Annotated[str | None, Query(max_length=2000)] = None
) -> JsonResponse:
    """The model calls and other reads that are under way. The journal has them only once they have ended."""
    return JsonResponse({"items": await DebuggingService(ctx.runs).in_flight(run, path)})


@router.get("/turn", response_model=Turn)
async def get_turn(ctx: ThisRequest, run: VisibleRun) -> JsonResponse:
    """The run's place in its thread."""
    return JsonResponse(await DebuggingService(ctx.runs).turn(run))


@router.post("/trials", response_model=Run)
async def start_trial(ctx: ThisRequest, run: VisibleRun, reply: Reply, trial: NewTrial) -> JsonResponse:
    """Ask the model again with an edited prompt, in a new run that calls no tool. It needs prompts:try."""
    edits = {edit.index: edit.content for edit in trial.edits}
    started = await DebuggingService(ctx.runs).start_trial(run, trial.seq, edits, model=trial.model, id=trial.id)
    return await reply(started.id)


@router.get("/trials", response_model=Trials)
async def list_trials(
    ctx: ThisRequest, run: VisibleRun, seq: Annotated[int, Query(ge=0, le=MAX_SEQ, description=_SEQ)]
) -> JsonResponse:
    """The trials of one model call, newest first. It needs prompts:try."""
    return JsonResponse(await DebuggingService(ctx.runs).trials(run, seq))


@router.get("/case", response_model=DraftCase)
async def get_case(ctx: ThisRequest, run: VisibleRun) -> JsonResponse:
    """A run that has ended, as a case for an eval's dataset."""
    service = DebuggingService(ctx.runs)
    return JsonResponse({"case": await service.case(run), "datasets": await service.datasets()})


@router.post("/case", response_model=SavedCase)
async def save_case(ctx: ThisRequest, run: VisibleRun, new: NewCase) -> JsonResponse:
    """Add the run to a dataset in the project's folder. It needs evals:write."""
    changes = new.model_dump(exclude={"dataset"}, exclude_unset=True)
    return JsonResponse(await DebuggingService(ctx.runs).save_case(run, new.dataset, changes))
