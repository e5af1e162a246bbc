"""A message in the form of Chat Completions. This conversion is a stored format, so it may never change.

A model call records its messages, and also those that it sent. If the second list is exactly this conversion of the
first, as it mostly is, the two share their pages.
"""

import json

from hames.journal.frozen import Frozen, once_if_frozen
from hames.journal.values import JsonObject

SUFFIX = ":chat"  # It ends the name of a reference whose items must be converted.


@once_if_frozen
def chat_form(message: JsonObject) -> JsonObject:
    converted = {"role": message.get("role"), "content": message.get("content")}
    if "tool_call_id" in message:
        converted["tool_call_id"] = message["tool_call_id"]
    if calls := message.get("tool_calls"):
        converted |= {"content": converted["content"] or None, "tool_calls": list(map(_call, calls))}
    return Frozen(converted) if type(message) is Frozen else converted


def _call(call: JsonObject) -> JsonObject:
    # The standard library's encoder is used, since its output does not change with a dependency's version.
    arguments = json.dumps(call.get("args"), ensure_ascii=False, separators=(",", ":"))
    function = {"name": str(call.get("name")).replace(".", "__"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}
