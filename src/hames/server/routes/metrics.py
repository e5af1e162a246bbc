"""Metrics for Prometheus. They need no API key, and so name no run, user or tenant."""

import hmac

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from hames.server.access import Unauthorized
from hames.server.node import Node
from hames.telemetry.exposition import CONTENT_TYPE, expose

router = APIRouter(tags=["health"])


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request) -> Response:
    """The totals of all processes on the store. If `telemetry.metrics_key` is set, it is the bearer token."""
    node: Node = request.app.state.node
    engine = node.engine
    key, given = engine.settings.telemetry.metrics_key, request.headers.get("authorization", "")
    if key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
        raise Unauthorized("/metrics needs telemetry.metrics_key as a bearer token")
    body = await expose(engine.host, engine.telemetry, (await engine.catalog()).services.tools)
    return Response(body, media_type=CONTENT_TYPE)
