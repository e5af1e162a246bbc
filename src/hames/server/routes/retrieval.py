"""Indexing and searching knowledge bases, and reading and changing what is remembered about a user."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from hames.retrieval.knowledge import MAX_FOUND, MAX_QUERY_CHARS
from hames.retrieval.memory import MAX_FACT_CHARS
from hames.retrieval.results import Fact, Found, IndexReport
from hames.server.dependencies import Segment, ThisRequest
from hames.server.responses import JsonResponse
from hames.server.shapes import Page

INDEX_WAIT_S = 10

router = APIRouter(prefix="/v1", tags=["retrieval"])


class KnowledgeBase(BaseModel):
    name: str


class KnowledgeSearch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str = Field(max_length=MAX_QUERY_CHARS)
    limit: int = Field(5, ge=1, le=MAX_FOUND)


class NewFact(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str = Field(min_length=1, max_length=MAX_FACT_CHARS)
    replaces: list[str] = Field([], max_length=1000, description="The ids or texts of facts that no longer hold")


class Forgotten(BaseModel):
    forgotten: bool = Field(description="False if there was no such fact")


class KnowledgeBasePage(Page[KnowledgeBase]):
    pass


class PassagePage(Page[Found]):
    pass


class FactPage(Page[Fact]):
    pass


@router.get("/knowledge", response_model=KnowledgeBasePage)
async def list_knowledge_bases(ctx: ThisRequest) -> JsonResponse:
    """List the knowledge bases that the caller may search."""
    return JsonResponse({"items": [{"name": name} for name in await ctx.runs.retrieval.bases()], "next": None})


@router.post("/knowledge/{name}/index", response_model=IndexReport)
async def index_knowledge(ctx: ThisRequest, name: Segment) -> JsonResponse:
    """Bring the index up to date with its folder. If the answer is not `done`, ask again."""
    return JsonResponse(await ctx.runs.retrieval.index(name, lambda _: None, INDEX_WAIT_S))


@router.post("/knowledge/{name}/search", response_model=PassagePage)
async def search_knowledge(ctx: ThisRequest, name: Segment, body: KnowledgeSearch) -> JsonResponse:
    """Find the passages that best match a text, best first."""
    return JsonResponse({"items": await ctx.runs.retrieval.search(name, body.text, body.limit), "next": None})


@router.get("/memory/{user}", response_model=FactPage)
async def list_facts(ctx: ThisRequest, user: Segment) -> JsonResponse:
    """List what is remembered about a user, oldest first."""
    return JsonResponse({"items": await ctx.runs.retrieval.facts(user), "next": None})


@router.post("/memory/{user}", response_model=Fact)
async def add_fact(ctx: ThisRequest, user: Segment, body: NewFact) -> JsonResponse:
    """Remember a fact about a user. The same text twice is one fact."""
    return JsonResponse(await ctx.runs.retrieval.remember(user, body.text, body.replaces))


@router.delete("/memory/{user}/{fact}", response_model=Forgotten)
async def forget_fact(ctx: ThisRequest, user: Segment, fact: Segment) -> JsonResponse:
    """Delete a fact, named by its id or its exact text."""
    return JsonResponse({"forgotten": await ctx.runs.retrieval.forget(user, fact)})
