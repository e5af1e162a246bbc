"""A run in words: how it ended, what it waits for, and the commands that take it further."""

from collections.abc import Iterator

from hames.cli.failures import Failure, frame_at, own_frame
from hames.cli.invocation import Invocation
from hames.cli.terminal import as_json, one_line, table
from hames.journal.values import Json, JsonObject

MAX_WAITS_SHOWN = 10
_ROUTINE_FIELDS = ("id", "kind", "path", "since", "signal", "message", "traceback")


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else as_json(value)


def headline(run: JsonObject) -> str:
    verb = "" if run["status"] in ("succeeded", "failed") else "was " if run["status"] == "cancelled" else "is "
    notes = [f"{name} {status}" for name, status in run["tasks"].items() if status == "degraded"]
    notes += filter(None, [run["stop_reason"] and f"stop reason: {run['stop_reason']}", _usage(run["usage"])])
    return f"Run {run['id']} {verb}{run['status']}" + (f" ({'; '.join(notes)})." if notes else ".")


def explanation(call: Invocation, run: JsonObject, failure: Failure) -> Iterator[str]:
    """Why the run gave no output, and what to type next."""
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
        if failure.may_lie_in_files:
            fork = failure.fork_at and call.spell("fork", run["id"], options=["--at", failure.fork_at])
            remedy = f": {fork}" if fork else ", start a new run."
            yield f"A retry uses the definition files that the run started with. To use today's{remedy}"
    elif run["status"] in ("queued", "running"):
        yield f"To follow it: {call.spell('resume', run['id'])}"


def describe_wait(wait: JsonObject) -> Iterator[str]:
    """Whoever approves must see all that they approve, so nothing is shortened."""
    what = {
        "approval": "needs approval",
        "signal": f"waits for the signal {wait.get('signal')!r}",
        "timer": "waits" if wait.get("message") else "sleeps",
        "in_doubt": "is in doubt",
    }.get(wait["kind"], f"is blocked ({wait['kind']})")
    message = f": {wait['message']}" if wait.get("message") else ""
    yield f"{one_line(wait['path'] or 'The run')} {what}{message}".replace("\n", "\n  | ")
    if frame := own_frame(wait.get("traceback", "")):
        yield f"  at {frame}"
    for name, value in wait.items():
        if name not in _ROUTINE_FIELDS and value not in (None, {}):
            text = as_json(value)
            yield f"  {name}: {text if len(text) > 100 else one_line(value)}".replace("\n", "\n  ")


def details(call: Invocation, run: JsonObject, failure: Failure) -> str:
    fields = ("id", "name", "version", "status", "stop_reason", "user", "thread", "created_at", "ended_at")
    facts = [*((name, run.get(name)) for name in fields), ("usage", _usage(run["usage"]))]
    sections = [
        table(fact for fact in facts if fact[1]),
        table([("TASK", "STATUS"), *run["tasks"].items()]) if run["tasks"] else "",
        "" if run["output"] is None else f"Output:\n{as_text(run['output'])}",
        "\n".join(explanation(call, run, failure)),
    ]
    return "\n\n".join(filter(None, sections))


def moment(run: JsonObject, events: list[JsonObject]) -> str:
    """A run as it stood at one of its steps."""
    at = run["at"]
    facts = [("id", run["id"]), ("at", at["path"]), ("time", at["time"]), ("usage", _usage(run["usage"]))]
    tasks = [(name, status, at["values"].get(name)) for name, status in run["tasks"].items()]
    sections = [table(fact for fact in facts if fact[1]), table([("TASK", "STATUS", "VALUE"), *tasks])]
    for step in at["steps"]:
        fields = (f"{name}: {as_json(step[name])}" for name in ("request", "output", "error") if name in step)
        frame = frame_at(events, step["path"]) if "error" in step else None
        sections.append("\n".join([f"{step['path']} ({step['type']})", *fields, *([f"  at {frame}"] if frame else [])]))
    return "\n\n".join(sections)


def _commands(call: Invocation, id: str, wait: JsonObject) -> list[str]:
    match wait["kind"]:
        case "approval":
            return [call.spell(answer, id, wait["id"]) for answer in ("approve", "reject")]
        case "signal":
            return [call.spell("signal", id, wait["signal"], *(["JSON"] if wait.get("schema") else []))]
        case "timer" if "blocked_by" in wait:
            return [call.spell("show", wait["blocked_by"])]
        case "timer" if wait["id"] == "code":
            return [call.spell("cancel", id)]
        case "timer":
            return [call.spell("resume", id)]
    choices = [["--done", "JSON"]] * (wait["kind"] == "in_doubt") + [["--retry"], ["--fail"]]
    return [call.spell("resolve", id, wait["id"], options=choice) for choice in choices]


def _usage(usage: JsonObject) -> str:
    if not (usage["input_tokens"] or usage["output_tokens"]):
        return ""
    cost = "" if usage["usd"] is None else f", ${usage['usd']:.4f}"
    return f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out{cost}"
