"""The step that sends one call to its tool: it waits for capacity, makes the attempt and checks the output."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from yarl import URL

from hames.definitions.schema.checks import explain, violations
from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import guard, off_loop
from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt
from hames.kernel.view import RunView
from hames.slots import FairSlots
from hames.tools.attachments import without_attachments
from hames.tools.contract import BadArguments, Tool, UnusableReply, violation_details
from hames.tools.health import Monitor, Sample
from hames.tools.offline import wait_for_host

EXCERPT_CHARS = 500
# These statuses blame the request, not the tool's health. 404 is left out, because it may mean that a route has moved.
CALLERS_FAULT = (400, 409, 422)
TIMEOUTS_OF_A_HUNG_TOOL = 5


class Capacity:
    """A tool's cap on concurrent calls. Further calls queue, and are refused if the tool has stopped answering."""

    def __init__(self, limit: int) -> None:
        self.slots = FairSlots(limit)
        self.timeouts_in_a_row = 0
        self._hung_after = max(limit // 2, TIMEOUTS_OF_A_HUNG_TOOL)

    @property
    def is_hung(self) -> bool:
        return self.timeouts_in_a_row >= self._hung_after


class Delivery:
    """Provides `execute` and `check` for the call's step. As a context manager, it is also the step's `slot`."""

    def __init__(
        self,
        place: Scope,
        tool: Tool,
        args: JsonObject,
        timeout_s: float,
        monitor: Monitor,
        capacity: Capacity,
        on_success: Callable[[Attempt, Json], Awaitable[None]],
        proxy_for: Callable[[URL], URL | None],
    ) -> None:
        self._proxy_for = proxy_for
        self._place = place
        self._tool = tool
        self._args = args
        self._timeout_s = timeout_s
        self._monitor = monitor
        self._capacity = capacity
        self._on_success = on_success
        self._clock = place.run.clock
        self._holds_slot = False
        self._sent_at: float | None = None
        self._unusable: UnusableReply | None = None

    async def __aenter__(self) -> None:
        if self._tool.policy.offline == "wait":
            await wait_for_host(self._place, self._tool, self._proxy_for)
        capacity = self._capacity
        queued = capacity.slots.is_full
        await capacity.slots.acquire(self._place.run.record.tenant)
        self._holds_slot = True
        # A call with an open intent is in doubt. Only the tool can settle that, so such a call is never refused.
        if self._place.path not in self._place.run.state.intents and (refusal := self._refusal(queued)):
            self._release_slot()
            raise refusal

    async def __aexit__(self, *_: object) -> None:
        self._release_slot()

    async def execute(self, attempt: Attempt) -> object:
        if self._tool.version:
            attempt.detail["version"] = self._tool.version
        sent_at = self._sent_at = self._clock.now()
        self._unusable = None
        if attempt.on_overdue:
            attempt.on_overdue = partial(self._note_overdue, attempt.on_overdue)
        try:
            return await self._tool.send(attempt, self._args)
        except UnusableReply as error:
            self._unusable = error  # `check` raises it, because an effect that fails there still counts as done.
            return None
        except asyncio.CancelledError:
            # A timeout and a cancelled run both arrive here, but only a timeout counts against the tool.
            if self._clock.now() - sent_at >= self._timeout_s * 0.99:
                self._observe(ok=False, timed_out=True)
            raise
        except BadArguments:
            self._sent_at = None
            raise
        except Exception as error:
            self._observe(ok=isinstance(error, ToolError) and error.details.get("status") in CALLERS_FAULT)
            raise

    async def check(self, attempt: Attempt, output: Json) -> None:
        try:
            if self._unusable:
                raise self._unusable
            await off_loop(judge_output, self._place.run, self._tool, self._args, output)
        except Exception:
            self._observe(ok=False)
            raise
        self._observe(ok=True)
        await self._on_success(attempt, output)

    def _note_overdue(self, tell_kernel: Callable[[], None]) -> None:
        """The call's thread may never return, so its slot is released for the calls in the queue."""
        self._observe(ok=False, timed_out=True)
        self._release_slot()
        tell_kernel()

    def _release_slot(self) -> None:
        if self._holds_slot:
            self._holds_slot = False
            self._capacity.slots.release(self._place.run.record.tenant)

    def _refusal(self, queued: bool) -> ToolError | None:
        name, policy = self._tool.name, self._tool.policy
        if policy.fallback and not self._monitor.admits(policy):
            return ToolError(f"{name} was not called, since {self._monitor.reason(policy)}", code="tool_down")
        if queued and self._capacity.is_hung:
            return ToolError(f"{name} is at its concurrency cap, and its calls are timing out", code="tool_busy")
        return None

    def _observe(self, *, ok: bool, timed_out: bool = False) -> None:
        if self._sent_at is not None:  # It is None if the output came from `reconcile`, or was already counted.
            latency_ms = round((self._clock.now() - self._sent_at) * 1000, 1)
            # An eval's made-up arguments must not send real runs to a fallback.
            if "eval" not in self._place.run.state.started.data:
                self._monitor.observe(Sample(self._sent_at, latency_ms, ok), self._tool.policy.sla)
            self._capacity.timeouts_in_a_row = self._capacity.timeouts_in_a_row + 1 if timed_out else 0
            self._sent_at = None


def judge_output(run: RunView, tool: Tool, args: JsonObject, output: Json) -> None:
    policy = tool.policy
    if policy.schemas.output and (found := violations(policy.schemas.output, without_attachments(output))):
        details = violation_details(found)
        raise UnusableReply(f"the output of {tool.name} breaks its schema: {explain(found)}", details=details)
    if policy.ok_when is None:
        return
    if not guard(policy.ok_when, {"args": args, "output": output, "run": run.facts()}):
        message = f"{tool.name} answered with a failure, by its ok_when: {shorten(as_text(output), EXCERPT_CHARS)}"
        raise ToolError(message, code="not_ok")
