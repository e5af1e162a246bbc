"""The JSON that several routes share, as the OpenAPI document shows it."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

Item = TypeVar("Item")
Status = Literal["queued", "running", "waiting", "blocked", "succeeded", "failed", "cancelled"]
Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9a-f]{32}$", description="The `next` of the page before")]
PageSize = Annotated[int, Query(ge=1, le=500)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass it as `cursor` for more; null on the last page")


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
    tasks: dict[str, str]
    waits: list[Wait]
    usage: Usage
    kind: str
    version: str | None
    user: str
    thread: str | None
    created_at: str
    ended_at: str | None
