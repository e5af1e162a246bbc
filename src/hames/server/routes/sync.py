"""The endpoint to which `hames sync` sends finished runs."""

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
async def get_sync_terms(ctx: ThisRequest) -> JsonResponse:
    ctx.caller.require("runs:sync")
    return JsonResponse({"tenant": ctx.caller.tenant, "max_bytes": ctx.engine.settings.server.max_sync_bytes})


@router.post("", response_model=SyncReceipt, openapi_extra={"requestBody": _BODY})
async def sync_run(ctx: ThisRequest) -> JsonResponse:
    """Store one finished run. Sending the same run again adds nothing."""
    caller = ctx.caller
    caller.require("runs:sync")  # Check this before the body is read.
    bundle = await asyncio.to_thread(unpack, await ctx.request.body(), ctx.engine.settings.server.max_sync_bytes)
    owner, sender = caller.owner_of_synced(bundle.run.username), caller.via or caller.user
    id = await receive(ctx.engine.store, bundle, tenant=caller.tenant, owner=owner, sender=sender)
    return JsonResponse({"id": id})
