"""The state that the requests and background tasks of one `serve` or `worker` process share, and its back pressure."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from hames.dispatch.worker import TenantCounts
from hames.errors import HamesError
from hames.runtime.engine import Engine
from hames.runtime.reloading import Reloader

RETRY_AFTER_S = 1


class Full(HamesError):
    code = "queue_full"


class BackPressure:
    """Limits each tenant's queued runs and open streams. Past a limit, the client is told to retry later."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._starting = TenantCounts()
        self._streams = TenantCounts()

    @asynccontextmanager
    async def admit(self, tenant: str, id: str | None) -> AsyncIterator[None]:
        """Wrap the start of a run. A start that repeats an existing id adds nothing to the queue, so it passes."""
        runs, limit = self._engine.store.runs, self._engine.settings.server.max_queued_per_tenant
        # Count the starts that are not yet stored too, or a burst of requests would all pass the limit together.
        not_yet_stored = self._starting.by_tenant[tenant]
        with _holding(self._starting, tenant):
            is_full = await runs.count(tenant, "queued", limit) + not_yet_stored >= limit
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
def _holding(counts: TenantCounts, tenant: str) -> Iterator[None]:
    counts.take(tenant)
    try:
        yield
    finally:
        counts.free(tenant)


class ServerState:
    def __init__(self, engine: Engine, *, is_mounted: bool = False) -> None:
        self.is_mounted = is_mounted  # It is inside an application, whose engine streams replies only on request.
        self.engine = engine
        self.pressure = BackPressure(engine)
        self.reloader = Reloader(engine)
        self.closing = False  # Once this is set, streams end and waiting requests reply with the run as it stands.
