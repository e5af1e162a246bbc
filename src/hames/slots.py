"""A limit on how much may run at once, shared fairly between tenants."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairSlots:
    """A free slot goes to the waiting tenant that holds the fewest slots. Tenants that are tied take turns."""

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._held: Counter[str] = Counter()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}

    @property
    def is_full(self) -> bool:
        return self._free == 0

    @property
    def waiting(self) -> int:
        return sum(not turn.done() for queue in self._queues.values() for turn in queue)

    async def acquire(self, tenant: str) -> None:
        if self._free:
            self._give(tenant)
            return
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(tenant, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The slot arrived together with the cancellation.
                self.release(tenant)
            raise

    def release(self, tenant: str) -> None:
        self._free += 1
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        while self._free and self._queues:
            chosen = min(self._queues, key=self._held.__getitem__)
            queue = self._queues.pop(chosen)
            if not (turn := queue.popleft()).done():
                self._give(chosen)
                turn.set_result(None)
            if queue:
                self._queues[chosen] = queue  # Reinserting moves the tenant to the back of the line.

    @asynccontextmanager
    async def held_by(self, tenant: str) -> AsyncIterator[None]:
        await self.acquire(tenant)
        try:
            yield
        finally:
            self.release(tenant)

    def _give(self, tenant: str) -> None:
        self._free -= 1
        self._held[tenant] += 1
