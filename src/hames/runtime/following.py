"""Following a run until there is no point in staying."""

import contextlib

from hames.dispatch.control import OTHERS_CLAIM_WITHIN_S, Control
from hames.kernel.host import Host
from hames.store.records import RunRecord


async def settle(control: Control, host: Host, run: RunRecord) -> RunRecord:
    """Timers are sat through. A turn that is held behind one that needs someone needs them too."""
    async with contextlib.aclosing(control.watch(run)) as states:
        while True:
            run = await anext(states)
            active = (run.held and await host.store.runs.current_turn(run)) or run
            now = host.clock.now()
            if run.is_settled and run.ended_at is not None:
                return run
            if _needs_someone(active, now):
                return run
            if await control.lacks_worker(active, OTHERS_CLAIM_WITHIN_S):
                return run


def _needs_someone(run: RunRecord, now: float) -> bool:
    is_due = run.wake_at is not None and run.wake_at <= now
    return run.is_settled and bool(run.needs_answer) and not is_due
