"""PostgreSQL as a store's database: one connection that writes, and a few that read."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import asyncpg

from hames.errors import UsageError
from hames.store.commits import FIRST_RETRY_S, LONGEST_RETRY_S
from hames.store.database import Row, StoreUnavailable, T, Transaction
from hames.store.postgres.session import APPLICATION_NAME, Session

READERS = 4
STATEMENT_TIMEOUT_S = 60  # past this, the connection is taken for dead
MAX_ATTEMPTS = 5

# Statements are prepared once, perhaps while a table is still small. Without this, their plans go on scanning it.
_PREFER_INDEXES = "SET enable_seqscan = off; SET jit = off"
_SET_UP_WRITER = f"""
    {_PREFER_INDEXES}; SET lock_timeout = '1500ms'; SET idle_in_transaction_session_timeout = '5min';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', FALSE) WHERE current_setting('synchronous_commit') = 'off'
"""
_SCHEMA = """
    SELECT current_schema(), current_setting('search_path'), has_schema_privilege(current_schema(), 'CREATE'),
        to_regclass('schema_versions') IS NOT NULL
"""
_WRITER_LOCKS = 7286
_END_EARLIER_WRITER = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = {_WRITER_LOCKS} AND objid = $1 AND objsubid = 2
"""
# A frozen process keeps its rows locked, and those are the very rows that its successor needs.
_END_STALLED_WRITERS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = '{APPLICATION_NAME}'
    AND backend_xid IS NOT NULL AND wait_event_type = 'Client' AND state_change < now() - interval '3 seconds'
"""

log = logging.getLogger("hames.store")


class PostgresDatabase:
    dialect = "postgres"

    def __init__(self, url: str) -> None:
        self._writer = Session(url, self._set_up_writer)
        self._writer_key = secrets.randbits(31)
        self._scanner = Session(url)
        self._readers = [Session(url, lambda connection: connection.execute(_PREFER_INDEXES)) for _ in range(READERS)]
        self._idle_readers = list(self._readers)
        self._reader_slots = asyncio.Semaphore(READERS)
        self._scanner_slot = asyncio.Lock()

    async def connect(self) -> None:
        """Fail at once if the server cannot be reached. From then on, every statement waits out an outage."""
        try:
            async with self._readers[-1] as connection:
                [(schema, search_path, may_create, is_set_up)] = await connection.fetch(_SCHEMA)
        except StoreUnavailable as error:
            raise UsageError(f"cannot open the store {error}", code="bad_store") from error
        if not (is_set_up or may_create):
            self._readers[-1].drop()
            problem = f"this user may not create tables in the schema {schema}"
            missing = f"no schema of the search_path {search_path} exists and is usable; create it with CREATE SCHEMA"
            raise UsageError(f"cannot open the store: {problem if schema else missing}", code="bad_store")

    async def read(self, sql: str, *args: Any) -> Sequence[Row]:
        async with self._reader_slots:
            reader = self._idle_readers.pop()
            try:
                return await _read_patiently(reader, sql, args, STATEMENT_TIMEOUT_S)
            finally:
                self._idle_readers.append(reader)

    async def scan(self, sql: str, *args: Any) -> Sequence[Row]:
        async with self._scanner_slot:
            return await _read_patiently(self._scanner, sql, args, 10 * STATEMENT_TIMEOUT_S)

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            async with self._writer as connection:
                try:
                    return await self._attempt(connection, work)
                except asyncpg.UniqueViolationError:
                    # Another process stored the row since `work` looked for it. The next attempt finds it.
                    if not attempts_left:
                        raise
                except asyncpg.LockNotAvailableError:
                    await connection.execute(_END_STALLED_WRITERS, timeout=STATEMENT_TIMEOUT_S)
                except asyncpg.TransactionRollbackError as error:
                    log.debug("repeating a transaction: %s", error)
        raise StoreUnavailable("other transactions keep its rows locked")

    async def close(self) -> None:
        for session in (self._writer, self._scanner, *self._readers):
            session.drop()

    async def _attempt(self, connection: asyncpg.Connection, work: Callable[[Transaction], Awaitable[T]]) -> T:
        try:
            await connection.execute("BEGIN", timeout=STATEMENT_TIMEOUT_S)
            result = await work(_Transaction(connection))
            await connection.execute("COMMIT", timeout=STATEMENT_TIMEOUT_S)
        except (asyncio.CancelledError, OSError):
            self._writer.drop()
            raise
        except Exception:
            if not connection.is_closed():
                await connection.execute("ROLLBACK", timeout=STATEMENT_TIMEOUT_S)
            raise
        return result

    async def _set_up_writer(self, connection: asyncpg.Connection) -> None:
        """A commit whose reply was lost may still be under way. It must settle before it is repeated."""
        await connection.execute(_SET_UP_WRITER)
        await connection.execute(_END_EARLIER_WRITER, self._writer_key)
        await connection.execute(f"SELECT pg_advisory_lock({_WRITER_LOCKS}, $1)", self._writer_key)


class _Transaction:
    def __init__(self, connection: asyncpg.Connection) -> None:
        self._connection = connection

    async def execute(self, sql: str, *args: Any) -> Sequence[Row]:
        return await _fetch(self._connection, sql, args, STATEMENT_TIMEOUT_S)

    async def execute_many(self, sql: str, rows: Iterable[Row]) -> None:
        if batch := list(rows):
            await self._connection.executemany(sql, batch, timeout=STATEMENT_TIMEOUT_S)

    async def execute_large(self, sql: str, *args: Any) -> None:
        await self.execute(sql, *args)

    async def execute_script(self, sql: str) -> None:
        await self._connection.execute(sql)


async def _fetch(connection: asyncpg.Connection, sql: str, args: Sequence[Any], timeout_s: float) -> list[Row]:
    return list(map(tuple, await connection.fetch(sql, *args, timeout=timeout_s)))


async def _read_patiently(session: Session, sql: str, args: Sequence[Any], timeout_s: float) -> list[Row]:
    delay_s = FIRST_RETRY_S
    while True:
        try:
            async with session as connection:
                return await _fetch(connection, sql, args, timeout_s)
        except StoreUnavailable as error:
            if delay_s == FIRST_RETRY_S:
                log.warning("holding a read until the store is back: %s", error)
            await asyncio.sleep(delay_s)
            delay_s = min(delay_s * 2, LONGEST_RETRY_S)
        except asyncpg.DataError:
            if any(_is_unstorable(arg) for arg in args):
                return []  # no row holds such text, which is also SQLite's answer
            raise


def _is_unstorable(arg: Any) -> bool:
    if isinstance(arg, list):
        return any(map(_is_unstorable, arg))
    return isinstance(arg, str) and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in arg)
