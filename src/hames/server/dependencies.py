"""What routes ask for."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Query, Request
from fastapi.dependencies.models import Dependant
from pydantic import AfterValidator

from hames.definitions.wording import unknown
from hames.journal.values import JsonObject
from hames.runs.caller import Caller
from hames.runs.service import RunService
from hames.runs.views import view
from hames.runtime.engine import Engine
from hames.server.responses import JsonResponse, current_warnings, warn
from hames.server.state import ServerState
from hames.server.watch import MAX_WAIT_S, Watch
from hames.store.records import RunRecord

MAX_WARNINGS = 10

Segment = Annotated[str, AfterValidator(unquote)]  # The auth middleware leaves a path's escaped slashes as they came.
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
    """One request: the process that serves it, and who makes it."""

    def __init__(self, request: Request, cleanup: ExitStack) -> None:
        self.request = request
        self.server: ServerState = request.app.state.server
        self.engine: Engine = self.server.engine
        self.caller: Caller = request.state.caller
        self.runs = RunService(self.engine, self.caller, self.server.pressure.admit)
        self._cleanup = cleanup

    def watch(self) -> Watch:
        """Refused if the tenant has too many open, so ask before changing anything."""
        return Watch(self.server, self.request, self._cleanup)


class RunReply:
    """Answers with a run, after `?wait=`. Make it before changing anything, as it may be refused."""

    def __init__(self, call: RequestContext, wait_s: float) -> None:
        self._runs = call.runs
        self._wait_s = min(wait_s, MAX_WAIT_S)
        self._watch = call.watch() if wait_s else None

    async def __call__(self, id: str) -> JsonResponse:
        return JsonResponse(await self.view(id))

    async def view(self, id: str) -> JsonObject:
        run = await self._runs.find(id)
        if self._watch:
            run = (await self._watch.until_rest(run, self._wait_s)).run
        return await view(self._runs.engine, run)


async def _call(request: Request) -> AsyncIterator[RequestContext]:
    _warn_of_unknown_parameters(request)
    with ExitStack() as cleanup:  # closes after the response has been sent
        yield RequestContext(request, cleanup)


def _warn_of_unknown_parameters(request: Request) -> None:
    """They are not refused, since clients of release 0.1.0 may send some."""
    current_warnings.set(())
    if request.query_params:
        known = _query_parameters(request.scope["route"].dependant)
        for name in list(dict.fromkeys(name for name in request.query_params if name not in known))[:MAX_WARNINGS]:
            warn(f"{unknown('query parameter', name[:100], sorted(known))}; it was ignored")


def _query_parameters(dependant: Dependant) -> set[str]:
    return {field.alias for field in dependant.query_params}.union(*map(_query_parameters, dependant.dependencies))


ThisRequest = Annotated[RequestContext, Depends(_call)]


async def _reply(call: ThisRequest, wait_s: WaitSeconds = 0) -> RunReply:
    return RunReply(call, wait_s)


async def _visible_run(call: ThisRequest, id: Segment) -> RunRecord:
    return await call.runs.find(id)


Reply = Annotated[RunReply, Depends(_reply)]
# A run that the caller does not see is a 404, whatever else is wrong with the request.
VisibleRun = Annotated[RunRecord, Depends(_visible_run)]
