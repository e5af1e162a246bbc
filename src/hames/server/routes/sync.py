"""Where `hames sync` delivers finished runs."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, Field

from hames.server.auth import SYNC
from hames.server.dependencies import ThisRequest
from hames.server.responses import JsonResponse
from hames.sync.bundles import MEDIA_TYPE, receive, unpack

router = APIRouter(prefix=SYNC, tags=["sync"])

_BODY = {"content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


class SyncTerms(BaseModel):
    tenant: str = Field(description="Where this key's runs go")
    max_bytes: int = Field(description="For one run with its files, packed or not")


class SyncReceipt(BaseModel):
    id: str = Field(description="The run's id on this server")


@router.get("", response_model=SyncTerms)
async def get_sync_terms(call: ThisRequest) -> JsonResponse:
    call.caller.require("runs:sync")
    return JsonResponse({"tenant": call.caller.tenant, "max_bytes": call.engine.settings.server.max_sync_bytes})


@router.post("", response_model=SyncReceipt, openapi_extra={"requestBody": _BODY})
async def sync_run(call: ThisRequest) -> JsonResponse:
    """Stores one finished run. To send it again adds nothing."""
    call.caller.require("runs:sync")  # before the body is read
    caller = call.caller
    bundle = await asyncio.to_thread(unpack, await call.request.body(), call.engine.settings.server.max_sync_bytes)
    owner, sender = caller.owner_of_synced(bundle.run.username), caller.via or caller.user
    return JsonResponse(
        {"id": await receive(call.engine.store, bundle, tenant=caller.tenant, owner=owner, sender=sender)}
    )
