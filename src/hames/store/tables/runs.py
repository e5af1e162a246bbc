"""Finding runs, and claiming them or taking them from their owner."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hames.clock import Clock
from hames.errors import NotFound
from hames.journal.events import FORMAT
from hames.journal.values import is_label
from hames.store.commits import GroupCommit
from hames.store.drivers.database import Database, Transaction
from hames.store.records import COLUMNS, RunRecord
from hames.store.tables import lanes
from hames.store.tables.base import Table, containing
from hames.store.tables.threads import UNFINISHED

_FEW_RUNS = 2000
# A worker does not need a run's code to cancel it, or to resolve the doubts of a run that has ended.
_NEEDS_NO_CODE = f"(ended_at IS NOT NULL OR {lanes.HAS_UNREAD_CANCEL})"
# A parent may yet ask for its child's result.
_HAS_NO_PARENT_UNDER_WAY = (
    "(parent_uid IS NULL OR NOT EXISTS "
    "(SELECT 1 FROM runs AS above WHERE above.uid = runs.parent_uid AND above.ended_at IS NULL))"
)
_HAS_TEXT = "lower(name || ' ' || id || ' ' || username || ' ' || COALESCE(thread, '')) LIKE lower(?) ESCAPE '!'"
_IS_LAST_TURN = (
    "thread IS NOT NULL AND NOT EXISTS (SELECT 1 FROM runs AS later "
    "WHERE later.tenant = runs.tenant AND later.thread = runs.thread AND later.turn > runs.turn)"
)
_UNDER_WAY_BELOW = f"""
    WITH RECURSIVE below (member) AS (
        SELECT uid FROM runs WHERE parent_uid = ANY($1) AND parent_uid IS NOT NULL AND {{open}}
        UNION SELECT uid FROM below CROSS JOIN runs WHERE parent_uid = member AND {{open}}
    )
    SELECT {COLUMNS} FROM below CROSS JOIN runs WHERE uid = member
"""
# This query jumps from tenant to tenant in the index, so it never reads the runs that have ended.
_COUNT_BY_STATUS = """
    WITH RECURSIVE tenants (name) AS (
        SELECT min(tenant) FROM runs
        UNION ALL SELECT (SELECT min(tenant) FROM runs WHERE tenant > tenants.name) FROM tenants
        WHERE tenants.name IS NOT NULL
    )
    SELECT status, count(*) FROM runs WHERE tenant IN (SELECT name FROM tenants) AND status = ANY($1) GROUP BY status
"""


@dataclass(frozen=True, slots=True)
class RunFilter:
    tenant: str
    statuses: Sequence[str] = ()
    name: str | None = None
    user: str | None = None
    thread: str | None = None
    since: float | None = None
    until: float | None = None
    id_prefix: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    text: str | None = None  # A part of the run's name, id, user or thread, in any letter case.
    needs_answer: bool = False
    is_last_turn: bool = False  # The run is the latest of a thread.
    before_uid: str | None = None  # The last run of the previous page.


class _Claim(NamedTuple):
    run: RunRecord
    worker: str
    clock: Clock  # A rate counts the time of the commit, which may be well after that of the call.


class RunTable(Table):
    def __init__(self, database: Database, commits: GroupCommit, clock: Clock) -> None:
        super().__init__(database, commits)
        self._clock = clock

    async def find(self, tenant: str, id: str) -> RunRecord | None:
        found = await self._select("id = $1 AND tenant = $2", id, tenant)
        aliased = "uid = (SELECT run FROM run_aliases WHERE id = $1 AND tenant = $2)"
        return next(iter(found or await self._select(aliased, id, tenant)), None)

    async def get(self, tenant: str, id: str) -> RunRecord:
        if run := is_label(id) and await self.find(tenant, id):
            return run
        raise NotFound(f"there is no run {id!r}")

    async def finished(self, before: float, size: int, where: str = "TRUE") -> AsyncIterator[list[RunRecord]]:
        """Pages of the finished runs that ended before this time, oldest first."""
        after: tuple[float | None, str] = (0.0, "")
        while rows := await self._database.scan(
            f"SELECT {COLUMNS} FROM runs WHERE ended_at IS NOT NULL AND {where} AND ended_at < $1 "
            f"AND {_HAS_NO_PARENT_UNDER_WAY} AND (ended_at, uid) > ($2, $3) ORDER BY ended_at, uid LIMIT $4",
            *(before, *after, size),
        ):
            runs = [RunRecord(*row) for row in rows]
            yield [run for run in runs if run.is_finished]
            after = (runs[-1].ended_at, runs[-1].uid)

    async def count_by_status(self, statuses: Sequence[str]) -> dict[str, int]:
        counted = {row[0]: row[1] for row in await self._database.scan(_COUNT_BY_STATUS, list(statuses))}
        return {status: counted.get(status, 0) for status in statuses}

    async def longest_delay_s(self, now: float) -> float:
        """How long the oldest due run has been waiting for a worker."""
        sql = "SELECT wake_at FROM runs WHERE wake_at <= $1 AND owner IS NULL AND NOT held ORDER BY wake_at LIMIT 1"
        return next((now - wake_at for (wake_at,) in await self._database.scan(sql, now)), 0.0)

    async def by_uids(self, uids: list[str]) -> list[RunRecord]:
        return await self._select("uid = ANY($1)", uids)

    async def children(self, parent: RunRecord, limit: int) -> list[RunRecord]:
        """The oldest come first."""
        return await self._select("parent_uid = $1 ORDER BY uid || '' LIMIT $2", parent.uid, limit)

    async def under_way_below(self, uids: list[str], *, or_in_doubt: bool = False) -> list[RunRecord]:
        """The children of these runs that have not ended, and theirs in turn."""
        sql = _UNDER_WAY_BELOW.format(open=UNFINISHED if or_in_doubt else "ended_at IS NULL")
        return [RunRecord(*row) for row in await self._database.read(sql, uids)]

    async def slot_holders(self, lanes: list[str]) -> list[RunRecord]:
        return await self._select("slot = ANY($1) AND slot IS NOT NULL", lanes)

    async def newest(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        """Each status has a subquery: given a list, SQLite would read all the tenant's runs to find a rare status.

        They are in one statement, or a run whose status changed between two of them could be missed.
        """
        statuses: list[str | None] = [*set(wanted.statuses)] or [None]
        args: list[Any] = []
        pages = [f"SELECT uid FROM ({await self._page(status, wanted, limit, args)}) AS page" for status in statuses]
        rows = await self._database.scan(
            f"SELECT {COLUMNS} FROM runs WHERE uid IN ({' UNION ALL '.join(pages)})", *args
        )
        return sorted((RunRecord(*row) for row in rows), key=lambda run: run.uid, reverse=True)[:limit]

    async def _page(self, status: str | None, wanted: RunFilter, limit: int, args: list[Any]) -> str:
        """A query for the uids of one status. Its parameters are added to `args`, whose first is the tenant."""
        # A thread has few runs, so its index plus a sort is fastest. Appending '' disables the other indexes.
        unindexed = " || ''" if wanted.thread else ""
        tags = [f"{key}:{value}" for key, value in wanted.tags.items()]
        source, order = "runs", f"uid{unindexed}"
        # Otherwise the first tag's index leads, unless few runs have the status. CROSS JOIN holds SQLite to that order.
        is_led_by_tag = bool(tags) and not wanted.thread
        if is_led_by_tag and status:
            is_led_by_tag = await self.count(wanted.tenant, status, _FEW_RUNS) == _FEW_RUNS
        if is_led_by_tag:
            source, order = "(SELECT tenant AS owning, tag, run FROM run_tags) AS tagged CROSS JOIN runs", "run"
        terms: dict[str, Any] = {
            "tenant = ?": wanted.tenant,
            f"status{unindexed} = ?": status,
            f"name{unindexed} = ?": wanted.name,
            f"username{unindexed} = ?": wanted.user,
            "thread = ?": wanted.thread,
            "created_at >= ?": wanted.since,
            "created_at < ?": wanted.until,
            f"substr(id, 1, {len(wanted.id_prefix or '')}) = ?": wanted.id_prefix,
            _HAS_TEXT: containing(wanted.text) if wanted.text else None,
            "run < ?" if is_led_by_tag else "uid < ?": wanted.before_uid,
            "uid = run AND owning = $1 AND tag = ?": tags.pop(0) if is_led_by_tag else None,
        }
        for number, tag in enumerate(tags):
            has = f"SELECT 1 FROM run_tags t{number} WHERE t{number}.tenant = $1 AND t{number}.run = uid"
            terms[f"EXISTS ({has} AND t{number}.tag = ?)"] = tag
        given = {term: value for term, value in terms.items() if value is not None}
        where = " AND ".join(term.replace("?", f"${number}") for number, term in enumerate(given, len(args) + 1))
        args += given.values()
        if wanted.needs_answer:
            where += " AND needs_answer"
        if wanted.is_last_turn:
            where += f" AND {_IS_LAST_TURN}"
        # It reads only one index, which also holds the columns that it filters by.
        return f"SELECT uid FROM {source} WHERE {where} ORDER BY {order} DESC LIMIT {limit:d}"

    async def turns_before(self, tenant: str, thread: str, turn: int, limit: int) -> list[RunRecord]:
        """The runs of a thread that come before this turn, latest first."""
        where = "tenant = $1 AND thread = $2 AND turn < $3 ORDER BY turn DESC LIMIT $4"
        return await self._select(where, tenant, thread, turn, limit)

    async def current_turn(self, run: RunRecord) -> RunRecord | None:
        """The first unfinished turn of this run's thread, which a held run waits for."""
        unfinished = f"tenant = $1 AND thread = $2 AND {UNFINISHED} ORDER BY turn LIMIT 1"
        return next(iter(await self._select(unfinished, run.tenant, run.thread)), None)

    async def due(
        self, now: float, *, python_names: list[str], has_deps: bool, limit: int, queue: tuple[str, int] | None = None
    ) -> list[RunRecord]:
        """Due runs that have no owner, and that a worker with these Python programs may advance."""
        deps = "" if has_deps else " AND NOT needs_deps"
        return await self._select(
            f"{'tenant = $5 AND priority = $6 AND ' if queue else ''}wake_at <= $1 AND owner IS NULL AND format <= $2 "
            f"AND ((kind != 'python' OR name = ANY($3)){deps} OR {_NEEDS_NO_CODE}) ORDER BY wake_at LIMIT $4",
            *(now, FORMAT, python_names, limit, *(queue or ())),
        )

    async def due_and_bound_to(self, now: float, worker: str, limit: int) -> list[RunRecord]:
        where = "wake_at <= $1 AND owner IS NULL AND bound_to = $2 ORDER BY wake_at LIMIT $3"
        return await self._select(where, now, worker, limit)

    async def needs_code(self, run: RunRecord) -> bool:
        """Whether only a worker that has the run's Python code can take it further."""
        if not run.needs_own_code:
            return False
        return not await self._database.read(f"SELECT 1 FROM runs WHERE uid = $1 AND {_NEEDS_NO_CODE}", run.uid)

    async def due_queues(self, now: float) -> list[tuple[str, int]]:
        """Each tenant and priority that has due runs, the highest priority of a tenant first.

        The query jumps from one to the next in the index, so the length of the queues does not matter.
        """
        rows = await self._database.read(
            "WITH RECURSIVE tenants (name) AS ("
            "SELECT MIN(tenant) FROM runs WHERE wake_at IS NOT NULL UNION ALL "
            "SELECT (SELECT MIN(tenant) FROM runs WHERE wake_at IS NOT NULL AND tenant > tenants.name) "
            "FROM tenants WHERE tenants.name IS NOT NULL), "
            "queues (name, level) AS ("
            "SELECT name, (SELECT MAX(priority) FROM runs WHERE wake_at IS NOT NULL AND tenant = tenants.name) "
            "FROM tenants UNION ALL SELECT name, (SELECT MAX(priority) FROM runs "
            "WHERE wake_at IS NOT NULL AND tenant = queues.name AND priority < level) "
            "FROM queues WHERE level IS NOT NULL) "
            "SELECT name, level FROM queues WHERE (SELECT MIN(wake_at) FROM runs "
            "WHERE wake_at IS NOT NULL AND tenant = queues.name AND priority = level) <= $1 ORDER BY name, level DESC",
            now,
        )
        return [(tenant, priority) for tenant, priority in rows]

    async def count(self, tenant: str, status: str, at_most: int) -> int:
        [(count,)] = await self._database.read(
            "SELECT COUNT(*) FROM (SELECT 1 FROM runs WHERE tenant = $1 AND status = $2 LIMIT $3) AS found",
            *(tenant, status, at_most),
        )
        return int(count)

    async def possibly_in_doubt(self) -> list[RunRecord]:
        """An effect can stay in doubt after its run has ended. A run that is only waiting has no such effect."""
        rows = await self._database.scan(f"SELECT {COLUMNS} FROM runs WHERE needs_answer AND status <> 'waiting'")
        return [RunRecord(*row) for row in rows]

    async def with_mail(self, owner: str) -> list[str]:
        return await self._read_column("SELECT uid FROM runs WHERE owner = $1 AND mail_posted > mail_read", owner)

    async def next_wake_at(self, after: float) -> float | None:
        [(wake_at,)] = await self._database.read("SELECT MIN(wake_at) FROM runs WHERE wake_at > $1", after)
        return None if wake_at is None else float(wake_at)

    async def owners(self) -> list[str]:
        return await self._read_column("SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL")

    async def claim(self, run: RunRecord, worker: str) -> RunRecord | None:
        """Take ownership of a run. Return None if another worker has taken it since `run` was read, or it must wait."""
        return await self._commits.write_in_bulk(_claim_all, _Claim(run, worker, self._clock), patient=True)

    def take_from(self, worker: str, now: float, *, uid: str | None = None) -> asyncio.Future[None]:
        """Fence a dead worker off from its runs, or from one of them, and make them due."""

        async def work(transaction: Transaction) -> None:
            await transaction.execute(
                "UPDATE runs SET owner = NULL, epoch = epoch + 1, crashes = crashes + 1, wake_at = $2, "
                "status = CASE WHEN ended_at IS NULL THEN 'queued' ELSE status END "
                "WHERE owner = $1 AND uid = COALESCE($3, uid)",
                *(worker, now, uid),
            )

        return self._commits.write(work, patient=True)

    async def bind(self, run: RunRecord, worker: str | None) -> None:
        await self._commits.execute("UPDATE runs SET bound_to = $2 WHERE uid = $1", run.uid, worker)

    async def _select(self, where: str, *args: Any) -> list[RunRecord]:
        rows = await self._database.read(f"SELECT {COLUMNS} FROM runs WHERE {where}", *args)
        return [RunRecord(*row) for row in rows]


async def _claim_all(transaction: Transaction, claims: list[_Claim]) -> list[RunRecord | None]:
    uids = [claim.run.uid for claim in claims]
    if limited := [run for run, _, _ in claims if run.flow or run.not_before]:
        await lanes.lock(transaction)
    free = await transaction.execute(
        "SELECT uid FROM runs WHERE uid = ANY($1) AND owner IS NULL ORDER BY uid FOR UPDATE SKIP LOCKED", uids
    )
    locked = {row[0] for row in free}
    if limited := [run for run in limited if run.uid in locked]:
        locked -= {run.uid for run in limited} - await lanes.admitted(transaction, limited, claims[0].clock.now())
    await transaction.execute_many(
        f"UPDATE runs SET owner = $3, epoch = epoch + 1, wake_at = NULL, format = {FORMAT}, "
        "status = CASE WHEN ended_at IS NULL THEN 'running' ELSE status END WHERE uid = $1 AND epoch = $2",
        [(run.uid, run.epoch, worker) for run, worker, _ in claims if run.uid in locked],
    )
    # Read back, since an earlier try of this transaction may have committed and lost its reply.
    rows = await transaction.execute(f"SELECT {COLUMNS} FROM runs WHERE uid = ANY($1)", uids)
    current = {(run.uid, run.epoch, run.owner): run for run in (RunRecord(*row) for row in rows)}
    return [current.get((run.uid, run.epoch + 1, worker)) for run, worker, _ in claims]
