"""One connection to PostgreSQL, opened again whenever it breaks."""

import contextlib
from collections.abc import Awaitable, Callable
from types import TracebackType

import asyncpg

from hames.store.database import StoreUnavailable
from hames.store.postgres.urls import parse_url, without_credentials

APPLICATION_NAME = "hames"

# By SQLSTATE: connection lost, out of disk or memory, shutting down, I/O error, idle too long, now a standby.
_OUTAGES = ("08", "53", "57", "58", "25P03", "25006")


class Session:
    """`async with session as connection`. An outage inside leaves as `StoreUnavailable`."""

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
        # asyncpg has no public way to its socket. A Unix socket refuses these options, and does not need them.
        with contextlib.suppress(OSError):
            for option in address.socket_options:
                connection._transport.get_extra_info("socket").setsockopt(*option)
        return connection

    def _is_outage(self, error: Exception) -> bool:
        if self._connection is None or self._connection.is_closed():
            return True
        if isinstance(error, asyncpg.PostgresError):
            return bool(error.sqlstate.startswith(_OUTAGES))
        return isinstance(error, OSError | asyncpg.InternalClientError)

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        # The driver's complaint about a malformed URL may quote a part of its password.
        malformed = isinstance(error, ValueError) and not isinstance(error, asyncpg.ClientConfigurationError)
        reason = "its URL is malformed; percent-encode the password" if malformed else str(error) or repr(error)
        return StoreUnavailable(f"{'PostgreSQL' if malformed else without_credentials(self._address.url)}: {reason}")
