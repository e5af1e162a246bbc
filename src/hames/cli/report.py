"""Describes a run as text: how it ended, where it failed, what it waits for, and which commands continue it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from hames.cli.command import Invocation
from hames.cli.terminal import as_json, dollars, one_line, table
from hames.errors import HamesError
from hames.journal import paths
from hames.journal.events import JournalEvent, Kind
from hames.journal.values import Json, JsonObject
from hames.runs.interface import Runs

MAX_WAITS_SHOWN = 10
MAX_REQUESTS_CHARS = 1000  # Of longer requests that have diverged, only the difference is shown.
_UNLISTED_WAIT_FIELDS = ("id", "kind", "path", "since", "signal", "child", "is_stuck", "message", "traceback")
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python3[^/]*/")


@dataclass(frozen=True, slots=True)
class FailureHints:
    frame: str | None = None
    may_be_in_definitions: bool = False  # A retry uses today's Python code, but not today's definition files.
    fork_at: str | None = None


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else as_json(value)


def headline(run: JsonObject) -> str:
    verb = "" if run["status"] in ("succeeded", "failed") else "was " if run["status"] == "cancelled" else "is "
    notes = [f"{name} {status}" for name, status in run["tasks"].items() if status == "degraded"]
    notes += filter(None, [run["stop_reason"] and f"stop reason: {run['stop_reason']}", _usage(run["usage"])])
    return f"Run {run['id']} {verb}{run['status']}" + (f" ({'; '.join(notes)})." if notes else ".")


def explanation(call: Invocation, run: JsonObject, failure: FailureHints) -> Iterator[str]:
    """Yield lines that say why the run has no output, and which command to type next."""
    if (error := run["error"]) and run["status"] == "failed":
        yield f"Error{' in ' + error['path'] if error['path'] else ''} ({error['code']}): {error['message']}"
    if failure.frame:
        yield f"  at {failure.frame}"
    for wait in run["waits"][:MAX_WAITS_SHOWN]:
        yield from describe_wait(wait)
        yield from (f"    {line}" for line in _commands(call, run["id"], wait))
    if (more := len(run["waits"]) - MAX_WAITS_SHOWN) > 0:
        yield f"There are {more} more waits: {call.spell('show', run['id'], options=['--json'])}"
    if run["status"] == "failed":
        yield f"To go on from the failed step: {call.spell('retry', run['id'])}"
        if failure.may_be_in_definitions:
            fork = failure.fork_at and call.spell("fork", run["id"], options=["--at", failure.fork_at])
            remedy = f": {fork}" if fork else ", start a new run."
            yield f"A retry uses the definition files that the run started with. To use today's{remedy}"
    elif run["status"] in ("queued", "running"):
        yield f"To follow it: {call.spell('resume', run['id'])}"


def describe_wait(wait: JsonObject) -> Iterator[str]:
    """Yield lines that describe a wait. Long values are not cut, since an approver must see all that they approve."""
    what = {
        "approval": "needs approval",
        "question": "asks",
        "signal": f"waits for the signal {wait.get('signal')!r}",
        "timer": "waits" if wait.get("message") else "sleeps",
        "in_doubt": "is in doubt",
        "child": f"waits for its child run {wait.get('child')}",
        "undo_failed": "failed",
    }.get(wait["kind"], f"is blocked ({wait['kind']})")
    message = f": {wait['message']}" if wait.get("message") else ""
    yield f"{one_line(wait['path'] or 'The run')} {what}{message}".replace("\n", "\n  | ")
    if frame := own_frame(wait.get("traceback", "")):
        yield f"  at {frame}"
    unlisted = (*_UNLISTED_WAIT_FIELDS, *(("schema", "untrusted") if wait["kind"] == "approval" else ()))
    if wait["kind"] == "diverged" and len(as_json([wait.get("recorded"), wait.get("current")])) > MAX_REQUESTS_CHARS:
        from hames.evals.replay import describe_difference  # It is imported late, since it needs the kernel.

        unlisted += ("recorded", "current")
        yield from (f"  {line}" for line in describe_difference(wait["recorded"], wait["current"]))
    for name, value in wait.items():
        if name not in unlisted and value not in (None, {}):
            text = as_json(value)
            yield f"  {name}: {text if len(text) > 100 else one_line(value)}".replace("\n", "\n  ")


def details(call: Invocation, run: JsonObject, failure: FailureHints) -> str:
    fields = ("id", "name", "version", "status", "stop_reason", "user", "thread", "parent", "created_at", "ended_at")
    facts = [*((name, run.get(name)) for name in fields), ("usage", _usage(run["usage"]))]
    facts += [(name, run.get(name)) for name in ("priority", "progress")]
    facts += [("generation", run["generation"])] if run.get("generation", 1) > 1 else []
    children = [(each["id"], each["name"], each["status"]) for each in run.get("children", ())]
    citations = run.get("citations", ())
    cited = [(each["id"], each["page"], "retrieved" if each["verified"] else "NOT retrieved") for each in citations]
    sections = [
        table(fact for fact in facts if fact[1]),
        table([("CHILD", "NAME", "STATUS"), *children]) if children else "",
        table([("TASK", "STATUS"), *run["tasks"].items()]) if run["tasks"] else "",
        "" if run["output"] is None else f"Output:\n{as_text(run['output'])}",
        table([("CITED", "PAGE", "CHECK"), *cited]) if cited else "",
        "\n".join(explanation(call, run, failure)),
    ]
    return "\n\n".join(filter(None, sections))


def moment(run: JsonObject, events: list[JournalEvent]) -> str:
    """Describe the state of a run at one of its steps, for `hames show --at`."""
    at = run["at"]
    facts = [("id", run["id"]), ("at", at["path"]), ("time", at["time"]), ("usage", _usage(run["usage"]))]
    tasks = [(name, status, at["values"].get(name)) for name, status in run["tasks"].items()]
    sections = [table(fact for fact in facts if fact[1]), table([("TASK", "STATUS", "VALUE"), *tasks])]
    for step in at["steps"]:
        fields = (f"{name}: {as_json(step[name])}" for name in ("request", "output", "error") if name in step)
        frame = _frame_of(_last_outcome(events, step["path"])) if "error" in step else None
        sections.append("\n".join([f"{step['path']} ({step['type']})", *fields, *([f"  at {frame}"] if frame else [])]))
    return "\n\n".join(sections)


def _commands(call: Invocation, id: str, wait: JsonObject) -> list[str]:
    match wait["kind"]:
        case "approval":
            return [call.spell(answer, id, wait["id"]) for answer in ("approve", "reject")]
        case "question":
            return [call.spell("answer", id, "TEXT", options=["--wait", wait["id"]])]
        case "signal":
            return [call.spell("signal", id, wait["signal"], *(["JSON"] if wait.get("schema") else []))]
        case "timer" | "child" if "blocked_by" in wait:
            return [call.spell("show", wait["blocked_by"])]
        case "timer" if wait["id"] == "code":
            return [call.spell("cancel", id, options=["--force"] * ("with force" in wait["message"]))]
        case "child":
            return [call.spell("show", wait["child"])]
        case "timer":
            return [call.spell("resume", id)]
    choices = [["--done", "JSON"]] * (wait["kind"] == "in_doubt") + [["--retry"], ["--fail"]]
    choices += [["--done", "null"]] * (wait["kind"] == "undo_failed")
    return [call.spell("resolve", id, wait["id"], options=choice) for choice in choices]


def _usage(usage: JsonObject) -> str:
    if not (usage["input_tokens"] or usage["output_tokens"]):
        return ""
    cost = "" if usage["usd"] is None else f", {dollars(usage['usd'])}"
    cached = _parts(usage, cache_read_tokens="from the cache", cache_write_tokens="written to the cache")
    reasoning = _parts(usage, reasoning_tokens="of reasoning")
    return f"{usage['input_tokens']:,} tokens in{cached}, {usage['output_tokens']:,} out{reasoning}{cost}"


def _parts(usage: JsonObject, **labels: str) -> str:
    listed = ", ".join(f"{usage[name]:,} {label}" for name, label in labels.items() if usage.get(name))
    return f" ({listed})" if listed else ""


async def failure_of(runs: Runs, run: JsonObject) -> FailureHints:
    if run["status"] == "failed" and run["error"]:
        with suppress(HamesError):  # The run must still be shown when its archive cannot be reached.
            return _read_failure(run, await runs.events(run["id"]))
    return FailureHints()


def own_frame(traceback: str) -> str | None:
    """Return the innermost frame outside Hames and libraries. The traceback may come from another machine."""
    frames = _FRAME.findall(traceback)
    # The kernel caught the exception, so its frame tells where Hames is installed.
    hames_folders = tuple(file.rpartition("kernel/")[0] for file, _, _ in frames if "/hames/kernel/" in file)
    for file, line, function in reversed(frames):
        if not (file.startswith(hames_folders) or _LIBRARY.search(file)):
            return f"{file}:{line}, in {function}"
    return None


def _read_failure(run: JsonObject, events: list[JournalEvent]) -> FailureHints:
    path = run["error"]["path"]
    step = _last_outcome(events, path)
    ending: JsonObject = next((event["data"] for event in reversed(events) if event["kind"] == Kind.RUN_ENDED), {})
    frame = _frame_of(ending) or _frame_of(step)
    is_in_python = frame or not path or step.get("type") == "function"
    can_fork = events and not run["waits"] and "eval" not in events[0]["data"]
    return FailureHints(frame, run["kind"] in ("workflow", "agent") or not is_in_python, path if can_fork else None)


def _last_outcome(events: list[JournalEvent], path: str | None) -> JsonObject:
    outcomes = (event for event in reversed(events) if event["kind"] in (Kind.STEP_DONE, Kind.STEP_FAILED))
    return next((event["data"] for event in outcomes if paths.shown(event["path"]) == path), {})


def _frame_of(outcome: JsonObject) -> str | None:
    return own_frame((outcome.get("detail") or {}).get("traceback", ""))
