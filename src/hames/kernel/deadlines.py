"""A limit on working time: the clock runs only while some step is in flight, so waiting does not count."""

from collections.abc import Callable

from hames.clock import Clock, Timer
from hames.journal import paths
from hames.journal.state import RunState


class Deadline:
    def __init__(self, clock: Clock, left_s: float) -> None:
        self.expired = False
        self.on_expiry: Callable[[], None] | None = None
        self._clock = clock
        self._left_s = left_s
        self._in_flight = 0
        self._since = 0.0
        self._timer: Timer | None = None

    def step_started(self) -> None:
        self._in_flight += 1
        if self._in_flight == 1:
            self._since = self._clock.now()
            self._timer = self._clock.call_later(self._left_s, self._expire)

    def step_ended(self) -> None:
        self._in_flight -= 1
        if self._in_flight == 0 and self._timer:
            self._timer.cancel()
            self._left_s -= self._clock.now() - self._since
            if self._left_s < 0:
                self._expire()

    def _expire(self) -> None:
        self.expired = True
        if self.on_expiry:
            self.on_expiry()


def worked_s(state: RunState, scope: str) -> float:
    """For how long at least one recorded step of this scope was in flight, since it was last retried."""
    retried = [state.retries[path][-1].seq for path in ("", *paths.ancestors(scope), scope) if path in state.retries]
    since_seq = max(retried, default=0)
    spans = sorted(
        (event.at - event.data["took"], event.at)
        for path, event in state.outcomes.items()
        if "took" in event.data and event.seq > since_seq and paths.is_inside(path, scope)
    )
    total, covered_until = 0.0, 0.0
    for start, end in spans:
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
