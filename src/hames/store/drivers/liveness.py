"""Liveness on one machine: lock files for a SQLite file, and a set for a store in memory."""

import contextlib
import math
import os
import time
from pathlib import Path

import apsw

STALE_FILE_S = 24 * 3600


class FileLiveness:
    """Each worker holds a lock on its own file, and keeps touching that file.

    A free lock means that the worker is dead. A locked file with an old time means that it is frozen.
    SQLite's lock is used because it is portable, no child inherits it, and it works within one process too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: dict[str, apsw.Connection] = {}

    async def join(self, worker: str, lease_s: float) -> None:
        self._folder.mkdir(exist_ok=True)
        self._locks[worker] = _lock(self._file(worker), apsw.SQLITE_OPEN_CREATE)
        for file in self._folder.glob("*.lock"):
            if _age_s(file) > STALE_FILE_S:
                await self.is_alive(file.stem, lease_s)

    def renew(self, worker: str) -> None:
        os.utime(self._file(worker))

    async def leave(self, worker: str) -> None:
        self._locks.pop(worker).close()
        self._file(worker).unlink(missing_ok=True)

    async def is_alive(self, worker: str, lease_s: float) -> bool:
        file = self._file(worker)
        try:
            _lock(file).close()
        except apsw.BusyError:
            return _age_s(file) < lease_s
        except apsw.CantOpenError:
            return file.exists() and _age_s(file) < lease_s
        file.unlink(missing_ok=True)
        return False

    async def may_go_on(self, worker: str) -> bool:
        return await self.is_alive(worker, lease_s=math.inf)

    async def has_workers(self) -> bool:
        for file in self._folder.glob("*.lock"):
            if await self.may_go_on(file.stem):
                return True
        return False

    def _file(self, worker: str) -> Path:
        return self._folder / f"{worker}.lock"


class MemoryLiveness:
    """For a store that only this process can see."""

    def __init__(self) -> None:
        self._workers: set[str] = set()

    async def join(self, worker: str, lease_s: float) -> None:
        self._workers.add(worker)

    def renew(self, worker: str) -> None:
        """Nothing expires within one process."""

    async def leave(self, worker: str) -> None:
        self._workers.discard(worker)

    async def is_alive(self, worker: str, lease_s: float) -> bool:
        return worker in self._workers

    async def may_go_on(self, worker: str) -> bool:
        return worker in self._workers

    async def has_workers(self) -> bool:
        return bool(self._workers)


def _lock(file: Path, flags: int = 0) -> apsw.Connection:
    connection = apsw.Connection(str(file), flags=apsw.SQLITE_OPEN_READWRITE | flags)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        connection.pragma("journal_mode", "off")
        connection.execute("BEGIN EXCLUSIVE")
        on_failure.pop_all()
    return connection


def _age_s(file: Path) -> float:
    try:
        return time.time() - file.stat().st_mtime
    except FileNotFoundError:
        return float("inf")
