"""Whether this process can serve. Needs no key, and so says little."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from hames.server.node import Node
from hames.server.responses import JsonResponse

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]
    definitions: Literal["ok", "broken"] = Field(description="If broken, the last good ones are in use")


@router.get("/healthz", response_model=Health)
async def check_health(request: Request) -> JsonResponse:
    """503 while the store cannot be written."""
    node: Node = request.app.state.node
    await node.store_probe.check()
    return JsonResponse({"status": "ok", "definitions": "broken" if node.reloader.problems else "ok"})
