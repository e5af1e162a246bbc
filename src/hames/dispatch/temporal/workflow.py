"""The workflow that places one run. Temporal replays it, so its names and its order of calls must not change."""

import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "hames.run"
ADVANCE = "hames.advance"
WAKE = "wake"

HEARTBEAT_TIMEOUT = timedelta(seconds=6)  # This matches a worker's default lease.
_LONGEST_ATTEMPT = timedelta(days=7)  # The next attempt finds the run's owner alive, and only watches the run.
_RETRY_FOREVER = RetryPolicy(initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=5))


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    """Ends when its run has ended or waits with no timer. Waking the run then starts a new workflow."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, uid: str) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            self._woken = False
            sleep_s: float | None = await workflow.execute_activity(
                ADVANCE,
                uid,
                start_to_close_timeout=_LONGEST_ATTEMPT,
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRY_FOREVER,
            )
            if self._woken:
                continue
            if sleep_s is None:
                return
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._woken, timeout=sleep_s)
        workflow.continue_as_new(uid)
