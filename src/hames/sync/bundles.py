"""Packing and receiving a run's bundle, with an added `sync.json`. It has no definitions, so it cannot be executed."""

import asyncio
import hashlib
import json
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from hames.clock import iso_time
from hames.definitions.keywords import explain_invalid
from hames.errors import HamesError, UsageError
from hames.evals.recording import record
from hames.journal import blobs
from hames.journal.blobs import Blob
from hames.journal.events import ENDED, Event, Kind
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import JsonObject, checked_tags, decode, encode, require_label
from hames.store.archive import bundles
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.blobs import SNAPSHOT_TENANT, compress_large

MEDIA_TYPE = "application/octet-stream"
_TIME_CHARS = 13  # A uid starts with its time, by which lists are sorted.
_EXTRAS = "sync.json"
_YEAR_3000 = 32_503_680_000

Label = Annotated[str, AfterValidator(lambda text: require_label(text, "a name"))]


class SentRun(BaseModel):
    """The fields of a run's row that the server accepts from the sender. The rest is derived from the journal."""

    uid: str = Field(pattern=r"^[0-9a-f]{32}$")
    tenant: Label
    id: Label
    name: Label
    kind: Label
    version: Label | None
    username: Label
    thread: Label | None
    created_at: float = Field(ge=0, lt=_YEAR_3000)
    format: Literal[1, 2]


class _Extras(BaseModel):
    content_types: dict[str, Label]
    discovered: JsonObject  # This field and `blocks` are for replay, as in a `Recording`.
    blocks: list[JsonObject]


class _TooLarge(UsageError):
    code = "too_large"


@dataclass(frozen=True, slots=True)
class SyncBundle:
    run: SentRun
    events: list[Event]
    ended: Event
    summary: JsonObject
    snapshot: Blob
    blobs: list[Blob]


async def pack(store: Store, run: RunRecord, limit_bytes: int) -> bytes | None:
    """Return None if the run has been erased since it was read."""
    events = await store.journals.read(run.uid, limit=run.next_seq)
    if len(events) != run.next_seq:
        return None
    held = await store.blobs.describe_held(run.uid)
    _require_within(sum(size for _, _, size in held), limit_bytes)
    contents = await store.blobs.get_many(run.tenant, [digest for digest, _, _ in held])
    contents |= await store.blobs.get_many(run.tenant, _referenced(events) - contents.keys())
    discovered = decode(await store.blobs.get(SNAPSHOT_TENANT, run.snapshot))["discovered"]
    whole = [replace(event, data=blobs.restore(event.data, contents)) for event in events]
    recording = await record(store, run, whole, discovered)  # It also finds files that only their uploader holds.
    contents |= {file.digest: file.data for file in recording.files}
    content_types = {file.digest: file.content_type for file in recording.files} | {row[0]: row[1] for row in held}
    extras = encode({"content_types": content_types, "discovered": discovered, "blocks": recording.blocks})
    packed = await asyncio.to_thread(bundles.pack, run, events, contents, {_EXTRAS: extras})
    _require_within(max(len(packed), bundles.Bundle(run.id, packed).unpacked_size), limit_bytes)
    return packed


def unpack(packed: bytes, limit_bytes: int) -> SyncBundle:
    try:
        bundle = bundles.Bundle("in the request", packed)
        _require_within(bundle.unpacked_size, limit_bytes)
        return _read(bundle)
    except ValidationError as error:
        reason = explain_invalid(error)
    except _TooLarge:
        raise
    except (HamesError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        reason = f"{type(error).__name__}: {error}"
    raise UsageError(f"this is not a run as this version of `hames sync` sends it ({reason[:300]})", code="bad_parcel")


def _read(bundle: bundles.Bundle) -> SyncBundle:
    run = SentRun.model_validate(decode(bundle.read("run.json")))
    extras = _Extras.model_validate(decode(bundle.read(_EXTRAS)))
    events = TypeAdapter(list[Event]).validate_python(list(map(decode, bundle.read("events.jsonl").splitlines())))
    _check_journal(events)
    state = RunState(events)
    if state.ended is None or state.status not in ENDED or state.intents or state.waits:
        raise ValueError("the run has not finished")
    files = [Blob.of(bundle.blob(each), extras.content_types.get(each, "application/json")) for each in bundle.digests]
    contents = {file.digest: file.data for file in files}
    if missing := (bundle.digests | _referenced(events)) - contents.keys():
        raise ValueError(f"the file {min(missing)} is missing or damaged")
    summary = summarize(state)
    blobs.restore(summary, contents)  # Fail now, so that this summary can never break a list of runs.
    identity = run.model_dump(include={"uid", "tenant", "id", "username"})
    snapshot = {"sources": {}, "discovered": extras.discovered, "blocks": extras.blocks, "identity": identity}
    return SyncBundle(run, events, state.ended, summary, Blob.of(encode(snapshot)), files)


def _check_journal(events: list[Event]) -> None:
    if not events or events[0].kind != Kind.RUN_STARTED:
        raise ValueError("its first event is not a run's start")
    for seq, event in enumerate(events):
        if event.seq != seq or "\0" in event.path:
            raise ValueError(f"event {seq} is missing or damaged")
        # Each of these calls raises for a value that could not be stored or shown.
        Kind(event.kind)
        iso_time(event.at)
        event.path.encode()


def _referenced(events: list[Event]) -> set[str]:
    return {digest for event in events for digest in blobs.referenced(event.data)}


def _require_within(size: int, limit_bytes: int) -> None:
    if size > limit_bytes:
        raise _TooLarge(f"with its files it has {size:,} bytes, and the server's max_sync_bytes is {limit_bytes:,}")


async def receive(store: Store, bundle: SyncBundle, *, tenant: str, owner: str, sender: str) -> str:
    """Store a bundle, and return the run's id on this server. Receiving the same bundle again changes nothing."""
    sent = bundle.run
    uid = sent.uid[:_TIME_CHARS] + hashlib.sha256(encode([tenant, sent.uid])).hexdigest()[_TIME_CHARS : len(sent.uid)]
    # The run gets no turn, so it joins no conversation here, and no wake time, so it is never due.
    run = RunRecord(
        uid=uid,
        tenant=tenant,
        id=sent.id,
        name=sent.name,
        kind=sent.kind,
        version=sent.version,
        username=owner,
        snapshot=bundle.snapshot.digest,
        request_digest=uid,
        created_at=sent.created_at,
        thread=sent.thread,
        status=bundle.ended.data["status"],
        ended_at=bundle.ended.at,
        summary=encode(bundle.summary),
        synced_by=sender,
        tags=json.dumps(tags) if (tags := checked_tags(bundle.events[0].data.get("tags"))) else None,
    )
    stored = [bundle.snapshot, *await compress_large(bundle.blobs)]
    return await store.synced_runs.receive(run, sent.uid, bundle.events, stored)
