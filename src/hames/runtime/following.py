"""Following a run until there is no point in staying."""

import contextlib
from collections.abc import Callable

from hames.dispatch.control import Control
from hames.kernel.host import Host
from hames.store.records import RunRecord

# How long another process gets to claim a run that this one cannot advance.
OTHERS_CLAIM_WITHIN_S = 1.0


async def settle(control: Control, host: Host, run: RunRecord, can_advance: Callable[[RunRecord], bool]) -> RunRecord:
    """Timers are sat through. A turn that is held behind one that needs someone needs them too."""
    since = host.clock.now()
    async with contextlib.aclosing(control.watch(run)) as states:
        while True:
            run = await anext(states)
            active = (run.held and await host.store.runs.current_turn(run)) or run
            now = host.clock.now()
            if run.is_settled and run.ended_at is not None:
                return run
            if _needs_someone(active, now):
                return run
            if can_advance(active) or active.owner is not None:
                since = now
            elif now - since > OTHERS_CLAIM_WITHIN_S:
                return run


def _needs_someone(run: RunRecord, now: float) -> bool:
    is_due = run.wake_at is not None and run.wake_at <= now
    return run.is_settled and bool(run.needs_answer) and not is_due
