"""A run in words, for clients that expect text: chat and MCP."""

from hames.journal.events import ENDED
from hames.journal.values import Json, JsonObject
from hames.server.responses import to_bytes


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else to_bytes(value).decode()


def in_words(run: JsonObject, earlier: JsonObject | None = None) -> str:
    """Its output, or why there is none. `earlier` is a turn of its thread that holds it up."""
    if run["status"] == "succeeded":
        return as_text(run["output"])
    if run["status"] in ENDED:
        return f"Run {run['id']} ended as {run['status']}: {run['error']['message']}"
    needs = [_need(wait) for wait in (earlier or run)["waits"] if wait["kind"] != "timer"]
    if not needs:
        reasons = [wait["message"] for wait in run["waits"] if wait.get("message")]
        return f"Run {run['id']} " + (f"is waiting: {'; '.join(reasons)}." if reasons else "is still under way.")
    waiting = f"is waiting for {' and '.join(needs)}"
    if earlier:
        return f"Run {run['id']} is queued behind run {earlier['id']}, which {waiting}."
    return f"Run {run['id']} {waiting}, and will go on by itself after that."


def _need(wait: JsonObject) -> str:
    if wait["kind"] == "approval":
        return f"approval of {wait.get('tool') or wait['path']}"
    if wait["kind"] == "signal":
        return f"the signal {wait['signal']}"
    return f"a person to resolve {wait['path'] or 'it'} ({wait['kind']})"
