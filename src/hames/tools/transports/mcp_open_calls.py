"""Calls on a connection with an older MCP protocol, where a server asks its questions while the call is open.

A question does not name its call. Over streamable HTTP it comes in the call's own response, and so in its context. On
other transports it must never reach another call's user, so it is placed only once a single call can have asked it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import ContextVar

from mcp_types import INVALID_REQUEST, CallToolResult, ElicitRequestParams, ElicitResult, ErrorData

from hames.journal.values import JsonObject

HOLD_S = 3600  # After this long with no answer, a call is given up, since its run may have been cancelled.

_current: ContextVar["OpenCall | None"] = ContextVar("open_call", default=None)


class OpenCall:
    """A call runs in its own task, so that it can outlive the attempt that made it."""

    def __init__(self, calls: "OpenCalls", tool: str, send: Callable[[], Awaitable[CallToolResult]]) -> None:
        self.tool = tool
        self.questions: deque[tuple[JsonObject, asyncio.Future[ElicitResult]]] = deque()
        self._calls = calls
        self._send = send
        self._task: asyncio.Task[CallToolResult] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def has_failed(self) -> bool:
        task = self._task
        return bool(task and task.done() and (task.cancelled() or task.exception() or task.result().is_error))

    async def next(self, answer: JsonObject | None = None) -> CallToolResult | JsonObject:
        """Make the call or answer its question, and return its result or its next question."""
        if self._expiry:
            self._expiry.cancel()
        calls = self._calls
        try:
            async with calls.turn(self.tool):
                await calls.until(lambda: not calls.unplaced)
                calls.running.add(self)
                self._go_on(answer)
                await calls.until(lambda: bool(self.questions or (self._task and self._task.done())))
        except asyncio.CancelledError:
            self.give_up()
            raise
        finally:
            calls.running.discard(self)
            calls.notify()
        assert self._task
        return self._task.result() if self._task.done() else self.questions[0][0]

    def hold(self, forget: Callable[[], object]) -> None:
        def expire() -> None:
            forget()
            self.give_up()

        self._expiry = asyncio.get_running_loop().call_later(HOLD_S, expire)

    def give_up(self) -> None:
        if self._task:
            self._task.cancel()
        for _, reply in self.questions:
            reply.cancel()

    def _go_on(self, answer: JsonObject | None) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._make())
            self._task.add_done_callback(self._on_end)
        elif not (reply := self.questions.popleft()[1]).done():  # The server may have stopped waiting for it.
            reply.set_result(ElicitResult.model_validate(answer))

    async def _make(self) -> CallToolResult:
        _current.set(self)
        return await self._send()

    def _on_end(self, task: asyncio.Task[CallToolResult]) -> None:
        if not task.cancelled():
            task.exception()  # This marks it as seen, in case nobody comes back for the call.
        self._calls.notify()


class OpenCalls:
    """Those of one connection."""

    def __init__(self) -> None:
        self.running: set[OpenCall] = set()  # The calls that do not wait for an answer.
        self.unplaced = 0  # The number of questions whose call is not known yet. No call starts meanwhile.
        self._asking_tools: set[str] = set()
        self._one_at_a_time = asyncio.Lock()
        self._changed = asyncio.Event()

    def turn(self, tool: str) -> asyncio.Lock | nullcontext[None]:
        """Tools that are known to ask take turns, since two questions at once could not be told apart."""
        return self._one_at_a_time if tool in self._asking_tools else nullcontext()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, is_true: Callable[[], bool]) -> None:
        while not is_true():
            await self._changed.wait()

    async def on_question(self, context: object, params: ElicitRequestParams) -> ElicitResult | ErrorData:
        if (call := _current.get() or await self._only_call()) is None:
            return ErrorData(code=INVALID_REQUEST, message="the client cannot tell which call this question belongs to")
        reply: asyncio.Future[ElicitResult] = asyncio.get_running_loop().create_future()
        call.questions.append((params.model_dump(mode="json", by_alias=True, exclude_none=True), reply))
        self.notify()
        return await reply

    async def _only_call(self) -> OpenCall | None:
        """A call that has asked cannot end, so it is the one that is left when the others have."""
        self.unplaced += 1
        try:
            await self.until(lambda: len(self.running) <= self.unplaced)
            self._asking_tools |= {call.tool for call in self.running}
            return next(iter(self.running)) if len(self.running) == 1 else None
        finally:
            self.unplaced -= 1
            self.notify()
