"""Storing a parcel, in one transaction. A run is known by its uid on the device, so to send it again adds nothing."""

import hashlib
from dataclasses import replace

from hames.dispatch.schedules import RUN_ID_PREFIX
from hames.errors import Conflict
from hames.journal.values import encode
from hames.store import records
from hames.store.blobs import insert_blobs
from hames.store.database import Transaction
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.sync.parcels import Parcel

_TIME_CHARS = 13  # a uid starts with its time, by which lists are sorted
_KEPT_ID_CHARS = 180


async def receive(store: Store, parcel: Parcel, *, tenant: str, owner: str, sender: str) -> str:
    """Returns the run's id here."""
    sent = parcel.run
    uid = sent.uid[:_TIME_CHARS] + hashlib.sha256(encode([tenant, sent.uid])).hexdigest()[_TIME_CHARS : len(sent.uid)]
    # With no turn it is no part of a conversation here, and with no wake time it is never due.
    run = RunRecord(
        uid=uid,
        tenant=tenant,
        id=sent.id,
        name=sent.name,
        kind=sent.kind,
        version=sent.version,
        username=owner,
        snapshot=parcel.snapshot.digest,
        request_digest=uid,
        created_at=sent.created_at,
        thread=sent.thread,
        status=parcel.ended.data["status"],
        ended_at=parcel.ended.at,
        summary=encode(parcel.summary),
        synced_by=sender,
    )

    async def work(transaction: Transaction) -> str:
        if await transaction.execute("SELECT 1 FROM runs WHERE uid = $1 AND synced_by IS NULL", sent.uid):
            return sent.id  # it ran here: a server may share its hames.toml with its devices
        id, event_count, first_sender = await _find_or_create(transaction, run)
        if event_count < len(parcel.events):
            if first_sender != sender:
                raise Conflict(f"run {id} was synced by another user")
            await _extend(transaction, run, parcel, event_count)
        return id

    return await store.commits.write(work)


async def _find_or_create(transaction: Transaction, run: RunRecord) -> tuple[str, int, str | None]:
    """The run keeps its id, unless another run has it or a schedule here may need it."""
    renamed = f"sync:{run.id[:_KEPT_ID_CHARS]}:{run.uid[-12:]}"
    for id in [renamed] if run.id.startswith(RUN_ID_PREFIX) else [run.id, renamed]:
        await transaction.execute(f"{records.INSERT} ON CONFLICT DO NOTHING", *records.to_row(replace(run, id=id)))
        if rows := await transaction.execute(
            "SELECT id, next_seq, synced_by FROM runs WHERE uid = $1 FOR UPDATE", run.uid
        ):
            return rows[0][0], rows[0][1], rows[0][2]
    raise Conflict(f"the ids {run.id} and {renamed} are both taken")


async def _extend(transaction: Transaction, run: RunRecord, parcel: Parcel, known_events: int) -> None:
    """A run that was retried on its device comes again, with a longer journal."""
    await transaction.execute_many(
        "INSERT INTO events VALUES ($1, $2, $3, $4, $5, $6)",
        [
            (run.uid, each.seq, each.kind, each.path, each.at, encode(each.data))
            for each in parcel.events[known_events:]
        ],
    )
    await insert_blobs(transaction, run.tenant, run.uid, [parcel.snapshot, *parcel.blobs])
    # The new epoch tells the archive that the run has changed.
    await transaction.execute(
        "UPDATE runs SET epoch = epoch + 1, next_seq = $2, status = $3, ended_at = $4, summary = $5, snapshot = $6 "
        "WHERE uid = $1",
        *(run.uid, len(parcel.events), run.status, run.ended_at, run.summary, run.snapshot),
    )
