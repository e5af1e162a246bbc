"""Group commit: all writes that arrive while one commit waits for the disk share the next commit."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from hames.errors import StoreUnavailable
from hames.retries import FOR_THE_STORE
from hames.store.drivers.database import Database, Row, T, Transaction

Item = TypeVar("Item")
Work: TypeAlias = Callable[[Transaction], Awaitable[T]]
BulkWork: TypeAlias = Callable[[Transaction, list[Item]], Awaitable[Sequence[T]]]

# With larger commits, all runs would wait for the same commit, and the event loop would be idle meanwhile.
MAX_WRITES_PER_COMMIT = 400
# Each result wakes a run. Reporting only a few per loop iteration lets the next transaction proceed in between.
RESULTS_PER_TURN = 16
# How long a user's request waits during an outage. A `patient` write, such as a run's own, waits until it is over.
PATIENCE_S = 5.0

log = logging.getLogger("hames.store")


@dataclass(slots=True)
class _Write:
    bulk: BulkWork[Any, Any]
    item: Any
    on_end: Callable[[Any], None]
    future: asyncio.Future[Any] | None = None  # Cancelling it withdraws a write that has not begun.
    patient: bool = True


class GroupCommit:
    """Every write must be safe to repeat, since a commit may succeed and lose its reply."""

    def __init__(self, database: Database) -> None:
        self.outage: StoreUnavailable | None = None  # The last transaction's error, if the store was unavailable.
        self._outage_began_at = 0.0
        self._database = database
        self._pending: list[_Write] = []
        self._draining: asyncio.Task[None] | None = None
        self._unreported: deque[tuple[_Write, Any]] = deque()

    def write(self, work: Work[T], *, patient: bool = False) -> asyncio.Future[T]:
        """If `work` raises, its changes are rolled back and only its own caller gets the error."""
        return self.write_in_bulk(_one_by_one, work, patient=patient)

    def execute(self, sql: str, *args: Any, patient: bool = False) -> asyncio.Future[Sequence[Row]]:
        return self.write(lambda transaction: transaction.execute(sql, *args), patient=patient)

    def write_in_bulk(self, bulk: BulkWork[Item, T], item: Item, *, patient: bool = False) -> asyncio.Future[T]:
        """`bulk` gets all the items that share a commit, and returns a result for each."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._add(_Write(bulk, item, partial(_settle, future), future, patient))
        return future

    def submit(self, bulk: BulkWork[Item, T], item: Item, on_end: Callable[[T | Exception], None]) -> None:
        """Like `write_in_bulk`, but with a callback, which saves a future and one iteration of the event loop."""
        self._add(_Write(bulk, item, on_end))

    async def close(self, grace_s: float) -> None:
        if draining := self._draining:
            await asyncio.wait([draining], timeout=0 if self.is_down else grace_s)
            draining.cancel()
            await asyncio.wait([draining])
        while self._unreported:
            self._report_some()

    @property
    def is_down(self) -> bool:
        """Whether an outage has lasted so long that callers should stop waiting for it to end."""
        return self.outage is not None and asyncio.get_running_loop().time() - self._outage_began_at >= PATIENCE_S

    def _add(self, write: _Write) -> None:
        self._pending.append(write)
        self._draining = self._draining or asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        try:
            while self._pending:
                writes, self._pending = self._pending[:MAX_WRITES_PER_COMMIT], self._pending[MAX_WRITES_PER_COMMIT:]
                await self._commit(writes)
        finally:
            self._draining = None

    async def _commit(self, writes: list[_Write]) -> None:
        failures, began_at = 0, asyncio.get_running_loop().time()
        while writes := [write for write in writes if not (write.future and write.future.done())]:
            try:
                results = await self._database.transact(lambda transaction: _apply(transaction, writes))
            except StoreUnavailable as error:
                if (failures := failures + 1) == 1:
                    log.warning("holding %d writes until the store is back: %s", len(writes), error)
                self._note_outage(error, began_at, writes)
                await asyncio.sleep(FOR_THE_STORE.pause_s(failures))
            except Exception as error:
                self.outage = None
                await self._isolate(writes, error)
                return
            else:
                self.outage = None
                self._report(results)
                return

    def _note_outage(self, error: StoreUnavailable, began_at: float, writes: list[_Write]) -> None:
        self.outage, self._outage_began_at = error, began_at
        if self.is_down:
            for write in (*writes, *self._pending):
                if not write.patient:
                    write.on_end(StoreUnavailable(f"cannot write to the store: {error.message}"))

    async def _isolate(self, writes: list[_Write], error: Exception) -> None:
        """Commit each half of the group separately, until the failing write is alone."""
        if len(writes) > 1:
            await self._commit(writes[: len(writes) // 2])
            await self._commit(writes[len(writes) // 2 :])
        else:
            self._report([(writes[0], error)])

    def _report(self, results: list[tuple[_Write, Any]]) -> None:
        is_reporting = bool(self._unreported)
        self._unreported += results
        if not is_reporting:
            self._report_some()

    def _report_some(self) -> None:
        for _ in range(min(len(self._unreported), RESULTS_PER_TURN)):
            write, result = self._unreported.popleft()
            try:
                write.on_end(result)
            except Exception:
                log.exception("could not report a write's result")
        if self._unreported:
            asyncio.get_running_loop().call_soon(self._report_some)


def _settle(future: asyncio.Future[T], result: T | Exception) -> None:
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


async def _apply(transaction: Transaction, writes: list[_Write]) -> list[tuple[_Write, Any]]:
    groups: dict[BulkWork[Any, Any], list[_Write]] = {}
    for write in writes:
        groups.setdefault(write.bulk, []).append(write)
    results: list[tuple[_Write, Any]] = []
    for bulk, group in groups.items():
        results += zip(group, await bulk(transaction, [write.item for write in group]), strict=True)
    return results


async def _one_by_one(transaction: Transaction, works: list[Work[T]]) -> list[T]:
    return [await work(transaction) for work in works]
