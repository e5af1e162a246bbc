"""Recordings as examples for fine-tuning, in the Chat Completions format."""

import hashlib
from collections.abc import Iterable, Iterator

from hames.evals.recording import Recording
from hames.journal.values import JsonObject, encode
from hames.models.outputs import json_text
from hames.models.tool_calls import wire_name, wire_schema


def as_chats(recording: Recording) -> list[JsonObject]:
    return longest(_calls(recording))


def longest(chats: Iterable[JsonObject]) -> list[JsonObject]:
    """Leave out each chat that another chat continues, because the longer one already contains it."""
    whole, continued = {}, set()
    for chat in chats:
        so_far = hashlib.sha256(encode(chat.get("tools")))
        for message in chat["messages"]:
            continued.add(so_far.digest())
            so_far.update(encode(message))
        whole[so_far.digest()] = chat
    return [chat for digest, chat in whole.items() if digest not in continued]


def _calls(recording: Recording) -> Iterator[JsonObject]:
    for type, request, outcome in recording.steps():
        if type == "model" and "output" in outcome.data and not any("files" in each for each in request["messages"]):
            messages = [_message(each) for each in (*request["messages"], outcome.data["output"]["message"])]
            tools = [_tool(tool) for tool in request.get("tools", ())]
            yield {"messages": messages} | ({"tools": tools} if tools else {})


def _message(message: JsonObject) -> JsonObject:
    written = {name: message[name] for name in ("role", "content", "tool_call_id") if name in message}
    calls = [_tool_call(call) for call in message.get("tool_calls", ())]
    return written | ({"tool_calls": calls} if calls else {})


def _tool_call(call: JsonObject) -> JsonObject:
    function = {"name": wire_name(call["name"]), "arguments": json_text(call["args"])}
    return {"id": call["id"], "type": "function", "function": function}


def _tool(tool: JsonObject) -> JsonObject:
    function = {"name": wire_name(tool["name"]), "description": tool["description"]}
    return {"type": "function", "function": function | {"parameters": wire_schema(tool["input_schema"])}}
