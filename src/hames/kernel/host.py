"""The resources of one process that all of its runs share: the store, the clock, thread pools and observers."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from random import Random

from hames.clock import Clock
from hames.journal.events import Event
from hames.kernel.threads import ThreadPool
from hames.slots import FairSlots
from hames.store.records import RunRecord
from hames.store.store import Store

IO_THREADS = 256

log = logging.getLogger("hames.kernel")


class Host:
    def __init__(self, store: Store, clock: Clock, random: Random) -> None:
        self.store = store
        self.clock = clock
        self.random = random
        self.loop = asyncio.get_running_loop()  # Before Python 3.12, each lookup costs a system call.
        self.thread_id = threading.get_ident()  # The thread of the event loop.
        self.observers: list[Callable[[RunRecord, list[Event]], None]] = []  # They get events once those are on disk.
        cores = os.cpu_count() or 1
        self.cpu_slots = FairSlots(cores)
        self.threads = {"io": ThreadPool(IO_THREADS, "hames-io"), "cpu": ThreadPool(cores, "hames-cpu")}
        self._last_uid_us = 0

    def token(self) -> str:
        return f"{self.random.getrandbits(64):016x}"

    def new_uid(self) -> str:
        """A random id with a time prefix, which keeps new rows together in indexes and sorts runs by age."""
        self._last_uid_us = max(int(self.clock.now() * 1e6), self._last_uid_us + 1)
        return f"{self._last_uid_us:013x}{self.random.getrandbits(76):019x}"

    def announce(self, run: RunRecord, events: list[Event]) -> None:
        """Tell followers and observers of events that are now on disk."""
        self.store.notifications.publish(run.uid)
        for observer in self.observers:
            try:
                observer(run, events)
            except Exception:
                log.exception("an observer failed")

    def close(self) -> None:
        for pool in self.threads.values():
            pool.close()
