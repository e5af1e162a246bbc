"""Creating runs and appending to their journals. This is the hot path, so a commit's appends are handled in bulk."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from hames.journal.blobs import Blob
from hames.journal.compression import SMALLEST_COMPRESSED_BYTES, compress_event, decode_event
from hames.journal.events import ENDED, PARKED, Event, Kind
from hames.journal.payloads import ChildEnded
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import JsonObject, decode
from hames.store import records
from hames.store.archive.bundles import Archive
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Row, Transaction
from hames.store.records import RunRecord
from hames.store.tables import lanes, threads
from hames.store.tables.base import Table
from hames.store.tables.blobs import insert_blobs
from hames.store.tables.effect_keys import KeyChange, change_key
from hames.store.tables.inbox import Letter, Mail, post_from_run
from hames.store.tables.notices import Subscribers, queue_notices
from hames.store.tables.tags import index_tags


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
    subscribers: Subscribers | None = None
    release: "Release | None" = None
    relatives: "Relatives | None" = None
    generation: tuple[int, int] | None = None  # The `first_seq` and `first_mail` of a generation that begins here.
    seal: Callable[[], None] | None = None  # It is called as the commit begins. Until then, more may be added.

    def for_children(self) -> "Relatives":
        self.relatives = self.relatives or Relatives()
        return self.relatives

    def add(self, event: Event, encoded_data: bytes) -> None:
        self.rows.append((self.run.uid, event.seq, str(event.kind), event.path, event.at, encoded_data))


@dataclass(slots=True)
class Relatives:
    """What an append does to the run's children."""

    new: list[Append] = field(default_factory=list)
    letters: list[Letter] = field(default_factory=list)
    cancel: Mail | None = None  # It goes to each attached child that is under way.


class Release(NamedTuple):
    """The state in which an owner gives up its run."""

    status: str
    wake_at: float | None = None
    ended_at: float | None = None
    keeps_crashes: bool = False  # The run may still be what killed its last workers.


class Appended(Enum):
    OK = "ok"
    MAIL = "ok, and the inbox has unread mail"
    FENCED = "refused: the writer no longer owns the run"


class Journals(Table):
    def __init__(self, database: Database, commits: GroupCommit, archive: Archive) -> None:
        super().__init__(database, commits)
        self._archive = archive
        self.subscribers: Subscribers | None = None  # It is set if the project has `[[notify]]` entries.

    def create(self, first: Append) -> asyncio.Future[RunRecord]:
        """Store a new run. If its id is taken, store nothing and return the existing run."""
        return self._commits.write_in_bulk(_create_all, first)

    def append(self, append: Append, on_end: Callable[[Appended | Exception], None]) -> None:
        """A run may have only one append in progress at a time."""
        append.subscribers = self.subscribers
        self._commits.submit(_append_all, append, on_end)

    async def read(self, uid: str, start_seq: int = 0, limit: int = 2**62) -> list[Event]:
        """Large fields stay blob references."""
        rows = await self._database.read(
            "SELECT seq, kind, path, at, data FROM events WHERE run = $1 AND seq >= $2 ORDER BY seq LIMIT $3",
            *(uid, start_seq, limit),
        )
        events = [Event(seq, kind, path, at, decode_event(data)) for seq, kind, path, at, data in rows]
        if events and events[0].seq == start_seq:
            return events
        archived = await self._archive.events(uid, start_seq, events[0].seq if events else start_seq + limit)
        return (archived + events)[:limit]

    async def current(self, run: RunRecord) -> list[Event]:
        """The events that the run's state is folded from: its current generation, and the signals that it took over."""
        events = await self.read(run.uid, run.first_seq, run.next_seq - run.first_seq)
        if not (run.first_seq and (unread := events[0].data["unread"])):
            return events
        rows = await self._database.read(
            "SELECT seq, kind, path, at, data FROM events WHERE run = $1 AND seq = ANY($2) ORDER BY seq",
            run.uid,
            unread,
        )
        if len(rows) < len(unread):  # They are in the archive.
            return await self.read(run.uid, limit=run.next_seq)
        return [*(Event(seq, kind, path, at, decode_event(data)) for seq, kind, path, at, data in rows), *events]

    async def summary(self, run: RunRecord) -> JsonObject:
        """The run's last stored summary, or the summary of its first event. A large output stays a blob reference."""
        summary: JsonObject | None = decode(run.summary) if run.summary else None
        if summary is None:
            return summarize(RunState(await self.read(run.uid, limit=1)))
        if summary.get("waits", ()) is None:  # The waits were too large to store at each change.
            summary["waits"] = summarize(RunState(await self.current(run)))["waits"]
        return summary

    async def intent_before(self, uid: str, outcome: Event) -> Event | None:
        """The latest intent of an effect, which holds its request."""
        rows = await self._database.read(
            "SELECT seq, at, data FROM events WHERE run = $1 AND seq < $2 AND path = $3 AND kind = $4 "
            "ORDER BY seq DESC LIMIT 1",
            *(uid, outcome.seq, outcome.path, str(Kind.INTENT)),
        )
        return next((Event(seq, Kind.INTENT, outcome.path, at, decode_event(data)) for seq, at, data in rows), None)


async def _create_all(transaction: Transaction, appends: list[Append]) -> list[RunRecord]:
    ids = [append.run.id for append in appends]
    rows = await transaction.execute(f"SELECT {records.COLUMNS} FROM runs WHERE id = ANY($1)", ids)
    known = {(run.tenant, run.id): run for run in (RunRecord(*row) for row in rows)}
    if limited := [append.run for append in appends if append.run.flow]:
        await lanes.lock(transaction)
    created, plain = [], []
    for append in appends:
        run = append.run
        if (run.tenant, run.id) in known:
            continue
        if run.thread is None and not run.flow:
            plain.append(records.to_row(run))
            created.append(append)
        else:
            run = await _create_alone(transaction, append)
        known[append.run.tenant, append.run.id] = run
    await transaction.execute_many(records.INSERT, plain)
    await index_tags(transaction, (append.run for append in created))
    await _insert_contents(transaction, created)
    if limited:
        stored = [known[run.tenant, run.id] for run in limited]
        await lanes.let_new_runs_in(transaction, stored, limited[-1].created_at)
    return [known[append.run.tenant, append.run.id] for append in appends]


async def _create_alone(transaction: Transaction, append: Append) -> RunRecord:
    """Create a run whose place depends on the runs before it, even on those of the same commit."""
    run = replace(append.run)  # Change a copy, since this transaction may be rolled back and repeated.
    if lanes.DEBOUNCE in run.limits and (earlier := await _collapse(transaction, append)):
        return earlier
    if run.thread is not None:
        await threads.join_thread(transaction, run, append.thread_owner)
    run.line = lanes.first_line(run)
    if run.line and run.not_before is None:
        run.wake_at = None
    await transaction.execute(records.INSERT, *records.to_row(run))
    await index_tags(transaction, [run])
    await _insert_contents(transaction, [append])
    return run


async def _collapse(transaction: Transaction, append: Append) -> RunRecord | None:
    """Give a debounced start to the run that is waiting in its lane, if one is. That run takes its request."""
    new, alias = append.run, "SELECT run, request_digest FROM run_aliases WHERE tenant = $1 AND id = $2"
    if repeated := await transaction.execute(alias, new.tenant, new.id):
        [(uid, digest)] = repeated
    elif waiting := await transaction.execute(
        f"SELECT uid FROM runs WHERE line = $1 AND not_before > $2 AND NOT {lanes.HAS_UNREAD_CANCEL} FOR UPDATE",
        *(new.limits[lanes.DEBOUNCE].lane, new.created_at),
    ):
        uid, digest = waiting[0][0], new.request_digest
        await transaction.execute("INSERT INTO run_aliases VALUES ($1, $2, $3, $4)", new.tenant, new.id, uid, digest)
        await transaction.execute(
            "UPDATE runs SET not_before = $2, wake_at = CASE WHEN held THEN wake_at ELSE $2 END, flow = $3, "
            "priority = $4, snapshot = $5, version = $6, tags = $7 WHERE uid = $1",
            *(uid, new.not_before, new.flow, new.priority, new.snapshot, new.version, new.tags),
        )
        # No worker has had the run, so its first event is still only a request.
        await transaction.execute("UPDATE events SET data = $2 WHERE run = $1 AND seq = 0", uid, append.rows[0][-1])
        await insert_blobs(transaction, new.tenant, uid, append.blobs)
        await transaction.execute("DELETE FROM run_tags WHERE run = $1", uid)
        await index_tags(transaction, [replace(new, uid=uid)])
    else:
        return None
    [row] = await transaction.execute(f"SELECT {records.COLUMNS} FROM runs WHERE uid = $1", uid)
    return replace(RunRecord(*row), request_digest=digest)


async def _append_all(transaction: Transaction, appends: list[Append]) -> list[Appended]:
    for append in appends:
        if append.seal:
            append.seal()
    current = {row[0]: row for row in await _lock_runs(transaction, appends)}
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
        crashes = 0 if append.finished_a_step or (append.release and not append.release.keeps_crashes) else crashes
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
    if freeing := [append for append in accepted if append.release and append.run.slot]:
        await lanes.free_slots(transaction, [append.run for append in freeing], freeing[-1].rows[-1][4])
    return results


async def _lock_runs(transaction: Transaction, appends: list[Append]) -> Sequence[Row]:
    releasing = [append.run for append in appends if append.release]
    if any(run.slot for run in releasing):
        await lanes.lock(transaction)
    # A child's end is mail to its parent. Locking both at once, in order, keeps two commits from deadlocking.
    return await transaction.execute(
        "SELECT uid, epoch, next_seq, crashes, mail_posted, mail_read FROM runs WHERE uid = ANY($1) "
        "ORDER BY uid FOR UPDATE",
        [append.run.uid for append in appends] + [run.parent_uid for run in releasing if run.parent_uid],
    )


def _scheduling_columns(append: Append, result: Appended) -> tuple[str, str | None, float | None, float | None]:
    """Status, owner, wake time and end time. Unread mail keeps a run due, so parking can never miss a signal."""
    due_at = append.rows[-1][4] if result is Appended.MAIL else None
    if append.release is None:
        return "running", append.run.owner, due_at, None
    status, wake_at, ended_at, _ = append.release
    if due_at is None:
        return status, None, wake_at, ended_at
    return "queued" if status in PARKED else status, None, due_at, ended_at


async def insert_events(transaction: Transaction, rows: Iterable[Row]) -> None:
    await transaction.execute_many(
        "INSERT INTO events VALUES ($1, $2, $3, $4, $5, $6)",
        [row if len(row[5]) < SMALLEST_COMPRESSED_BYTES else (*row[:5], compress_event(row[5])) for row in rows],
    )


async def _insert_contents(transaction: Transaction, appends: Sequence[Append]) -> None:
    await insert_events(transaction, [row for append in appends for row in append.rows])
    for append in appends:
        run = append.run
        if append.blobs:
            await insert_blobs(transaction, run.tenant, run.uid, append.blobs)
        if append.subscribers:
            await queue_notices(transaction, run, append.rows, append.subscribers)
        for change in append.keys:
            await change_key(transaction, run, change)
        if run.thread is not None and append.release and append.release.status in ENDED:
            await threads.release_next_turn(transaction, run, append.rows[-1][4])
        if append.generation:
            begin = "UPDATE runs SET first_seq = $2, first_mail = $3 WHERE uid = $1"
            await transaction.execute(begin, run.uid, *append.generation)
        if append.relatives:
            await _reach_children(transaction, append, append.relatives)
        if run.parent_uid and append.release and (ended_at := append.release.ended_at) is not None:
            await post_from_run(transaction, [_news_of(run, append.release.status, ended_at)])


async def _reach_children(transaction: Transaction, append: Append, relatives: Relatives) -> None:
    letters = list(relatives.letters)
    if relatives.new:
        for wanted, stored in zip(relatives.new, await _create_all(transaction, relatives.new), strict=True):
            if stored.uid != wanted.run.uid:  # Another run took the id after the parent had found it free.
                letters.append(_news_of(wanted.run, "taken", wanted.run.created_at))
    if relatives.cancel:
        attached = "SELECT uid FROM runs WHERE parent_uid = $1 AND ended_at IS NULL AND NOT detached ORDER BY uid"
        id = f"parent:{append.rows[-1][1]}"
        letters += [Letter(uid, relatives.cancel, id) for (uid,) in await transaction.execute(attached, append.run.uid)]
    await post_from_run(transaction, letters)


def _news_of(child: RunRecord, status: str, at: float) -> Letter:
    news = ChildEnded(id=child.id, status=status, by=child.username, sent_at=at)
    return Letter(child.parent_uid or "", Mail(Kind.CHILD, news), f"child:{child.uid}:{child.epoch}")


async def count_failed_steps(database: Database, uids: list[str], code: str) -> Counter[str]:
    """Count, for each run, its own steps that failed with this code.

    Those that a fork inherited, the failures of children and archived events are not counted.
    """
    sql = "SELECT run, seq, data FROM events WHERE run = ANY($1) AND kind = $2"
    steps = ((uid, seq, decode_event(data)) for uid, seq, data in await database.scan(sql, uids, str(Kind.STEP_FAILED)))
    failed = [(uid, seq) for uid, seq, step in steps if step["error"]["code"] == code and step.get("type") != "child"]
    sql = "SELECT run, data FROM events WHERE run = ANY($1) AND seq = 0"
    starts = await database.scan(sql, list({uid for uid, _ in failed})) if failed else []
    inherited = {uid: decode_event(data).get("fork", {}).get("inherited", 0) for uid, data in starts}
    return Counter(uid for uid, seq in failed if seq >= inherited.get(uid, 0))
