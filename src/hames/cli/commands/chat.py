"""Talk with an agent. The conversation is a thread, so it picks up where it left off."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, TypeAlias

import typer

from hames.cli import report
from hames.cli.command import Invocation, ParamOption, client_command
from hames.cli.following import ask_next, exit_code, interruptible
from hames.cli.terminal import Terminal, harmless, one_line
from hames.cli.values import parse_params
from hames.errors import Conflict, UsageError
from hames.journal.events import ENDED, JournalEvent, Kind
from hames.journal.paths import OWN_TURN
from hames.journal.values import JsonObject
from hames.runs.interface import LiveEvent, Runs

# A function that follows a run like `Runs.follow`, and also passes its live output to a callback.
Follow: TypeAlias = Callable[[str, Callable[[JournalEvent], None], Callable[[LiveEvent], None]], Awaitable[JsonObject]]


@client_command
async def main(
    call: Invocation,
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="As name or name@version.")],
    thread: Annotated[str | None, typer.Option(metavar="T", help="By default, yours with this agent.")] = None,
    pairs: ParamOption = None,
) -> int:
    thread = thread or f"chat:{call.user or 'local'}:{agent.partition('@')[0]}"
    with interruptible(call):
        async with _connect(call, agent) as (runs, follow):
            params = parse_params(pairs or [], None, await runs.params_schema(agent))
            chat = _Chat(call, runs, follow)
            call.terminal.note(f"Thread {thread}. Ctrl-C stops a reply, and Ctrl-D leaves.", "dim")
            await chat.pick_up(thread)
            while not chat.is_held_up and (message := await _read_message(call.terminal)) is not None:
                if message:
                    await chat.finish_turn((await runs.start(agent, params, message=message, thread=thread)).id)
    call.terminal.result(chat.turns, "")
    return exit_code(chat.turns[-1]) if chat.turns else 0


class _Chat:
    def __init__(self, call: Invocation, runs: Runs, follow: Follow) -> None:
        self.turns: list[JsonObject] = []
        self._call = call
        self._runs = runs
        self._follow_live = follow
        self._terminal = call.terminal
        self._streamed = "", ""  # The path of the latest model call that streamed, and its text so far.
        self._mid_line = False
        self._next_seq = 0

    @property
    def is_held_up(self) -> bool:
        """True if the last turn waits for someone, so that a new message would only queue behind it."""
        return bool(self.turns) and self.turns[-1]["status"] not in ENDED and not _question_of(self.turns[-1])

    async def pick_up(self, thread: str) -> None:
        """Finish the thread's open turns. If there are none, show the last reply."""
        latest = await self._runs.newest(100, thread=thread)
        for run in reversed(latest):
            if run["status"] not in ENDED and (not self.turns or self.turns[-1]["status"] in ENDED):
                await self.finish_turn(run["id"])
        if latest and not self.turns and latest[0]["output"] is not None:
            self._terminal.note(f"Last reply: {one_line(latest[0]['output'], 400)}", "dim")

    async def finish_turn(self, id: str) -> None:
        if self.turns and self.turns[-1]["id"] == id:  # The message has answered this turn's question.
            self.turns.pop()
        else:
            self._next_seq = 0
        self._streamed, asked = ("", ""), set[str]()
        while True:
            run = await self._follow(id)
            self._end_line()
            if not await ask_next(self._call, self._runs, run, asked, ("approval",)):
                break
        self.turns.append(run)
        if question := _question_of(run):
            if not self._terminal.json:
                self._terminal.result(run, question)
        elif run["status"] != "succeeded":
            explanation = report.explanation(self._call, run, await report.failure_of(self._runs, run))
            self._terminal.note("\n".join([report.headline(run), *explanation]), "yellow")
        elif not self._terminal.json and run["output"] != self._streamed[1]:
            self._terminal.result(run, report.as_text(run["output"]))

    async def _follow(self, id: str) -> JsonObject:
        """Follow one turn. Ctrl-C cancels only the turn, and the conversation continues."""
        loop, cancels = asyncio.get_running_loop(), []

        async def cancel() -> None:
            with contextlib.suppress(Conflict):  # The turn has already ended.
                await self._runs.cancel(id)

        before = signal.signal(
            signal.SIGINT, lambda *_: cancels.append(asyncio.run_coroutine_threadsafe(cancel(), loop))
        )
        try:
            return await self._follow_live(id, self._on_event, self._on_live)
        finally:
            signal.signal(signal.SIGINT, before)

    def _on_live(self, live: LiveEvent) -> None:
        if self._terminal.json or not OWN_TURN.fullmatch(live["path"]):
            return
        if live["kind"] == "restart" or live["path"] != self._streamed[0]:
            self._end_line()
            self._streamed = live["path"], ""
        if live["kind"] == "token":
            self._streamed, self._mid_line = (live["path"], self._streamed[1] + live["text"]), True
            print(harmless(live["text"]), end="", file=self._terminal.stdout, flush=True)

    def _on_event(self, event: JournalEvent) -> None:
        is_new, self._next_seq = event["seq"] >= self._next_seq, max(self._next_seq, event["seq"] + 1)
        if is_new and event["kind"] == Kind.STEP_DONE and (shown := event["data"].get("detail", {}).get("display")):
            self._end_line()
            self._terminal.note(f"  {one_line(shown)}", "dim")

    def _end_line(self) -> None:
        if self._mid_line:
            print(file=self._terminal.stdout, flush=True)
        self._mid_line = False


def _question_of(run: JsonObject) -> str | None:
    """The question that the user's next message would answer."""
    return next((wait["message"] for wait in run["waits"] if wait["kind"] == "question"), None)


@contextlib.asynccontextmanager
async def _connect(call: Invocation, agent: str) -> AsyncIterator[tuple[Runs, Follow]]:
    """Open the runs, with a function to follow one. Only a local run streams its replies."""
    if call.url:
        async with call.runs() as remote:
            yield remote, lambda id, on_event, _: remote.follow(id, on_event)
        return
    async with call.local_runs(makes_store=call.has_definitions, streams=True) as local:
        if (await local.definition(agent)).kind != "agent":
            raise UsageError(f"{agent} is a workflow; start it with `hames run {agent}`")
        yield local, local.follow


async def _read_message(terminal: Terminal) -> str | None:
    """Return the user's next message, or None at the end of the input."""
    if terminal.can_ask:
        return await terminal.ask("> ")
    line = await asyncio.to_thread(sys.stdin.buffer.readline)
    return line.decode("utf-8-sig", "replace").strip() if line else None
