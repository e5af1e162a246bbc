"""What a failed run's journal adds to its error: the user's line of Python, and whether a fork would help."""

import re
from contextlib import suppress
from dataclasses import dataclass

from hames.cli.client import Client
from hames.errors import HamesError
from hames.journal import paths
from hames.journal.events import Kind
from hames.journal.values import JsonObject

_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python3[^/]*/")


@dataclass(frozen=True, slots=True)
class Failure:
    frame: str | None = None
    may_lie_in_files: bool = False  # which a retry does not read again, unlike Python code
    fork_at: str | None = None


async def failure_of(client: Client, run: JsonObject) -> Failure:
    if run["status"] == "failed" and run["error"]:
        with suppress(HamesError):  # a run is still shown when its archive is out of reach
            return _read_failure(run, await client.events(run["id"]))
    return Failure()


def frame_at(events: list[JsonObject], path: str) -> str | None:
    """Where the user's code raised, if that is how the task or call at `path` last ended."""
    return _frame_of(_last_outcome(events, path))


def own_frame(traceback: str) -> str | None:
    """The innermost frame that is neither Hames's nor a library's. The traceback may come from another machine."""
    frames = _FRAME.findall(traceback)
    # The kernel caught the exception, so its frame tells where Hames is installed.
    ours = tuple(file.rpartition("kernel/")[0] for file, _, _ in frames if "/hames/kernel/" in file)
    for file, line, function in reversed(frames):
        if not (file.startswith(ours) or _LIBRARY.search(file)):
            return f"{file}:{line}, in {function}"
    return None


def _read_failure(run: JsonObject, events: list[JsonObject]) -> Failure:
    path = run["error"]["path"]
    step = _last_outcome(events, path)
    ending: JsonObject = next((event["data"] for event in reversed(events) if event["kind"] == Kind.RUN_ENDED), {})
    frame = _frame_of(ending) or _frame_of(step)
    is_in_python = frame or not path or step.get("type") == "function"
    can_fork = events and not run["waits"] and "eval" not in events[0]["data"]
    return Failure(frame, run["kind"] in ("workflow", "agent") or not is_in_python, path if can_fork else None)


def _last_outcome(events: list[JsonObject], path: str | None) -> JsonObject:
    outcomes = (event for event in reversed(events) if event["kind"] in (Kind.STEP_DONE, Kind.STEP_FAILED))
    return next((event["data"] for event in outcomes if paths.shown(event["path"]) == path), {})


def _frame_of(outcome: JsonObject) -> str | None:
    return own_frame((outcome.get("detail") or {}).get("traceback", ""))
