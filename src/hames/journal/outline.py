"""The outline of an event: enough to draw a run's timeline, and none of its contents."""

from hames.journal.blobs import REFERENCES
from hames.journal.events import Event, Kind
from hames.journal.values import Json, JsonObject

# A script's scope succeeds even if the script fails, so that its calls count. Its output then has these keys.
_FAILED_SCRIPT = {"report", "outputs", "error"}


def outline_of(event: Event, created_at: float) -> JsonObject:
    data = event.data
    offset_s = max(round(event.at - created_at, 4), 0)  # The events that a fork inherits are older than the fork.
    outline = {"seq": event.seq, "kind": event.kind, "path": event.path, "offset": offset_s}
    if event.kind == Kind.NOTE:  # A note may hold any fields, so the names below mean nothing in it.
        return outline | {"note": data["type"]} | ({"agent": data["name"]} if data["type"] == "agent" else {})
    for name in ("type", "status", "took", "hidden", "by", "mail", "of"):
        if value := data.get(name):
            outline[name] = value
    if data.get("type") == "tool" and "request" in data:
        outline["tool"] = data["request"]["tool"]
    if event.kind == Kind.WAIT_OPENED:
        outline["wait"] = data["kind"]
    if error := data.get("error"):
        outline |= {"code": error["code"], "origin": error["path"]}
    return outline | _of_outcome(event) if event.path else outline


def lacks_tool_name(event: Event) -> bool:
    """Whether the name of this call's tool is in a blob, with its large arguments."""
    return event.data.get("type") == "tool" and "request" in event.data.get(REFERENCES, ())


def _of_outcome(event: Event) -> JsonObject:
    data, outline = event.data, dict[str, Json]()
    output = data["output"] if isinstance(data.get("output"), dict) else {}
    if usage := data.get("usage"):
        outline["tokens"] = usage["input_tokens"] + usage["output_tokens"]
    if "edited" in data.get("detail", ()):
        outline["edited"] = True
    if data.get("type") == "model" and (calls := output.get("message", {}).get("tool_calls")):
        outline["calls"] = [call["name"] for call in calls]
    if event.kind == Kind.SCOPE_DONE and output.keys() == _FAILED_SCRIPT:
        outline["status"] = "failed"
    return outline
