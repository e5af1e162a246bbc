"""The SQLite driver.

Statements run on the event loop, where they take microseconds; on another thread each would queue for the GIL.
Only what waits for the disk leaves the loop: the commit, and the insert of a large file. Otherwise the write lock is
never held across a turn of the loop, so a stuck loop cannot lock other processes out.
"""

import asyncio
import functools
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import apsw

from hames.errors import StoreUnavailable, UsageError
from hames.store.drivers.database import Row, T, Transaction
from hames.store.drivers.disk_thread import DiskThread

BUSY_TIMEOUT_MS = 10_000
LOCK_RETRY_S = 0.001
LOCK_WAIT_S = 1.5
LOCK_RETRIES = 1000

_UNAVAILABLE = (apsw.BusyError, apsw.LockedError, apsw.FullError, apsw.IOError, apsw.ProtocolError)


class SqliteDatabase:
    dialect = "sqlite"

    def __init__(self, path: Path | None) -> None:
        """With no path, the database lives in memory."""
        self.path = path
        self._writer = _connect(path)
        self._writer.set_busy_timeout(0)
        self._reader = _connect(path) if path else self._writer
        self._scanner = _connect(path) if path else self._writer
        self._disk = DiskThread() if path else None
        self._scan_thread = ThreadPoolExecutor(1, "hames-scan")

    async def read(self, sql: str, *args: Any) -> Sequence[Row]:
        try:
            return _query(self._reader, sql, args)
        except _UNAVAILABLE as error:
            raise _unavailable(error) from error

    async def scan(self, sql: str, *args: Any) -> Sequence[Row]:
        if not self.path:
            return await self.read(sql, *args)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._scan_thread, _query, self._scanner, sql, args)
        except _UNAVAILABLE as error:
            raise _unavailable(error) from error

    async def transact(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        try:
            await self._begin()
            try:
                result = await work(_Transaction(self._writer, self._disk))
            except BaseException:
                self._roll_back()
                raise
            if self._disk:
                await self._disk.run(self._commit)
            else:
                self._commit()
        except _UNAVAILABLE as error:
            raise _unavailable(error) from error
        return result

    async def close(self) -> None:
        if self._disk:
            self._disk.close()
        self._scan_thread.shutdown()
        for connection in (self._scanner, self._reader, self._writer):
            connection.close()

    async def _begin(self) -> None:
        deadline = math.inf
        while True:
            try:
                self._writer.execute("BEGIN IMMEDIATE")
                return
            except apsw.BusyError:
                now = asyncio.get_running_loop().time()
                if now >= (deadline := min(deadline, now + LOCK_WAIT_S)):
                    raise StoreUnavailable("another process holds SQLite's write lock") from None
                await asyncio.sleep(LOCK_RETRY_S)

    def _commit(self) -> None:
        try:
            self._writer.execute("COMMIT")
        finally:
            self._roll_back()

    def _roll_back(self) -> None:
        if self._writer.in_transaction:
            self._writer.execute("ROLLBACK")


class _Transaction:
    def __init__(self, connection: apsw.Connection, thread: DiskThread | None) -> None:
        self._connection = connection
        self._thread = thread

    async def execute(self, sql: str, *args: Any) -> Sequence[Row]:
        return _query(self._connection, sql, args)

    async def execute_many(self, sql: str, rows: Iterable[Row]) -> None:
        self._connection.executemany(_translate(sql), rows)

    async def execute_large(self, sql: str, *args: Any) -> None:
        if self._thread is None:
            _query(self._connection, sql, args)
            return
        try:
            await self._thread.run(functools.partial(_query, self._connection, sql, args))
        except asyncio.CancelledError:
            self._thread.block_until_idle()  # The connection must be free before a rollback.
            raise

    async def execute_script(self, sql: str) -> None:
        self._connection.execute(sql).fetchall()


def _unavailable(error: apsw.Error) -> StoreUnavailable:
    cause = " (the disk may be full)" if isinstance(error, apsw.IOError) else ""
    return StoreUnavailable(f"{error}{cause}")


def _connect(path: Path | None) -> apsw.Connection:
    try:
        connection = apsw.Connection(str(path or ":memory:"))
        connection.set_busy_timeout(BUSY_TIMEOUT_MS)
        _use_write_ahead_log(connection)
        connection.pragma("synchronous", "full")
        connection.pragma("fullfsync", True)  # On macOS, a plain fsync stops at the drive's cache.
        connection.pragma("secure_delete", True)  # Erased or archived data must leave no trace in the file.
    except apsw.Error as error:
        raise UsageError(f"cannot open the store {path}: {error}", code="bad_store") from error
    return connection


def _use_write_ahead_log(connection: apsw.Connection) -> None:
    # If two processes switch a new file to WAL at once, SQLite refuses one and ignores the busy timeout.
    for _ in range(LOCK_RETRIES):
        try:
            connection.pragma("journal_mode", "wal")
            return
        except apsw.BusyError:
            apsw.sleep(1)
    connection.pragma("journal_mode", "wal")


def _query(connection: apsw.Connection, sql: str, args: Sequence[Any]) -> Sequence[Row]:
    bound = [json.dumps(arg) if type(arg) is list else arg for arg in args]
    return connection.execute(_translate(sql), bound).fetchall()


@functools.lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    sql = re.sub(r"= ANY\((\$\d+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
    return re.sub(r" FOR (UPDATE( SKIP LOCKED)?|KEY SHARE)", "", sql).replace("$", "?")
