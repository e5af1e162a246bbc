"""Keyed steps let code on tasks that Hames did not start, such as another framework's agent, take steps.

- Each step brings a key, which names it whatever order the tasks run in. It is taken on a branch of its own.
- Parking, doubt and divergence happen on that branch. The code only sees its task cancelled, and cannot catch them.
- The kernel cannot see whether those tasks are at work. They count as awake unless they wait for a step and have
  asked for nothing new for a while.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from hames.errors import StepError
from hames.journal import paths
from hames.journal.values import JsonObject
from hames.kernel.scope import Body, Branches, Scope

T = TypeVar("T")

# Idleness is counted in ticks, so that a busy event loop does not pass for idle code. Most quick steps end before the
# first tick, which then costs nothing.
FIRST_TICK_S = 0.04
TICK_S = 0.002
IDLE_TICKS = 10
IDLE_TICKS_ON_RESUME = 2500  # The journal says that more steps are to come, and skipping one could block the run.
UNWIND_S = 5.0


class KeyedSteps(Branches[None]):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._uses: Counter[str] = Counter()
        self._is_open = False
        self._is_awake = False
        self._timer: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` on a task of its own. It, and every task that it starts, may call `take`."""
        scope, self._is_open = self._scope, True
        task = self._activity.loop.create_task(work())
        task.add_done_callback(lambda _: self._parent.wake())
        try:
            async with self:
                await self._serve(task)
        except asyncio.CancelledError:
            self._parent.abandoned += [path for path in scope.run.state.intents if paths.is_inside(path, scope.path)]
            raise
        finally:
            if not task.done():
                await asyncio.wait([task], timeout=UNWIND_S)
            if task.done() and not task.cancelled():
                task.exception()  # Otherwise asyncio would log an error that a halt has made irrelevant.
        await scope.wait_for_resolutions()
        if self._failure:
            raise self._failure
        if task.cancelled():
            raise StepError("the agent's own code raised CancelledError", code="exception")
        return task.result()

    async def take(self, key: str, body: Body[T]) -> T:
        """Run `body` in a scope named `key`. A key that is used again counts up, as a step's name does."""
        if not self._is_open or self._failure:
            raise asyncio.CancelledError
        self._scope._active.ensure_open(self._parent)
        self._uses[key] += 1
        path = paths.join(self._scope.path, key if self._uses[key] == 1 else f"{key}#{self._uses[key]}")
        result: asyncio.Future[T] = self._activity.loop.create_future()

        async def perform(scope: Scope) -> None:
            try:
                value = await body(scope)
                if not result.done():
                    result.set_result(value)
            except Exception as error:
                if not result.done():
                    result.set_exception(error)

        branch = self._start(lambda branch: perform(self._scope._inner(path, branch)))
        assert branch.task
        branch.task.add_done_callback(lambda _: result.cancel())
        self._stay_awake()
        try:
            return await result
        except asyncio.CancelledError:
            if self._is_open and not branch.stopping and branch.task:
                branch.stop_gently()
            raise

    async def recorded_detail(self, path: str) -> JsonObject:
        """The detail of the step at `path`. It is empty until that step has ended."""
        run = self._scope._active
        outcome = run.state.outcomes.get(path)
        return (await run.recorder.load(outcome, "detail")).get("detail", {}) if outcome else {}

    def fail(self, error: Exception) -> None:
        """Make `run` raise this, whatever the code catches. Any thread may call it."""
        self._failure = self._failure or error
        self._activity.loop.call_soon_threadsafe(self._parent.wake)

    async def _serve(self, task: asyncio.Task[Any]) -> None:
        parent = self._parent
        parent.awaited = self
        try:
            while True:
                self._stay_awake()
                if parent.owes_stop and any(branch.was_cancelled for branch in self._ended):
                    parent.owes_stop = False
                    raise asyncio.CancelledError
                self._ended.clear()
                if task.done() or self._failure:
                    return
                await parent.rest()
        finally:
            parent.awaited, self._is_open = None, False
            task.cancel()
            self._let_rest()

    def _stay_awake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            self._activity.awake += 1
        if self._timer:
            self._timer.cancel()
        self._timer = self._activity.loop.call_later(FIRST_TICK_S, self._tick, 1) if self._running else None

    def _tick(self, ticks: int) -> None:
        if ticks < IDLE_TICKS or (ticks < IDLE_TICKS_ON_RESUME and self._scope.has_history()):
            self._timer = self._activity.loop.call_later(TICK_S, self._tick, ticks + 1)
        else:
            self._let_rest()

    def _let_rest(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._is_awake:
            self._is_awake = False
            self._activity.one_less_awake()
