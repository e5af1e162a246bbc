"""Erasing runs and users from the store and the archive.

Tables are found by their columns. Erasing a run deletes rows by `run`, and by `tenant` and `thread` if it was the
thread's last run. Erasing a user deletes rows by `tenant` and `username`. The transaction that erases a run also queues
its archived objects for deletion, so a crash leaves neither a run without its journal nor a forgotten object.
"""

from collections.abc import Sequence

from hames.errors import Conflict
from hames.journal.values import encode
from hames.store.archive.bundles import prefix_of
from hames.store.archive.mover import tombstone_of
from hames.store.drivers.database import Transaction
from hames.store.drivers.schema import describe_tables
from hames.store.records import COLUMNS, TRIAL_OF, RunRecord
from hames.store.store import Store
from hames.store.tables.blobs import release_blobs, uploader
from hames.store.tables.effect_keys import keys_of

RUNS_PER_COMMIT = 100
_HANDLED_BY_NAME = ("runs", "threads", "effect_keys")


async def erase_run(store: Store, run: RunRecord) -> None:
    """Erase a run with its descendants, which hold what it gave them."""
    for parent in await store.runs.by_uids([run.parent_uid]) if run.parent_uid else ():
        if parent.ended_at is None:
            raise Conflict(f"run {run.id} is a child of run {parent.id}, which has not ended and may need its result")
    tree = await _with_descendants(store, [run])
    _require_finished(tree)
    eraser = await _Eraser.of(store, keeps_outcomes=False)
    if await eraser.erase_in_batches(tree) < len(tree):
        raise Conflict(f"run {run.id} changed while it was being erased; try again")
    await eraser.finish()


async def _with_descendants(store: Store, runs: list[RunRecord]) -> list[RunRecord]:
    """Children come before their parents, so that an erasure which is cut short can be repeated."""
    of_parents = f"SELECT {COLUMNS} FROM runs WHERE parent_uid = ANY($1) AND parent_uid IS NOT NULL"
    children = [RunRecord(*row) for row in await store.database.scan(of_parents, [run.uid for run in runs])]
    children += await _trials_of(store, runs)
    return [*await _with_descendants(store, children), *runs] if children else runs


async def _trials_of(store: Store, runs: list[RunRecord]) -> list[RunRecord]:
    """A trial holds a copy of a run's prompt, and may be another user's. The runs are all of one tenant."""
    tagged = "SELECT run FROM run_tags WHERE tenant = $1 AND tag = ANY($2)"
    sql = f"SELECT {COLUMNS} FROM runs WHERE uid IN ({tagged}) AND kind = 'trial'"
    rows = await store.database.scan(sql, runs[0].tenant, [f"{TRIAL_OF}:{run.id}" for run in runs])
    return [RunRecord(*row) for row in rows]


async def erase_user(store: Store, tenant: str, user: str) -> int:
    """Erase a user's runs, threads, files and keys. Returns the number of runs."""
    of_user = f"SELECT {COLUMNS} FROM runs WHERE tenant = $1 AND username = $2"
    open_rows = await store.database.scan(f"{of_user} AND (ended_at IS NULL OR needs_answer) LIMIT 10", tenant, user)
    _require_finished([RunRecord(*row) for row in open_rows])
    eraser, erased = await _Eraser.of(store, keeps_outcomes=False), 0
    while rows := await store.database.scan(f"{of_user} LIMIT {RUNS_PER_COMMIT}", tenant, user):
        runs = [RunRecord(*row) for row in rows]
        runs = [trial for trial in await _trials_of(store, runs) if trial.username != user] + runs
        _require_finished(runs)
        erased += await eraser.erase(runs)
    await store.commits.write(lambda transaction: eraser.delete_user(transaction, tenant, user))
    await eraser.finish()
    return erased


async def erase_thread(store: Store, tenant: str, thread: str) -> int:
    """Erase a thread with its runs and messages. Returns the number of runs."""
    turns = f"SELECT {COLUMNS} FROM runs WHERE tenant = $1 AND thread = $2 AND turn IS NOT NULL ORDER BY turn"
    eraser, erased = await _Eraser.of(store, keeps_outcomes=False), 0
    while runs := [RunRecord(*row) for row in await store.database.scan(turns, tenant, thread)]:
        _require_finished(runs := await _with_descendants(store, runs))
        erased += await eraser.erase_in_batches(runs)
    await store.commits.write(lambda transaction: eraser.delete_empty_thread(transaction, tenant, thread))
    await eraser.finish()
    return erased


async def prune(store: Store, ended_before: float) -> int:
    """Erase the runs that are past retention. Returns their number."""
    eraser, erased = await _Eraser.of(store, keeps_outcomes=True), 0
    async for page in store.runs.finished(ended_before, RUNS_PER_COMMIT):
        erased += await eraser.erase(page)
    await delete_erased_objects(store)
    return erased


async def delete_erased_objects(store: Store) -> None:
    while rows := await store.database.read(f"SELECT uid FROM archive_deletions LIMIT {RUNS_PER_COMMIT}"):
        uids = [row[0] for row in rows]
        for uid in uids:
            await store.archive.bucket.delete_under(prefix_of(uid))
        await store.commits.execute("DELETE FROM archive_deletions WHERE uid = ANY($1)", uids)


class _Eraser:
    def __init__(self, store: Store, tables: dict[str, dict[str, str]], keeps_outcomes: bool) -> None:
        self._store = store
        self._tables = tables
        self._keeps_outcomes = keeps_outcomes

    @classmethod
    async def of(cls, store: Store, *, keeps_outcomes: bool) -> "_Eraser":
        tables = await describe_tables(store.database)
        return cls(store, {name: tables[name] for name in tables if name not in _HANDLED_BY_NAME}, keeps_outcomes)

    async def erase(self, runs: Sequence[RunRecord]) -> int:
        for run in runs:
            await self._store.blobs.fetch_back_shared(run.tenant, run.uid)

        async def work(transaction: Transaction) -> int:
            return sum([await self._delete_run(transaction, run) for run in runs])

        return await self._store.commits.write(work)

    async def erase_in_batches(self, runs: Sequence[RunRecord]) -> int:
        return sum([await self.erase(runs[at : at + RUNS_PER_COMMIT]) for at in range(0, len(runs), RUNS_PER_COMMIT)])

    async def delete_user(self, transaction: Transaction, tenant: str, user: str) -> None:
        await self._delete_rows(transaction, tenant=tenant, username=user)
        await release_blobs(transaction, tenant, uploader(user))
        threads = await transaction.execute("SELECT id FROM threads WHERE tenant = $1 AND username = $2", tenant, user)
        for (thread,) in threads:
            await self.delete_empty_thread(transaction, tenant, thread)

    async def finish(self) -> None:
        await delete_erased_objects(self._store)
        if self._store.database.dialect == "sqlite":  # Deleted pages are zeroed, but the WAL has old copies.
            await self._store.database.scan("PRAGMA wal_checkpoint(TRUNCATE)")

    async def _delete_run(self, transaction: Transaction, run: RunRecord) -> bool:
        rows = await transaction.execute(
            "SELECT epoch, mail_posted, archived_seq FROM runs WHERE uid = $1 FOR UPDATE", run.uid
        )
        if not rows:
            return True
        [(epoch, mail_posted, archived_seq)] = rows
        if (epoch, mail_posted) != (run.epoch, run.mail_posted):
            return False
        # An archiver that was killed may have uploaded an object without marking the run as archived.
        if archived_seq or self._store.archive.open_bucket:
            await transaction.execute("INSERT INTO archive_deletions VALUES ($1) ON CONFLICT DO NOTHING", run.uid)
        await transaction.execute("DELETE FROM runs WHERE uid = $1", run.uid)
        await self._delete_rows(transaction, run=run.uid)
        for holder in (run.uid, tombstone_of(run)):
            await release_blobs(transaction, run.tenant, holder)
        if not self._keeps_outcomes:  # The key itself must stay, or its effect could happen again.
            await transaction.execute(
                "UPDATE effect_keys SET outcome = $2 WHERE run = $1 AND outcome IS NOT NULL",
                *(run.uid, encode({"output": None})),
            )
            await release_blobs(transaction, run.tenant, keys_of(run))
        if run.thread is not None and run.turn is not None:
            await self.delete_empty_thread(transaction, run.tenant, run.thread)
        return True

    async def delete_empty_thread(self, transaction: Transaction, tenant: str, thread: str) -> None:
        await transaction.execute("SELECT 1 FROM threads WHERE tenant = $1 AND id = $2 FOR UPDATE", tenant, thread)
        if not await transaction.execute(  # A synced run has no turn, and only shares the thread's name.
            "SELECT 1 FROM runs WHERE tenant = $1 AND thread = $2 AND turn IS NOT NULL LIMIT 1", tenant, thread
        ):
            await transaction.execute("DELETE FROM threads WHERE tenant = $1 AND id = $2", tenant, thread)
            await self._delete_rows(transaction, tenant=tenant, thread=thread)

    async def _delete_rows(self, transaction: Transaction, **values: str) -> None:
        where = " AND ".join(f"{column} = ${number}" for number, column in enumerate(values, 1))
        for table, columns in self._tables.items():
            if values.keys() <= columns.keys():
                await transaction.execute(f"DELETE FROM {table} WHERE {where}", *values.values())


def _require_finished(runs: Sequence[RunRecord]) -> None:
    if unfinished := [run for run in runs if not run.is_finished]:
        listed = ", ".join(f"{run.id} ({'in doubt' if run.ended_at else run.status})" for run in unfinished)
        raise Conflict(f"only a finished run can be erased; first cancel or resolve {listed}")
