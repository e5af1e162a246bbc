"""Back pressure: what a tenant may queue and hold open is bounded, and past that it is told to come back."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from hames.dispatch.worker import TenantCounts
from hames.errors import HamesError
from hames.runtime.engine import Engine

RETRY_AFTER_S = 1


class Full(HamesError):
    code = "queue_full"


class BackPressure:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._starting = TenantCounts()
        self._streams = TenantCounts()

    @asynccontextmanager
    async def admit(self, tenant: str, id: str | None) -> AsyncIterator[None]:
        """Wrap a start. One that repeats an id adds nothing to the queue, and always passes."""
        runs, limit = self._engine.store.runs, self._engine.settings.server.max_queued_per_tenant
        ahead = self._starting.by_tenant[tenant]  # not yet on disk; uncounted, a burst would pass as one
        with _holding(self._starting, tenant):
            is_full = await runs.count_queued(tenant, limit) + ahead >= limit
            if is_full and not (id and await runs.find(tenant, id)):
                raise Full(f"this tenant has {limit:,} runs queued, which is the limit")
            yield

    @contextmanager
    def stream(self, tenant: str) -> Iterator[None]:
        """Wrap a request that stays open."""
        limit = self._engine.settings.server.max_streams_per_tenant
        if self._streams.by_tenant[tenant] >= limit:
            message = f"this tenant has {limit:,} streams and waiting requests open, which is the limit"
            raise Full(message, code="too_many_streams")
        with _holding(self._streams, tenant):
            yield


@contextmanager
def _holding(slots: TenantCounts, tenant: str) -> Iterator[None]:
    slots.take(tenant)
    try:
        yield
    finally:
        slots.free(tenant)
