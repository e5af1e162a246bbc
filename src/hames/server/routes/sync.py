"""Where `hames sync` delivers finished runs."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, Field

from hames.server.dependencies import ThisCall
from hames.server.door import SYNC
from hames.server.responses import JsonResponse
from hames.sync.parcels import MEDIA_TYPE, unpack

router = APIRouter(prefix=SYNC, tags=["sync"])

_BODY = {"content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


class SyncTerms(BaseModel):
    tenant: str = Field(description="Where this key's runs go")
    max_bytes: int = Field(description="For one run with its files, packed or not")


class SyncReceipt(BaseModel):
    id: str = Field(description="The run's id on this server")


@router.get("", response_model=SyncTerms)
async def get_sync_terms(call: ThisCall) -> JsonResponse:
    call.access.require_syncing()
    return JsonResponse({"tenant": call.access.caller.tenant, "max_bytes": call.engine.settings.server.max_sync_bytes})


@router.post("", response_model=SyncReceipt, openapi_extra={"requestBody": _BODY})
async def sync_run(call: ThisCall) -> JsonResponse:
    """Stores one finished run. To send it again adds nothing."""
    call.access.require_syncing()  # before the body is read
    parcel = await asyncio.to_thread(unpack, await call.request.body(), call.engine.settings.server.max_sync_bytes)
    return JsonResponse({"id": await call.access.sync(parcel)})
