"""The PostgreSQL driver: URL parsing, a session that reconnects, and a database with one writer and a few readers."""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import asyncpg

from hames.errors import StoreUnavailable, UsageError
from hames.retries import FOR_THE_STORE, retry
from hames.store.drivers.database import Row, T, Transaction

APPLICATION_NAME = "hames"
READERS = 4
MAX_ATTEMPTS = 5
CONNECT_TIMEOUT_S = 10
STATEMENT_TIMEOUT_S = 60  # After this long, the connection is considered dead.

_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_NUMERIC_PARAMETERS = ("connect_timeout", "keepalives", *_TCP_OPTIONS)
# asyncpg lacks these features. A URL may name one only with a listed value, which does not require the feature.
_UNSUPPORTED = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "sslcompression": ("0",),
    "sslsni": ("1",),
    "sslcertmode": ("allow",),
    "load_balance_hosts": ("disable",),
    "client_encoding": ("utf8", "utf-8", "auto"),
    **dict.fromkeys(("hostaddr", "require_auth", "requirepeer", "requiressl", "sslcrldir", "replication"), ()),
}
# Hames finds its stalled connections by their application name, so a URL may not change that name.
_REPLACED = ("application_name", "fallback_application_name")
# SQLSTATE prefixes: connection lost, out of disk or memory, shutting down, I/O error, idle too long, now a standby.
_OUTAGE_STATES = ("08", "53", "57", "58", "25P03", "25006")

# A statement may be prepared while its table is small. Without this setting, its plan would keep scanning the table.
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
# A frozen process keeps its rows locked, and the worker that takes over its runs needs those rows.
_END_STALLED_WRITERS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = '{APPLICATION_NAME}'
    AND backend_xid IS NOT NULL AND wait_event_type = 'Client' AND state_change < now() - interval '3 seconds'
"""

log = logging.getLogger("hames.store")


@dataclass(frozen=True, slots=True)
class Address:
    url: str  # It keeps only the parameters that asyncpg or the server knows.
    connect_timeout_s: float
    socket_options: list[tuple[int, int, int]]


def parse_url(url: str) -> Address:
    base, _, query = url.partition("?")
    parameters = dict(parse_qsl(query))
    numbers = {name: _number(name, parameters.pop(name)) for name in _NUMERIC_PARAMETERS if name in parameters}
    for name in _UNSUPPORTED.keys() & parameters.keys():
        if (value := parameters.pop(name)).lower() not in _UNSUPPORTED[name]:
            remedy = "; sslmode=verify-full also proves who the server is" if name == "channel_binding" else ""
            message = f"the store's URL has {name}={value}, which Hames does not support. Remove it{remedy}"
            raise UsageError(message, code="bad_store")
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, min(numbers.get("keepalives", 1), 1))] + [
        (socket.IPPROTO_TCP, getattr(socket, option), numbers[name])
        for name, option in _TCP_OPTIONS.items()
        if numbers.get(name) and hasattr(socket, option)
    ]
    kept = urlencode({name: value for name, value in parameters.items() if name not in _REPLACED})
    return Address(f"{base}?{kept}" if kept else base, numbers.get("connect_timeout") or CONNECT_TIMEOUT_S, options)


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise UsageError(f"{name} in the store's URL must be a whole number, not {text!r}", code="bad_store")
    return int(text)


class OwnConnection:
    """A connection that reconnects on entering `async with`. An outage in the block raises `StoreUnavailable`."""

    def __init__(self, url: str, set_up: Callable[[asyncpg.Connection], Awaitable[object]] | None = None) -> None:
        self._address = parse_url(url)
        self._set_up = set_up
        self._connection: asyncpg.Connection | None = None

    async def __aenter__(self) -> asyncpg.Connection:
        if self._connection is None or self._connection.is_closed():
            try:
                self._connection = await self._connect()
                if self._set_up:
                    await self._set_up(self._connection)
            except BaseException as error:
                self.drop()
                if isinstance(error, Exception):
                    raise self._unavailable(error) from error
                raise
        return self._connection

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception) and self._is_outage(error):
            self.drop()
            raise self._unavailable(error) from error

    def drop(self) -> None:
        if self._connection:
            self._connection.terminate()
        self._connection = None

    async def _connect(self) -> asyncpg.Connection:
        address, settings = self._address, {"application_name": APPLICATION_NAME}
        connection = await asyncpg.connect(address.url, timeout=address.connect_timeout_s, server_settings=settings)
        # asyncpg does not expose its socket. A Unix socket refuses these options, and does not need them.
        with contextlib.suppress(OSError):
            for option in address.socket_options:
                connection._transport.get_extra_info("socket").setsockopt(*option)
        return connection

    def _is_outage(self, error: Exception) -> bool:
        if self._connection is None or self._connection.is_closed():
            return True
        if isinstance(error, asyncpg.PostgresError):
            return bool(error.sqlstate.startswith(_OUTAGE_STATES))
        return isinstance(error, OSError | asyncpg.InternalClientError)

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        # The driver's complaint about a malformed URL may quote a part of its password.
        malformed = isinstance(error, ValueError) and not isinstance(error, asyncpg.ClientConfigurationError)
        reason = "its URL is malformed; percent-encode the password" if malformed else str(error) or repr(error)
        return StoreUnavailable(f"{'PostgreSQL' if malformed else without_credentials(self._address.url)}: {reason}")


class PostgresDatabase:
    dialect = "postgres"

    def __init__(self, url: str) -> None:
        self._writer = OwnConnection(url, self._set_up_writer)
        self._writer_key = secrets.randbits(31)
        self._scanner = OwnConnection(url)
        self._readers = [
            OwnConnection(url, lambda connection: connection.execute(_PREFER_INDEXES)) for _ in range(READERS)
        ]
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
                return await _read_through_outages(reader, sql, args, STATEMENT_TIMEOUT_S)
            finally:
                self._idle_readers.append(reader)

    async def scan(self, sql: str, *args: Any) -> Sequence[Row]:
        async with self._scanner_slot:
            return await _read_through_outages(self._scanner, sql, args, 10 * STATEMENT_TIMEOUT_S)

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
        """End the previous writer connection. Its last commit may be in progress, and must settle before a retry."""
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


async def _read_through_outages(session: OwnConnection, sql: str, args: Sequence[Any], timeout_s: float) -> list[Row]:
    async def read() -> list[Row]:
        async with session as connection:
            return await _fetch(connection, sql, args, timeout_s)

    async def pause(error: Exception, failures: int) -> None:
        if failures == 1:
            log.warning("holding a read until the store is back: %s", error)
        await asyncio.sleep(FOR_THE_STORE.pause_s(failures))

    try:
        return await retry(read, math.inf, pause, when=lambda error: isinstance(error, StoreUnavailable))
    except asyncpg.DataError:
        if any(_is_unstorable(arg) for arg in args):
            return []  # No row can hold such text. SQLite gives the same answer.
        raise


def _is_unstorable(arg: Any) -> bool:
    if isinstance(arg, list):
        return any(map(_is_unstorable, arg))
    return isinstance(arg, str) and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in arg)
