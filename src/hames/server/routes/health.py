"""Whether this process can serve. Needs no key, and so says little."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from hames.server.node import Node
from hames.server.responses import JsonResponse
from hames.store.database import StoreUnavailable

STORE_TIMEOUT_S = 2

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]
    definitions: Literal["ok", "broken"] = Field(description="If broken, the last good ones are in use")


@router.get("/healthz", response_model=Health)
async def check_health(request: Request) -> JsonResponse:
    """503 while the store does not answer."""
    node: Node = request.app.state.node
    try:
        async with asyncio.timeout(STORE_TIMEOUT_S):
            await node.engine.store.database.read("SELECT 1")
    except TimeoutError as error:
        raise StoreUnavailable("the store does not answer") from error
    return JsonResponse({"status": "ok", "definitions": "broken" if node.reloader.problems else "ok"})
