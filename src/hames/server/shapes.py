"""The request and response models that several routes share, as the OpenAPI document shows them."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

Item = TypeVar("Item")
Status = Literal["queued", "running", "waiting", "blocked", "succeeded", "failed", "cancelled"]
TaskStatus = Literal[
    "pending", "running", "waiting", "blocked", "succeeded", "degraded", "skipped", "failed", "cancelled"
]
Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9a-f]{32}$", description="The `next` of the page before")]
PageSize = Annotated[int, Query(ge=1, le=500)]
Warnings = Annotated[list[str], Field(description="If there are any, such as a query parameter that was ignored")]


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


class Wait(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    kind: Literal["signal", "approval", "timer", "in_doubt", "diverged", "crashing"]
    path: str
    since: str
    until: str | None = Field(None, description="When a timer is due, or another wait times out")
    message: str | None = None
    signal: str | None = Field(None, description="For a signal: its name")
    schema_: Any = Field(None, alias="schema", description="The JSON Schema of a signal's data, or of a doubt's output")
    tool: str | None = Field(None, description="For an approval or a doubt, if it is about a tool")
    args: Any = Field(None, description="For an approval or a doubt: what is asked for, or was sent")
    permission: str | None = Field(None, description="For an approval: what lets one answer it")
    key: str | None = Field(None, description="For a doubt: the effect's idempotency key")
    blocked_by: str | None = Field(None, description="For a timer: the run whose effect in doubt holds this one up")
    traceback: str | None = Field(None, description="For a doubt: where the call raised, or was when it timed out")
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
    kind: str
    version: str | None
    user: str
    thread: str | None
    tags: dict[str, str]
    created_at: str
    ended_at: str | None
    warnings: Warnings = []
