"""A step interceptor can supply the outcomes of a run's steps, as a recording does in a replay, a fork or an eval."""

from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, Unpack, cast

from hames.journal.events import Event, Kind
from hames.journal.payloads import Ending, StepEnded
from hames.journal.values import JsonObject
from hames.kernel.branches import Branch
from hames.kernel.run import ActiveRun
from hames.kernel.steps import AskApproval, Step
from hames.kernel.view import RunView


@dataclass(frozen=True, slots=True)
class PendingStep:
    """A step or a wait that has no outcome yet."""

    run: RunView
    path: str
    type: str
    request: JsonObject
    step: Step | None  # It is None for a wait.
    ask_approval: AskApproval
    _active: ActiveRun
    _branch: Branch[Any]

    @property
    def is_run_halted(self) -> bool:
        return self._active.halted is not None

    def settle(self, **ending: Unpack[Ending]) -> None:
        """Record an `output` or an `error` for the step, which is then not executed."""
        outcome = cast(StepEnded, {"type": self.type, "request": self.request, **ending})
        if "error" in outcome:
            outcome["error"] = outcome["error"] | {"path": self.path}
        self._active.recorder.record(Kind.STEP_FAILED if "error" in outcome else Kind.STEP_DONE, self.path, outcome)

    async def hold(self) -> NoReturn:
        """Keep the step waiting until its branch is stopped or the run parks."""
        while True:
            await self._branch.rest()


class StepInterceptor(Protocol):
    async def consider(self, pending: PendingStep) -> None:
        """Settle the step, or return without doing so to let it go ahead."""

    def excuses(self, asked: Event) -> bool:
        """Whether this recorded request keeps its outcome, although the program now makes a different request."""
