"""The endpoint of signed webhooks. It takes no API key, so its answer holds nothing of the run but its id."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from hames.runs.webhooks import receive_webhook
from hames.server.auth import WEBHOOKS
from hames.server.dependencies import Segment
from hames.server.responses import JsonResponse
from hames.server.state import ServerState

router = APIRouter(prefix=WEBHOOKS, tags=["webhooks"])

_BODY = {"content": {"application/json": {"schema": {"description": "Whatever the sender signed"}}}}


class WebhookReceipt(BaseModel):
    id: str | None = Field(description="The run's id, or null if this delivery is not meant to start one")


@router.post("/{name}", response_model=WebhookReceipt, openapi_extra={"requestBody": _BODY})
async def deliver_webhook(request: Request, name: Segment) -> JsonResponse:
    """Start a workflow that has a `webhook`. A redelivery gives the same run."""
    server: ServerState = request.app.state.server
    run = await receive_webhook(server.engine, name, request.headers, await request.body(), server.pressure.admit)
    return JsonResponse({"id": run.id if run else None})
