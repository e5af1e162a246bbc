"""The FastAPI dependencies and parameter types that the routes share."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Query, Request
from fastapi.dependencies.models import Dependant
from pydantic import AfterValidator

from hames.definitions.wording import unknown
from hames.journal.values import JsonObject, parse_tags
from hames.runs.caller import Caller
from hames.runs.service import RunService
from hames.runs.views import view
from hames.runtime.engine import Engine
from hames.server.auth import has_minted_key
from hames.server.responses import JsonResponse, current_warnings, warn
from hames.server.state import ServerState
from hames.server.watch import MAX_WAIT_S, Watch
from hames.store.records import RunRecord

MAX_WARNINGS = 10

Segment = Annotated[str, AfterValidator(unquote)]  # The auth middleware leaves %2F and %25 in a path undecoded.
WaitSeconds = Annotated[
    float,
    Query(
        alias="wait",
        ge=0,
        allow_inf_nan=False,
        description=f"Answer once the run has ended or needs someone, or after so many seconds ({MAX_WAIT_S} at most)",
    ),
]


class RequestContext:
    """What a route needs for one request: the server, the caller, and the run service that acts as that caller."""

    def __init__(self, request: Request, cleanup: ExitStack) -> None:
        self.request = request
        self.server: ServerState = request.app.state.server
        self.engine: Engine = self.server.engine
        self.caller: Caller = request.state.caller
        self.runs = RunService(self.engine, self.caller, self.server.pressure.admit, streams=self.server.is_mounted)
        self._cleanup = cleanup

    @property
    def has_minted_key(self) -> bool:
        return has_minted_key(self.request)

    def watch(self) -> Watch:
        """This raises if the tenant has too many streams open, so call it before changing anything."""
        return Watch(self.server, self.request, self._cleanup)


class RunReply:
    """Replies with a run after `?wait=`. Create it before changing anything, since `RequestContext.watch` may raise."""

    def __init__(self, ctx: RequestContext, wait_s: float) -> None:
        self._runs = ctx.runs
        self._wait_s = min(wait_s, MAX_WAIT_S)
        self._watch = ctx.watch() if wait_s else None

    async def __call__(self, id: str) -> JsonResponse:
        return JsonResponse(await self.view(id))

    async def view(self, id: str) -> JsonObject:
        run = await self._runs.find(id)
        if self._watch:
            run = (await self._watch.until_rest(run, self._wait_s)).run
        return await view(self._runs.engine, run)


async def _request_context(request: Request) -> AsyncIterator[RequestContext]:
    _warn_of_unknown_parameters(request)
    with ExitStack() as cleanup:  # The stack closes after the response has been sent.
        yield RequestContext(request, cleanup)


def _warn_of_unknown_parameters(request: Request) -> None:
    """Unknown query parameters get a warning and not an error, since clients of release 0.1.0 may send some."""
    current_warnings.set(())
    if request.query_params:
        known = _query_parameters(request.scope["route"].dependant)
        for name in list(dict.fromkeys(name for name in request.query_params if name not in known))[:MAX_WARNINGS]:
            warn(f"{unknown('query parameter', name[:100], sorted(known))}; it was ignored")


def _query_parameters(dependant: Dependant) -> set[str]:
    return {field.alias for field in dependant.query_params}.union(*map(_query_parameters, dependant.dependencies))


ThisRequest = Annotated[RequestContext, Depends(_request_context)]


async def _reply(ctx: ThisRequest, wait_s: WaitSeconds = 0) -> RunReply:
    return RunReply(ctx, wait_s)


async def _visible_run(ctx: ThisRequest, id: Segment) -> RunRecord:
    return await ctx.runs.find(id)


async def _tags(
    tag: Annotated[list[str] | None, Query(description="KEY:VALUE; may be repeated")] = None,
) -> dict[str, str]:
    return parse_tags(tag, ":")


TagsInQuery = Annotated[dict[str, str], Depends(_tags)]
Reply = Annotated[RunReply, Depends(_reply)]
# A run that the caller may not see gives a 404, whatever else is wrong with the request.
VisibleRun = Annotated[RunRecord, Depends(_visible_run)]
