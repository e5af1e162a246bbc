"""The request and response models that several routes share, as the OpenAPI document shows them."""

from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

from hames.definitions.flow import MAX_PRIORITY

Item = TypeVar("Item")
Status = Literal["queued", "running", "waiting", "blocked", "succeeded", "failed", "cancelled"]
TaskStatus = Literal[
    "pending", "running", "waiting", "blocked", "succeeded", "degraded", "skipped", "failed", "cancelled"
]
Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9a-f]{32}$", description="The `next` of the page before")]
PageSize = Annotated[int, Query(ge=1, le=500)]
Priority = Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher goes first")]
Warnings = Annotated[list[str], Field(description="If there are any, such as a query parameter that was ignored")]


def timestamp(time: datetime | None) -> float | None:
    """A time with no zone is in UTC."""
    return None if time is None else time.replace(tzinfo=time.tzinfo or UTC).timestamp()


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


# Each route declares its own subclass, because generated clients use the subclass's name.
class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass it as `cursor` for more; null on the last page")
    warnings: Warnings = []


class Problem(BaseModel):
    title: str
    status: int
    code: str = Field(description="Stable: match on this")
    detail: str


class KeyUse(BaseModel):
    run: str | None = Field(description="Null if that run has been erased")
    has_ended: bool


class Wait(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    kind: Literal["signal", "approval", "question", "timer", "child", "in_doubt", "diverged", "crashing", "undo_failed"]
    path: str
    since: str
    until: str | None = Field(None, description="When a timer is due, or another wait times out")
    message: str | None = None
    signal: str | None = Field(None, description="For a signal: its name")
    schema_: Any = Field(
        None, alias="schema", description="The JSON Schema of a signal's data, an approval's args or a doubt's output"
    )
    tool: str | None = Field(None, description="For an approval or a doubt, if it is about a tool")
    args: Any = Field(None, description="For an approval or a doubt: what is asked for, or was sent")
    permission: str | None = Field(None, description="For an approval: what lets one answer it")
    untrusted: str | None = Field(None, description="For an approval: the untrusted tool because of which it is asked")
    when: str | None = Field(None, description="For an approval: the guard because of which it is asked")
    item: str | None = Field(None, description="For a signal under `for_each`: its element, as short text")
    key: str | None = Field(None, description="For a doubt: the idempotency key. For an approval: the tool's `key`")
    key_use: KeyUse | None = Field(None, description="For an approval: a call that was already sent under its `key`")
    blocked_by: str | None = Field(None, description="For a timer or a child: the run that needs someone first")
    is_stuck: bool = Field(False, description="For a child: `blocked_by` is blocked, and not merely waiting")
    child: str | None = Field(None, description="For a child: its id")
    error: str | None = Field(
        None, description="For a timer after which `reconcile` is asked again: why the call failed"
    )
    traceback: str | None = Field(None, description="For an effect: where the call raised, or was when it timed out")
    recorded: Any = Field(None, description="For a diverged run: the request in its journal")
    current: Any = Field(None, description="For a diverged run: the request that the code now makes")


class Failure(BaseModel):
    code: str
    message: str
    path: str | None


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int
    usd: float | None
    cache_read_tokens: int = Field(0, description="A part of input_tokens; left out if 0")
    cache_write_tokens: int = Field(0, description="A part of input_tokens; left out if 0")
    reasoning_tokens: int = Field(0, description="A part of output_tokens; left out if 0")


class Child(BaseModel):
    id: str
    name: str
    status: Status
    detached: bool


class Citation(BaseModel):
    id: str
    verified: bool = Field(description="Whether a search gave this passage. If not, the other fields are null")
    source: str | None
    page: int | None
    heading: str | None
    text: str | None


class Run(BaseModel):
    id: str
    name: str
    status: Status
    output: Any
    error: Failure | None
    stop_reason: str | None
    tasks: dict[str, TaskStatus]
    waits: list[Wait]
    usage: Usage
    citations: list[Citation] = Field([], description="Only if an agent with knowledge has answered")
    kind: str
    version: str | None
    user: str
    thread: str | None
    tags: dict[str, str]
    priority: int
    progress: Any = Field(description="What the run last gave to `ctx.progress`")
    generation: int = Field(description="It starts at 1, and each `continue_as_new` adds one")
    parent: str | None = Field(description="The id of the run that started this one")
    children: list[Child] = Field(description="The first 100 runs that this one started")
    created_at: str
    ended_at: str | None
    warnings: Warnings = []
