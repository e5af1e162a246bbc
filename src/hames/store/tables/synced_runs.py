"""Both sides of syncing: a device marks the runs that it has sent, and a server stores the runs that it receives."""

import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from hames.errors import Conflict
from hames.journal.blobs import Blob
from hames.journal.events import Event
from hames.journal.values import encode
from hames.store import records
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Transaction
from hames.store.records import SCHEDULED_ID_PREFIX, RunRecord
from hames.store.tables.blobs import insert_blobs
from hames.store.tables.journals import insert_events
from hames.store.tables.runs import RunTable
from hames.store.tables.tags import index_tags

RUNS_PER_PAGE = 100
_KEPT_ID_CHARS = 180


class SyncedRuns:
    """A `target` is a hexadecimal digest that stands for one tenant of one server."""

    def __init__(self, runs: RunTable, commits: GroupCommit) -> None:
        self._runs = runs
        self._commits = commits

    def to_send(self, target: str, *, again: bool) -> AsyncIterator[list[RunRecord]]:
        """Pages of finished local runs that the target has not acknowledged. With `again`, all finished local runs."""
        sent = f"SELECT 1 FROM synced_runs WHERE run = uid AND target = '{target}' AND event_count = next_seq"
        wanted = "synced_by IS NULL" if again else f"synced_by IS NULL AND NOT EXISTS ({sent})"
        return self._runs.finished(math.inf, RUNS_PER_PAGE, wanted)

    async def mark_sent(self, run: RunRecord, target: str) -> None:
        sql = (
            "INSERT INTO synced_runs VALUES ($1, $2, $3) "
            "ON CONFLICT (run, target) DO UPDATE SET event_count = excluded.event_count"
        )
        await self._commits.execute(sql, run.uid, target, run.next_seq)

    async def receive(self, run: RunRecord, device_uid: str, events: Sequence[Event], blobs: list[Blob]) -> str:
        """Store the run, or those of its events that are new, in one transaction. Returns its id here."""

        async def work(transaction: Transaction) -> str:
            if await transaction.execute("SELECT 1 FROM runs WHERE uid = $1 AND synced_by IS NULL", device_uid):
                return run.id  # The run ran here, as happens when a server shares its hames.toml with its devices.
            id, known_events, first_sender = await _find_or_create(transaction, run)
            if known_events < len(events):  # A run that was retried on its device comes again, with a longer journal.
                if first_sender != run.synced_by:
                    raise Conflict(f"run {id} was synced by another user")
                await _extend(transaction, run, events, known_events)
                await index_tags(transaction, [run])
                await insert_blobs(transaction, run.tenant, run.uid, blobs)
            return id

        return await self._commits.write(work)


async def _find_or_create(transaction: Transaction, run: RunRecord) -> tuple[str, int, str | None]:
    """Return (id, event count, sender). The run is renamed if its id is taken, or a schedule here may need that id."""
    renamed = f"sync:{run.id[:_KEPT_ID_CHARS]}:{run.uid[-12:]}"
    for id in [renamed] if run.id.startswith(SCHEDULED_ID_PREFIX) else [run.id, renamed]:
        await transaction.execute(f"{records.INSERT} ON CONFLICT DO NOTHING", *records.to_row(replace(run, id=id)))
        if rows := await transaction.execute(
            "SELECT id, next_seq, synced_by FROM runs WHERE uid = $1 FOR UPDATE", run.uid
        ):
            return rows[0][0], rows[0][1], rows[0][2]
    raise Conflict(f"the ids {run.id} and {renamed} are both taken")


async def _extend(transaction: Transaction, run: RunRecord, events: Sequence[Event], known_events: int) -> None:
    await insert_events(
        transaction,
        [(run.uid, each.seq, each.kind, each.path, each.at, encode(each.data)) for each in events[known_events:]],
    )
    # The new epoch tells the archive that the run has changed.
    await transaction.execute(
        "UPDATE runs SET epoch = epoch + 1, next_seq = $2, status = $3, ended_at = $4, summary = $5, snapshot = $6 "
        "WHERE uid = $1",
        *(run.uid, len(events), run.status, run.ended_at, run.summary, run.snapshot),
    )
