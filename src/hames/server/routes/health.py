"""The health and metrics endpoints. They need no API key, so they must not name any run, user or tenant."""

import hmac
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from hames.errors import Unauthorized
from hames.server.responses import JsonResponse
from hames.server.state import ServerState
from hames.telemetry.exposition import CONTENT_TYPE, expose

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]
    definitions: Literal["ok", "broken"] = Field(description="If broken, the last good ones are in use")


@router.get("/healthz", response_model=Health)
async def check_health(request: Request) -> JsonResponse:
    """The status is 503 while the store cannot be written to."""
    server: ServerState = request.app.state.server
    await server.engine.store.probe.check()
    return JsonResponse({"status": "ok", "definitions": "broken" if server.reloader.problems else "ok"})


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request) -> Response:
    """The totals of all processes on the store. If `telemetry.metrics_key` is set, it is the bearer token."""
    server: ServerState = request.app.state.server
    engine = server.engine
    key, given = engine.settings.telemetry.metrics_key, request.headers.get("authorization", "")
    if key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
        raise Unauthorized("/metrics needs telemetry.metrics_key as a bearer token")
    body = await expose(engine.host, engine.telemetry, (await engine.catalog()).services.tools)
    return Response(body, media_type=CONTENT_TYPE)
