"""OpenAI's clients retry by themselves after a timeout, and send no idempotency key. A retry must not be a new turn.

Each first request notes its run's id under a digest of who sent what, until its reply has been delivered. A request
that says it is a retry takes the newest id that is still there.
"""

import hashlib

from hames.journal.values import Json, encode
from hames.kernel.host import Host

RETRY_COUNT_HEADER = "x-stainless-retry-count"
KEPT_S = 3600  # The clients wait 10 minutes for each of three tries.
MAX_KEPT = 100


class UndeliveredTurns:
    """Those of one request, however often it has been sent."""

    def __init__(self, host: Host, request: Json) -> None:
        self._host = host
        self._key = f"chat:undelivered:{hashlib.sha256(encode(request)).hexdigest()}"

    async def run_id(self, *, is_retry: bool) -> str:
        fresh, now = self._host.new_uid()[:20], self._host.clock.now()

        def choose(noted: dict[str, float] | None) -> tuple[Json, str]:
            recent = [(id, at) for id, at in (noted or {}).items() if now - at < KEPT_S][-MAX_KEPT:]
            id = recent[-1][0] if is_retry and recent else fresh
            return dict(recent) | {id: now}, id

        return await self._host.store.shared.update(self._key, choose, KEPT_S, patient=False)

    async def forget(self, run_id: str) -> None:
        def without(noted: dict[str, float] | None) -> tuple[Json, None]:
            return {id: at for id, at in (noted or {}).items() if id != run_id}, None

        await self._host.store.shared.update(self._key, without, KEPT_S)
