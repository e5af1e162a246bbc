"""Rate limits in requests and tokens, shared by every process on a store.

Calls are spread evenly over the minute, because providers also enforce their limits over shorter periods. The store
holds two times: until when requests are booked, and until when tokens are. A call may start when both are near.
"""

import asyncio

from hames.definitions.models import ModelSpec
from hames.journal.values import Json
from hames.kernel.host import Host

BURST_S = 0.5
SHARE = 0.98  # The share of a limit that is used. The rest leaves room for a burst within any one minute.
MINUTE_S = 60 / SHARE
KEPT_S = 3600


class RateLimiter:
    def __init__(self, host: Host, key: str, spec: ModelSpec) -> None:
        self._host = host
        self._key = f"model-limits:{key}"
        self._rpm, self._tpm = spec.rpm, spec.tpm
        self._queue = asyncio.Lock()  # Waiting calls go in order, and only the first polls the store.

    async def admit(self, tokens: int) -> None:
        if not self._queue.locked() and await self._try_to_book(tokens) == 0:
            return
        async with self._queue:
            while wait_s := await self._try_to_book(tokens):
                # Check again early, because calls that use fewer tokens than they booked give time back.
                await self._host.clock.sleep(min(wait_s, max(BURST_S, wait_s / 4)))

    async def settle(self, booked: int, used: int) -> None:
        if change_s := self._seconds_for(used, self._tpm) - self._seconds_for(booked, self._tpm):
            now = self._host.clock.now()

            def correct(until: Json) -> tuple[Json, None]:
                requests_until, tokens_until = until or (now, now)
                return [requests_until, max(tokens_until, now) + change_s], None

            await self._host.store.shared.update(self._key, correct, KEPT_S)

    async def pause(self, duration_s: float) -> None:
        """Hold back the callers in every process, because the provider asked for a pause."""
        resume_at = self._host.clock.now() + duration_s + BURST_S
        await self._host.store.shared.update(
            self._key, lambda until: ([max(each, resume_at) for each in until or (0, 0)], None), KEPT_S
        )

    async def _try_to_book(self, tokens: int) -> float:
        """Book the call and return 0, or return how many seconds to wait."""
        costs_s = (MINUTE_S / self._rpm if self._rpm else 0.0, self._seconds_for(tokens, self._tpm))

        def book(until: Json) -> tuple[Json, float]:
            now = self._host.clock.now()
            until = until or (now, now)
            if (wait_s := max(until) - BURST_S - now) > 0:
                return until, wait_s
            return [max(each, now) + cost_s for each, cost_s in zip(until, costs_s, strict=True)], 0.0

        return await self._host.store.shared.update(self._key, book, KEPT_S)

    @staticmethod
    def _seconds_for(tokens: int, limit: int | None) -> float:
        """Book slightly more than the call's share of a minute, so that one more call of this size still fits."""
        return MINUTE_S * tokens / max(limit - tokens, tokens, 1) if limit else 0.0
