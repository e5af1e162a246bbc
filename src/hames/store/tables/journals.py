"""Creating runs and appending to their journals. This is the hot path, so a commit's appends are handled in bulk."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from hames.journal.blobs import Blob
from hames.journal.events import ENDED, PARKED, Event, Kind
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import JsonObject, decode
from hames.store import records
from hames.store.archive.bundles import Archive
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Row, Transaction
from hames.store.records import RunRecord
from hames.store.tables import threads
from hames.store.tables.base import Table
from hames.store.tables.blobs import insert_blobs
from hames.store.tables.effect_keys import KeyChange, change_key
from hames.store.tables.tags import index_tags

INSERT_EVENT = "INSERT INTO events VALUES ($1, $2, $3, $4, $5, $6)"


@dataclass(slots=True)
class Append:
    """Events for one run, and the changes that are committed with them. `run.epoch` proves the writer's ownership."""

    run: RunRecord
    rows: list[Row] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)
    keys: list[KeyChange] = field(default_factory=list)
    thread_owner: str | None = None  # If set, a new run is refused when its thread belongs to another user.
    finished_a_step: bool = False
    mail_read: int | None = None
    summary: bytes | None = None
    needs_answer: bool | None = None  # It is set together with the summary.
    release: "Release | None" = None
    seal: Callable[[], None] | None = None  # It is called as the commit begins. Until then, more may be added.

    def add(self, event: Event, encoded_data: bytes) -> None:
        self.rows.append((self.run.uid, event.seq, str(event.kind), event.path, event.at, encoded_data))


class Release(NamedTuple):
    """The state in which an owner gives up its run."""

    status: str
    wake_at: float | None = None
    ended_at: float | None = None


class Appended(Enum):
    OK = "ok"
    MAIL = "ok, and the inbox has unread mail"
    FENCED = "refused: the writer no longer owns the run"


class Journals(Table):
    def __init__(self, database: Database, commits: GroupCommit, archive: Archive) -> None:
        super().__init__(database, commits)
        self._archive = archive

    def create(self, first: Append) -> asyncio.Future[RunRecord]:
        """Store a new run. If its id is taken, store nothing and return the existing run."""
        return self._commits.write_in_bulk(_create_all, first)

    def append(self, append: Append, on_end: Callable[[Appended | Exception], None]) -> None:
        """A run may have only one append in progress at a time."""
        self._commits.submit(_append_all, append, on_end)

    async def read(self, uid: str, start_seq: int = 0, limit: int = 2**62) -> list[Event]:
        """Large fields stay blob references."""
        rows = await self._database.read(
            "SELECT seq, kind, path, at, data FROM events WHERE run = $1 AND seq >= $2 ORDER BY seq LIMIT $3",
            *(uid, start_seq, limit),
        )
        events = [Event(seq, kind, path, at, decode(data)) for seq, kind, path, at, data in rows]
        if events and events[0].seq == start_seq:
            return events
        archived = await self._archive.events(uid, start_seq, events[0].seq if events else start_seq + limit)
        return (archived + events)[:limit]

    async def summary(self, run: RunRecord) -> JsonObject:
        """The run's last stored summary, or the summary of its first event. A large output stays a blob reference."""
        summary: JsonObject | None = decode(run.summary) if run.summary else None
        if summary is None:
            return summarize(RunState(await self.read(run.uid, limit=1)))
        if summary.get("waits", ()) is None:  # The waits were too large to store at each change.
            summary["waits"] = summarize(RunState(await self.read(run.uid, limit=run.next_seq)))["waits"]
        return summary

    async def intent_before(self, uid: str, outcome: Event) -> Event | None:
        """The latest intent of an effect, which holds its request."""
        rows = await self._database.read(
            "SELECT seq, at, data FROM events WHERE run = $1 AND seq < $2 AND path = $3 AND kind = $4 "
            "ORDER BY seq DESC LIMIT 1",
            *(uid, outcome.seq, outcome.path, str(Kind.INTENT)),
        )
        return next((Event(seq, Kind.INTENT, outcome.path, at, decode(data)) for seq, at, data in rows), None)


async def _create_all(transaction: Transaction, appends: list[Append]) -> list[RunRecord]:
    ids = [append.run.id for append in appends]
    rows = await transaction.execute(f"SELECT {records.COLUMNS} FROM runs WHERE id = ANY($1)", ids)
    known = {(run.tenant, run.id): run for run in (RunRecord(*row) for row in rows)}
    created, unthreaded = [], []
    for append in appends:
        run = append.run
        if (run.tenant, run.id) in known:
            continue
        if run.thread is None:
            unthreaded.append(records.to_row(run))
        else:
            run = replace(run)  # Change a copy, since this transaction may be rolled back and repeated.
            await threads.join_thread(transaction, run, append.thread_owner)
            await transaction.execute(records.INSERT, *records.to_row(run))
        known[run.tenant, run.id] = run
        created.append(append)
    await transaction.execute_many(records.INSERT, unthreaded)
    await index_tags(transaction, (append.run for append in created))
    await _insert_contents(transaction, created)
    return [known[append.run.tenant, append.run.id] for append in appends]


async def _append_all(transaction: Transaction, appends: list[Append]) -> list[Appended]:
    for append in appends:
        if append.seal:
            append.seal()
    rows = await transaction.execute(
        "SELECT uid, epoch, next_seq, crashes, mail_posted, mail_read FROM runs WHERE uid = ANY($1) "
        "ORDER BY uid FOR UPDATE",
        [append.run.uid for append in appends],
    )
    current = {row[0]: row for row in rows}
    results, accepted, plain, changed = [], [], [], []
    for append in appends:
        uid, epoch, next_seq, crashes, mail_posted, mail_read = current.get(append.run.uid, (None,) * 6)
        first_seq, end_seq = append.rows[0][1], append.rows[-1][1] + 1
        if epoch != append.run.epoch or next_seq not in (first_seq, end_seq):
            results.append(Appended.FENCED)
            continue
        mail_read = append.mail_read or mail_read
        results.append(Appended.MAIL if mail_posted > mail_read else Appended.OK)
        if next_seq == end_seq:
            continue  # This same append was committed before, and the reply was lost.
        accepted.append(append)
        crashes = 0 if append.finished_a_step or append.release else crashes
        if append.release or append.summary or append.mail_read:
            shown = (append.summary, append.needs_answer)
            changed.append((uid, end_seq, crashes, mail_read, *shown, *_scheduling_columns(append, results[-1])))
        else:
            plain.append((uid, end_seq, crashes))
    if plain:
        await transaction.execute_many("UPDATE runs SET next_seq = $2, crashes = $3 WHERE uid = $1", plain)
    if changed:
        await transaction.execute_many(
            "UPDATE runs SET next_seq = $2, crashes = $3, mail_read = $4, summary = COALESCE($5, summary), "
            "needs_answer = COALESCE($6, needs_answer), status = $7, owner = $8, wake_at = $9, ended_at = $10 "
            "WHERE uid = $1",
            changed,
        )
    await _insert_contents(transaction, accepted)
    return results


def _scheduling_columns(append: Append, result: Appended) -> tuple[str, str | None, float | None, float | None]:
    """Status, owner, wake time and end time. Unread mail keeps a run due, so parking can never miss a signal."""
    due_at = append.rows[-1][4] if result is Appended.MAIL else None
    if append.release is None:
        return "running", append.run.owner, due_at, None
    status, wake_at, ended_at = append.release
    if due_at is None:
        return status, None, wake_at, ended_at
    return "queued" if status in PARKED else status, None, due_at, ended_at


async def _insert_contents(transaction: Transaction, appends: Sequence[Append]) -> None:
    await transaction.execute_many(INSERT_EVENT, [row for append in appends for row in append.rows])
    for append in appends:
        run = append.run
        if append.blobs:
            await insert_blobs(transaction, run.tenant, run.uid, append.blobs)
        for change in append.keys:
            await change_key(transaction, run, change)
        if run.thread is not None and append.release and append.release.status in ENDED:
            await threads.release_next_turn(transaction, run, append.rows[-1][4])


async def count_failed_steps(database: Database, uids: list[str], code: str) -> Counter[str]:
    """Count, for each run, the steps that failed with this code. Archived events are not counted."""
    rows = await database.scan(
        "SELECT run, data FROM events WHERE run = ANY($1) AND kind = $2", uids, str(Kind.STEP_FAILED)
    )
    return Counter(uid for uid, data in rows if decode(data)["error"]["code"] == code)
