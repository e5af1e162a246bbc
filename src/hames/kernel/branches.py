"""Branches are the asyncio tasks that a program runs on. When none of them is awake, the run is quiet and may park.

Stopping a branch usually interrupts it at once. A saga needs the result of every effect that happened, so there the
stop is put off until the branch is `exposed`: about to do, or doing, something new that has not taken effect.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from hames.errors import StepError

T = TypeVar("T")


def _never() -> bool:
    return False


class Activity:
    """All branches of one run."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_quiet: Callable[[], None]) -> None:
        self.loop = loop
        self.branches: dict[Branch[Any], None] = {}  # This is an ordered set.
        self.awake = 0
        self.on_quiet: Callable[[], None] | None = on_quiet
        self.is_replaying_sagas: Callable[[], bool] = _never

    def one_less_awake(self) -> None:
        self.awake -= 1
        if self.awake == 0 and self.branches and self.on_quiet:
            self.on_quiet()


class Branch(Generic[T]):
    # These are rarely set, and so are not copied to every branch. A new branch takes the first four from its parent.
    in_action = False  # It runs something that a saga may have to undo.
    replays_only = False  # An earlier execution stopped or failed it here, so it may do nothing new.
    undoing = False  # A cancel of the run leaves it alone.
    is_racing = False
    awaits_undos = False
    owes_stop = False  # It was told to stop, and has put that off.
    awaited: "BranchGroup[Any] | None" = None
    was_cancelled = False

    def __init__(
        self, activity: Activity, body: Callable[["Branch[T]"], Awaitable[T]], on_end: Callable[["Branch[T]"], None]
    ) -> None:
        self.in_step = False
        self.exposed = False
        self.stopping = False
        self.stopping_gently = False
        self.abandoned: list[str] = []  # The paths of interrupted effects, which may be in doubt.
        self._activity = activity
        self._wakeup: asyncio.Future[None] | None = None
        self._shielded = False
        activity.branches[self] = None
        activity.awake += 1
        self._ended: tuple[T] | BaseException
        self.task: asyncio.Task[T] | None = activity.loop.create_task(self._run(body))
        self.task.add_done_callback(partial(self._end, on_end))

    async def rest(self) -> None:
        """Sleep until `wake` is called. Callers must check their condition in a loop."""
        wakeup = self._wakeup = self._activity.loop.create_future()
        try:
            self._activity.one_less_awake()
            await wakeup
        finally:
            self._count_awake()

    def wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
        self._count_awake()

    def cancel(self) -> None:
        self.stopping, self.stopping_gently = True, False
        self._stop()

    def kill(self) -> None:
        """The run has halted, so nothing is put off."""
        self.stopping, self.stopping_gently = True, False
        self._interrupt()

    def stop_gently(self) -> None:
        """Cancel the branch, but let an effect in flight finish first, so that it is not left in doubt."""
        self.stopping = self.stopping_gently = True
        if not self._shielded:
            self._stop()

    def expose(self) -> None:
        self.exposed = True
        if self.owes_stop:
            self.owes_stop = False
            raise asyncio.CancelledError

    def shield(self) -> None:
        self._shielded = True
        self.exposed &= not self.in_action

    def unshield(self) -> None:
        self._shielded = False
        if self.stopping:
            self._stop()  # It takes effect at the next await, after the effect's outcome is recorded.

    def result(self) -> T:
        if isinstance(self._ended, BaseException):
            raise self._ended
        return self._ended[0]

    def _stop(self) -> None:
        is_put_off = self.in_action or self.replays_only or self.owes_stop or self._activity.is_replaying_sagas()
        if self.awaits_undos or (is_put_off and not self.exposed):
            self.owes_stop = True
            if self.awaited is not None:
                self.awaited.pass_on_stop()
        else:
            self._interrupt()

    def _interrupt(self) -> None:
        self._count_awake()
        if self.task:
            self.task.cancel()

    async def _run(self, body: Callable[["Branch[T]"], Awaitable[T]]) -> T:
        try:
            return await body(self)
        except SystemExit as error:  # Otherwise asyncio would let it end the whole worker.
            raise StepError(f"the workflow called exit({error.code!r})", code="exception") from error

    def _count_awake(self) -> None:
        # The branch is counted now and not when its task next runs, or the run would look quiet in between.
        if self._wakeup:
            self._wakeup = None
            self._activity.awake += 1

    def _end(self, on_end: Callable[["Branch[T]"], None], task: asyncio.Task[T]) -> None:
        if task.cancelled():
            self.was_cancelled = True
            self._ended = StepError("the workflow's own code raised CancelledError", code="exception")
        elif not isinstance(error := task.exception(), Exception | None):
            self._ended = StepError(f"the workflow's own code raised {error!r}", code="exception")
        else:
            self._ended = error or (task.result(),)
        self.task = None  # The task's context refers to this branch, and the cycle would delay freeing both.
        del self._activity.branches[self]
        on_end(self)
        self._activity.one_less_awake()


class BranchGroup(Generic[T]):
    """The branches under one parent. Leaving the `async with` block stops running branches and waits for them."""

    def __init__(self, activity: Activity, parent: Branch[Any]) -> None:
        self._activity = activity
        self._parent = parent
        self._running: dict[Branch[T], None] = {}
        self._ended: deque[Branch[T]] = deque()

    def __len__(self) -> int:
        """The number of results that `next` has not returned yet."""
        return len(self._running) + len(self._ended)

    def _start(self, body: Callable[[Branch[T]], Awaitable[T]]) -> Branch[T]:
        branch, parent = Branch(self._activity, body, self._on_end), self._parent
        self._running[branch] = None
        if parent.in_action or parent.replays_only or parent.undoing or parent.is_racing:
            branch.in_action, branch.replays_only = parent.in_action, parent.replays_only
            branch.undoing, branch.is_racing = parent.undoing, parent.is_racing
        if parent.owes_stop:
            branch.stopping, branch.stopping_gently, branch.owes_stop = True, parent.stopping_gently, True
        return branch

    async def next(self) -> T:
        """The result of the next branch to end. If that branch failed, its error is raised."""
        parent = self._parent
        if parent.owes_stop:
            self.pass_on_stop()
        parent.awaited = self
        try:
            while not self._ended:
                await parent.rest()
        finally:
            parent.awaited = None
        ended = self._ended.popleft()
        if parent.owes_stop and ended.was_cancelled:
            parent.owes_stop = False
            raise asyncio.CancelledError
        return ended.result()

    def pass_on_stop(self) -> None:
        """The parent has put off its stop. If every branch can still finish, it gets their results."""
        for branch in self._running:
            if not branch.stopping:
                (branch.stop_gently if self._parent.stopping_gently else branch.cancel)()

    def cancel(self) -> None:
        for branch in self._running:
            branch.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is asyncio.CancelledError and not self._parent.stopping_gently:
            self.cancel()
        else:
            for branch in self._running:
                branch.stop_gently()
        interruption = None
        while self._running:
            try:
                await self._parent.rest()
            except asyncio.CancelledError as error:
                interruption = error
                if not self._parent.stopping_gently:
                    self.cancel()
        if interruption:
            raise interruption

    def _on_end(self, branch: Branch[T]) -> None:
        del self._running[branch]
        self._ended.append(branch)
        self._parent.wake()
