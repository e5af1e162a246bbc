"""Decides whether to retry a failed attempt, and how long to pause first."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from hames.errors import HamesError, OutcomeUnknown, StepError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Backoff:
    first_s: float
    longest_s: float
    growth: float = 2

    def pause_s(self, failures: int) -> float:
        return min(self.first_s * self.growth ** min(failures - 1, 20), self.longest_s)


FOR_CALLS = Backoff(0.2, 30)
FOR_THROTTLED_CALLS = Backoff(1, 120)  # A provider's rate limit lasts longer than a transient error.
FOR_THE_STORE = Backoff(0.02, 1)
FOR_TELEMETRY = Backoff(0.25, 4, growth=4)


def is_retryable(error: Exception) -> bool:
    """A `StepError` has its own flag. Unknown outcomes and non-Hames errors are retryable; the rest are final."""
    if isinstance(error, StepError):
        return error.retryable
    return isinstance(error, OutcomeUnknown) or not isinstance(error, HamesError)


def pause_after(error: StepError, failures: int, random: Random) -> float:
    """The pause that the target asked for, plus a backoff. Jitter keeps callers from all retrying at once."""
    is_throttled = error.code == "throttled" and error.retry_after_s is None
    backoff = FOR_THROTTLED_CALLS if is_throttled else FOR_CALLS
    return (error.retry_after_s or 0) + backoff.pause_s(failures) * random.uniform(0.5, 1)


def pause_in_outage_s(lasted_s: float, longest_s: float = math.inf) -> float:
    """For a run that parks between its attempts, and so counts time instead of failures."""
    return min(max(lasted_s / 4, 2.0), longest_s)


async def retry(
    work: Callable[[], Awaitable[T]],
    retries: float,
    pause: Callable[[Exception, int], Awaitable[object]],
    when: Callable[[Exception], bool] = is_retryable,
) -> T:
    """Call `work` until it succeeds. `pause` is given each error that is retried, and the number of failures so far."""
    failures = 0
    while True:
        try:
            return await work()
        except Exception as error:
            if (failures := failures + 1) > retries or not when(error):
                raise
            await pause(error, failures)
