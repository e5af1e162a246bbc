"""Moving finished runs to the archive: upload, read back, and only then delete the events of an unchanged run."""

import asyncio

from hames.errors import ArchiveError
from hames.journal import blobs
from hames.journal.values import decode
from hames.store.archive import bundles
from hames.store.drivers.database import Transaction
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.store.tables.blobs import drop_archived_contents, hold_blobs

RUNS_AT_ONCE = 16


async def archive_runs(store: Store, ended_before: float) -> int:
    """Return the number of runs moved. A failure does not stop the other runs, and is raised at the end."""
    moved, failure = 0, None
    async for page in store.runs.finished(ended_before, RUNS_AT_ONCE, "archived_epoch < epoch"):
        results = await asyncio.gather(*(archive_run(store, run) for run in page), return_exceptions=True)
        errors = [result for result in results if isinstance(result, BaseException)]
        moved, failure = moved + results.count(True), errors[0] if errors else failure
        outages = [error for error in errors if isinstance(error, ArchiveError) and error.code != "archive_damaged"]
        if len(outages) == RUNS_AT_ONCE:
            break
    if failure:
        raise failure
    return moved


async def archive_run(store: Store, run: RunRecord) -> bool:
    """Return False if the run has changed since it was read."""
    bucket, key = store.archive.bucket, bundles.key_of(run.uid, run.next_seq)
    events = await store.journals.read(run.uid, limit=run.next_seq)
    contents = await store.blobs.get_many(run.tenant, await store.blobs.held_by(run.tenant, run.uid))
    if len(events) != run.next_seq:  # The run was erased.
        return False
    packed = await asyncio.to_thread(bundles.pack, run, events, contents)
    await bucket.put(key, packed)
    if (stored := await bucket.get(key)) != packed:
        # Another archiver, with a different zlib, may have overwritten the object with equivalent bytes.
        bundle = bundles.Bundle(key, stored)
        if bundle.events() != events or {digest: bundle.blob(digest) for digest in bundle.digests} != contents:
            raise ArchiveError(f"the archive did not store {key} as it was sent", code="archive_damaged")

    async def leave_tombstone(transaction: Transaction) -> bool:
        unchanged = await transaction.execute(
            "UPDATE runs SET archived_seq = next_seq, archived_epoch = epoch "
            "WHERE uid = $1 AND epoch = $2 AND mail_posted = $3 RETURNING uid",
            *(run.uid, run.epoch, run.mail_posted),
        )
        if unchanged:
            await transaction.execute("DELETE FROM events WHERE run = $1", run.uid)
            await transaction.execute("DELETE FROM inbox WHERE run = $1", run.uid)
            shown = list(blobs.referenced(decode(run.summary))) if run.summary else []
            await hold_blobs(transaction, run.tenant, tombstone_of(run), shown)
            await drop_archived_contents(transaction, run.tenant, sorted(contents))
        elif not await transaction.execute("SELECT 1 FROM runs WHERE uid = $1", run.uid):  # It was erased meanwhile.
            await transaction.execute("INSERT INTO archive_deletions VALUES ($1) ON CONFLICT DO NOTHING", run.uid)
        return bool(unchanged)

    return await store.commits.write(leave_tombstone)


def tombstone_of(run: RunRecord) -> str:
    """The blob holder that keeps a large output in the store, so that listing runs never waits for the archive."""
    return f"tombstone:{run.uid}"
