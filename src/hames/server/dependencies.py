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
from hames.runtime.engine import Engine
from hames.server.access import Access
from hames.server.node import Node
from hames.server.responses import JsonResponse, current_warnings, warn
from hames.server.watch import MAX_WAIT_S, Watch
from hames.store.records import RunRecord

MAX_WARNINGS = 10

Segment = Annotated[str, AfterValidator(unquote)]  # of a path; see the door
WaitSeconds = Annotated[
    float,
    Query(
        alias="wait",
        ge=0,
        allow_inf_nan=False,
        description=f"Answer once the run has ended or needs someone, or after so many seconds ({MAX_WAIT_S} at most)",
    ),
]


class Call:
    """One request: the process that serves it, and who makes it."""

    def __init__(self, request: Request, cleanup: ExitStack) -> None:
        self.request = request
        self.node: Node = request.app.state.node
        self.engine: Engine = self.node.engine
        self.access: Access = request.state.access
        self._cleanup = cleanup

    def watch(self) -> Watch:
        """Refused if the tenant has too many open, so ask before changing anything."""
        return Watch(self.node, self.access, self._cleanup, self.request.is_disconnected)


class RunReply:
    """Answers with a run, after `?wait=`. Make it before changing anything, as it may be refused."""

    def __init__(self, call: Call, wait_s: float) -> None:
        self._control = call.engine.control
        self._wait_s = min(wait_s, MAX_WAIT_S)
        self._watch = call.watch() if wait_s else None

    async def __call__(self, run: RunRecord) -> JsonResponse:
        return JsonResponse(await self.view(run))

    async def view(self, run: RunRecord) -> JsonObject:
        run = await (self._watch.until_rest(run, self._wait_s) if self._watch else self._control.refresh(run))
        return await self._control.view(run)


async def _call(request: Request) -> AsyncIterator[Call]:
    _warn_of_unknown_parameters(request)
    with ExitStack() as cleanup:  # closes after the response has been sent
        yield Call(request, cleanup)


def _warn_of_unknown_parameters(request: Request) -> None:
    """They are not refused, since clients of release 0.1.0 may send some."""
    current_warnings.set(())
    if request.query_params:
        known = _query_parameters(request.scope["route"].dependant)
        for name in list(dict.fromkeys(name for name in request.query_params if name not in known))[:MAX_WARNINGS]:
            warn(f"{unknown('query parameter', name[:100], sorted(known))}; it was ignored")


def _query_parameters(dependant: Dependant) -> set[str]:
    return {field.alias for field in dependant.query_params}.union(*map(_query_parameters, dependant.dependencies))


ThisCall = Annotated[Call, Depends(_call)]


async def _reply(call: ThisCall, wait_s: WaitSeconds = 0) -> RunReply:
    return RunReply(call, wait_s)


async def _visible_run(call: ThisCall, id: Segment) -> RunRecord:
    return await call.access.run(id)


Reply = Annotated[RunReply, Depends(_reply)]
VisibleRun = Annotated[RunRecord, Depends(_visible_run)]
