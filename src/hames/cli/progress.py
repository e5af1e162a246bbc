"""Live progress: a line when each task ends and, on a terminal, a status line with the running tasks."""

import asyncio
import itertools
import time
from datetime import datetime

from hames.cli.terminal import Terminal, one_line
from hames.journal import paths
from hames.journal.events import JournalEvent, Kind
from hames.journal.values import JsonObject

FRAME_S = 0.1
STYLES = {
    "succeeded": "green",
    "failed": "red",
    "cancelled": "red",
    "blocked": "red",
    "degraded": "yellow",
    "waiting": "yellow",
    "skipped": "dim",
}
_ENDINGS = (Kind.SCOPE_DONE, Kind.SCOPE_FAILED, Kind.STEP_DONE, Kind.STEP_FAILED)


class ProgressDisplay:
    """Events older than `since` print no line. They only tell the display which tasks are running."""

    def __init__(self, terminal: Terminal, since: float) -> None:
        self._terminal = terminal
        self._since = since
        self._next_seq = 0
        self._started_at: dict[str, float] = {}  # Only running tasks have an entry.
        self._items_done: dict[str, int] = {}
        self._displays: dict[str, str] = {}  # The display text of each task's latest tool call.

    def on_event(self, event: JournalEvent) -> None:
        if event["seq"] < self._next_seq:
            return
        self._next_seq = event["seq"] + 1
        path, kind, data = event["path"], event["kind"], event["data"]
        task, at = paths.top(path), datetime.fromisoformat(event["at"]).timestamp()
        if not task:
            return
        if display := (data.get("detail") or {}).get("display"):
            self._displays[task] = display
        if kind in _ENDINGS and path == task:
            took_s = at - self._started_at.pop(task) if task in self._started_at else data.get("took", 0)
            detail = f"{_detail(data, took_s)}  {one_line(self._displays.pop(task, ''))}"
            self._print_line(at, "failed" if "error" in data else data.get("status", "succeeded"), task, detail)
        elif kind in (Kind.SCOPE_DONE, Kind.SCOPE_FAILED) and paths.shown(path).count("[") == 1 and "/" not in path:
            self._items_done[task] = self._items_done.get(task, 0) + 1
        elif kind == Kind.WAIT_OPENED and not data.get("hidden"):
            self._print_line(at, "waiting", paths.shown(path), _describe_wait(data))
        elif kind in (Kind.SCOPE_STARTED, Kind.INTENT) and path == task and task not in self._started_at:
            self._started_at[task] = at
            if not self._terminal.is_live:
                self._print_line(at, "running", task, "")

    async def animate(self) -> None:
        """Redraw the status line until this coroutine is cancelled."""
        try:
            for frame in itertools.cycle("|/-\\") if self._terminal.is_live else ():
                running = map(self._describe, itertools.islice(self._started_at, 20))
                self._terminal.status(f"  {frame} {', '.join(running)}")
                await asyncio.sleep(FRAME_S)
        finally:
            self._terminal.status("")

    def _describe(self, task: str) -> str:
        items = f", {self._items_done[task]} done" if task in self._items_done else ""
        return f"{task} ({_duration(max(time.time() - self._started_at[task], 0))}{items})"

    def _print_line(self, at: float, status: str, task: str, detail: str) -> None:
        if at >= self._since:
            self._terminal.note(f"  {status:<10} {one_line(task)}  {detail}".rstrip(), STYLES.get(status))


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"


def _detail(data: JsonObject, took_s: float) -> str:
    if "error" in data:
        return one_line(data["error"].get("message", ""))
    return "" if data.get("status") == "skipped" else _duration(took_s)


def _describe_wait(wait: JsonObject) -> str:
    if wait["kind"] == "timer" and wait.get("until"):
        after = f", after {one_line(wait['shown']['error'])}" if "error" in wait["shown"] else ""
        return f"for {_duration(max(wait['until'] - time.time(), 0))}{after}"
    if wait["kind"] == "timer":
        return one_line(wait["shown"].get("message", ""))
    awaited = {"signal": "a signal", "approval": "approval", "question": "an answer", "child": "a child run"}
    return f"for {awaited.get(wait['kind'], 'someone to resolve it')}"
