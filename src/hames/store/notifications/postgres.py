"""Carries notifications between processes with LISTEN and NOTIFY, many in each message."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Iterable, Iterator

import asyncpg

from hames.errors import StoreUnavailable
from hames.journal.values import Json
from hames.store.drivers.postgres import OwnConnection
from hames.store.notifications.hub import Notifications

CHANNEL = "hames_hints"
MAX_MESSAGE_BYTES = 7900  # PostgreSQL's limit is 8,000.
MAX_QUEUED = 10_000
PAUSE_S = 0.02  # A pause after each send makes a busy process batch, while an idle one sends at once.
CHECK_INTERVAL_S = 1.0
TIMEOUT_S = 10


class PostgresChannel:
    def __init__(self, url: str, notifications: Notifications) -> None:
        self._notifications = notifications
        self._session = OwnConnection(url, lambda connection: connection.add_listener(CHANNEL, self._receive))
        self._sender = secrets.token_hex(8)
        self._changed: dict[str, None] = {}
        self._live: list[tuple[str, Json]] = []
        self._queued = asyncio.Event()
        self._closing = False
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._task = asyncio.create_task(self._keep_sending())
        self._notifications.forward = self._queue

    async def close(self) -> None:
        """Send what is still queued, since a command that posts a signal exits right afterwards."""
        self._closing = True
        self._queued.set()
        if self._task:
            await asyncio.wait([self._task], timeout=CHECK_INTERVAL_S)
            self._task.cancel()
        self._session.drop()

    def _queue(self, topic: str, payload: Json) -> None:
        if len(self._changed) + len(self._live) < MAX_QUEUED:
            if payload is None:
                self._changed[topic] = None
            else:
                self._live.append((topic, payload))
            self._queued.set()

    async def _keep_sending(self) -> None:
        while True:
            try:
                async with self._session as connection:
                    await self._send(connection)
            except StoreUnavailable:
                await asyncio.sleep(CHECK_INTERVAL_S)
            if self._closing and not self._queued.is_set():
                return
            await asyncio.sleep(PAUSE_S)
            with contextlib.suppress(TimeoutError):  # Wake up regularly, to reconnect if the connection broke.
                async with asyncio.timeout(CHECK_INTERVAL_S):
                    await self._queued.wait()

    async def _send(self, connection: asyncpg.Connection) -> None:
        notifications = [*self._live, *self._changed.items()]
        self._live, self._changed = [], {}
        self._queued.clear()
        # The number makes each message unique, because PostgreSQL merges identical ones.
        messages = [f'["{self._sender}",{number},{batch}]' for number, batch in enumerate(_batches(notifications))]
        if messages:
            await connection.execute("SELECT pg_notify($1, unnest($2::text[]))", CHANNEL, messages, timeout=TIMEOUT_S)

    def _receive(self, _connection: object, _pid: int, _channel: str, message: str) -> None:
        if not message.startswith(f'["{self._sender}"'):
            for topic, payload in json.loads(message)[2:]:
                self._notifications.deliver(topic, payload)


def _batches(notifications: Iterable[tuple[str, Json]]) -> Iterator[str]:
    """Join notifications into messages. A notification that is too large for one message is not forwarded."""
    batch = ""
    for text in map(json.dumps, notifications):
        if len(text) <= MAX_MESSAGE_BYTES:
            if len(batch) + len(text) > MAX_MESSAGE_BYTES:
                yield batch[1:]
                batch = ""
            batch += "," + text
    if batch:
        yield batch[1:]
