"""A process's connection to Temporal. It advances the runs placed here, and reports due runs from the outbox."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from datetime import timedelta
from pathlib import Path

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, TLSConfig
from temporalio.worker import Worker

from hames.definitions.settings import TemporalSettings
from hames.dispatch.temporal.workflow import ADVANCE, WAKE, WORKFLOW, RunWorkflow
from hames.errors import UsageError
from hames.kernel.host import Host
from hames.store.notifications.hub import DUE
from hames.store.records import RunRecord
from hames.store.tables.outbox import OutboxEntry, mark_sent, take_unsent

HEARTBEAT_S = 3.0
RECONNECT_S = 2.0
CLOSE_TIMEOUT_S = 5.0
SWEEP_INTERVAL_S = 0.25
SENT_AT_ONCE = 16
SENDING_S = 10.0  # Any process resends an outbox entry that Temporal has not confirmed in this time.
REMIND_AFTER_S = 60.0  # A confirmed entry is resent after this time, in case Temporal lost it.

log = logging.getLogger("hames.temporal")


class TemporalLink:
    def __init__(
        self,
        host: Host,
        settings: TemporalSettings,
        folder: Path,
        advance: Callable[[str], Awaitable[RunRecord | None]],
        max_runs: int,
    ) -> None:
        self._store = host.store
        self._clock = host.clock
        self._settings = settings
        self._tls = _tls(settings, folder)  # Read now, so that a wrong certificate path stops the process at its start.
        self._advance_placed = advance
        self._max_runs = max_runs
        self._is_reachable = True
        self._task = asyncio.create_task(self._stay_connected())

    async def close(self) -> None:
        """Leave Temporal, which then places this process's runs on other workers."""
        if not self._task.cancelling():
            self._task.cancel()
            await asyncio.wait([self._task], timeout=CLOSE_TIMEOUT_S)

    async def _stay_connected(self) -> None:
        settings = self._settings
        while not self._task.cancelling():
            try:
                client = await Client.connect(
                    settings.address, namespace=settings.namespace, api_key=settings.api_key, tls=self._tls
                )
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._worker(client).run())
                    tasks.create_task(self._send_outbox(client))
            except Exception as error:
                self._report(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
                await asyncio.sleep(RECONNECT_S)

    def _worker(self, client: Client) -> Worker:
        return Worker(
            client,
            task_queue=self._queue(self._settings.pool),
            workflows=[RunWorkflow],
            activities=[self._advance],
            max_concurrent_activities=self._max_runs,
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_S),
            max_cached_workflows=0,  # Histories are short, and a cached workflow stalls if its worker dies.
        )

    @activity.defn(name=ADVANCE)
    async def _advance(self, uid: str) -> float | None:
        """Returns the seconds until the run's timer, if it parked with one."""
        advancing = asyncio.ensure_future(self._advance_placed(uid))
        try:
            while not (await asyncio.wait([advancing], timeout=HEARTBEAT_S))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            advancing.cancel()  # This only stops watching the run, which continues.
            raise ApplicationError("this worker let go", category=ApplicationErrorCategory.BENIGN) from None
        run = advancing.result()
        if run is None or run.wake_at is None:
            return None
        await mark_sent(self._store, OutboxEntry(uid, run.name, run.wake_at), run.wake_at + REMIND_AFTER_S)
        return max(run.wake_at - self._clock.now(), 0.001)

    async def _send_outbox(self, client: Client) -> None:
        nudged = asyncio.Event()
        with self._store.notifications.listen(DUE, lambda _: nudged.set()):
            while True:
                nudged.clear()
                now = self._clock.now()
                due = await take_unsent(self._store, now, now + SENDING_S, SENT_AT_ONCE)
                await asyncio.gather(*(self._send(client, entry) for entry in due))
                if len(due) < SENT_AT_ONCE:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(SWEEP_INTERVAL_S):
                            await nudged.wait()

    async def _send(self, client: Client, entry: OutboxEntry) -> None:
        try:
            await client.start_workflow(
                WORKFLOW,
                entry.uid,
                id=f"{self._settings.task_queue}-{entry.uid}",
                task_queue=self._queue(self._settings.pool_of(entry.name)),
                start_signal=WAKE,
                rpc_timeout=timedelta(seconds=SENDING_S),
            )
        except RPCError as error:
            self._report(error)
            await asyncio.sleep(RECONNECT_S)
        else:
            self._report(None)
            await mark_sent(self._store, entry, self._clock.now() + REMIND_AFTER_S)

    def _queue(self, pool: str) -> str:
        return f"{self._settings.task_queue}-{pool}"

    def _report(self, error: BaseException | None) -> None:
        """Log and alert once when Temporal becomes unreachable, and once when it is back."""
        if self._is_reachable == (error is None):
            return
        self._is_reachable, address = error is None, self._settings.address
        state = f"fails, and due runs wait for it: {error}" if error else "is back"
        message = f"Temporal at {address} {state}"
        log.warning("%s", message)
        self._store.notifications.alert("temporal_unreachable", "critical", address, message, resolved=error is None)


def _tls(settings: TemporalSettings, folder: Path) -> TLSConfig | bool:
    implied = settings.api_key or settings.tls_ca or settings.tls_cert or settings.tls_server_name
    if not (implied if settings.tls is None else settings.tls):
        return False

    def read(key: str, path: str | None) -> bytes | None:
        try:
            return None if path is None else (folder / path).read_bytes()
        except OSError as error:
            raise UsageError(f"hames.toml: temporal.{key}: cannot read {path}: {error.strerror}") from error

    return TLSConfig(
        server_root_ca_cert=read("tls_ca", settings.tls_ca),
        client_cert=read("tls_cert", settings.tls_cert),
        client_private_key=read("tls_key", settings.tls_key),
        domain=settings.tls_server_name,
    )
