"""Time is injected, so that tests move a clock and never sleep."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """The real clock. A fake clock only needs to override `now` and `call_later`."""

    def now(self) -> float:
        """Seconds since the Unix epoch."""
        return time.time()

    def call_later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(delay_s, callback)

    async def sleep(self, delay_s: float) -> None:
        elapsed = asyncio.Event()
        timer = self.call_later(delay_s, elapsed.set)
        try:
            await elapsed.wait()
        finally:
            timer.cancel()

    @asynccontextmanager
    async def timeout(self, limit_s: float | None) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, on this clock."""
        async with asyncio.timeout(None) as limit:
            # A cancelled timer stays in the loop until it is due. With the step's context, it would keep the whole run.
            timer = None if limit_s is None else Context().run(self.call_later, limit_s, lambda: limit.reschedule(0))
            try:
                yield
            finally:
                if timer:
                    timer.cancel()


def iso_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def retry_after_s(header: str, now: float) -> float | None:
    """The seconds to wait according to a Retry-After header, which holds either seconds or a date."""
    if re.fullmatch(r"\d{1,15}(\.\d+)?", header):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - now, 0.0)
    except (ValueError, OverflowError):
        return None
