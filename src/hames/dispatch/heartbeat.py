"""Renews a worker's lease from a thread. A tool that blocks briefly does not lose the lease, but a hung loop does."""

import logging
import threading
import time

from hames.store.drivers.database import Liveness

RENEWALS_PER_LEASE = 4

log = logging.getLogger("hames.worker")


class Heartbeat:
    def __init__(self, liveness: Liveness, worker: str, lease_s: float, hung_after_s: float) -> None:
        self._liveness = liveness
        self._worker = worker
        self._lease_s = lease_s
        self._hung_after_s = hung_after_s
        self._ticked_at = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="hames-heartbeat", daemon=True)

    async def start(self) -> None:
        await self._liveness.join(self._worker, self._lease_s)
        self._thread.start()

    async def stop(self) -> None:
        self._stopped.set()
        self._thread.join(self._lease_s)
        await self._liveness.leave(self._worker)

    def tick(self) -> None:
        """Called from the event loop, to show that the loop is not hung."""
        self._ticked_at = time.monotonic()

    def _renew(self) -> None:
        while not self._stopped.wait(self._lease_s / RENEWALS_PER_LEASE):
            if time.monotonic() - self._ticked_at < self._hung_after_s:
                try:
                    self._liveness.renew(self._worker)
                except Exception as error:
                    log.warning("could not renew the worker's lease: %s", error)
