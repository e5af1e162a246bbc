"""Tool calls for models that have none natively: each reply is JSON that either calls one tool or answers."""

from collections.abc import Sequence

from hames.journal.values import Json, JsonObject
from hames.models.messages import Message, Tool, assistant_message, user_message
from hames.models.outputs import Check, json_text
from hames.models.tool_calls import inline_references, wire_schema

REMINDER = 'Reply with JSON alone: {"tool": NAME, "args": {...}} to call a tool, or {"answer": ...} to answer.'


def choice_schema(tools: Sequence[Tool], output_schema: JsonObject | None) -> JsonObject:
    calls = [
        {"tool": {"const": tool["name"]}, "args": _embeddable(wire_schema(tool["input_schema"]))} for tool in tools
    ]
    answer = {"answer": {"type": "string"} if output_schema is None else _embeddable(inline_references(output_schema))}
    closed = {"type": "object", "additionalProperties": False}
    return {"anyOf": [closed | {"properties": each, "required": list(each)} for each in (*calls, answer)]}


def _embeddable(schema: JsonObject) -> JsonObject:
    """References that are left would point at nothing inside another schema. The original is checked later."""
    return {"type": schema.get("type", "object")} if '"$ref":' in json_text(schema) else schema


def instructions(tools: Sequence[Tool], output_schema: JsonObject | None) -> str:
    lines = [f"- {tool['name']}: {tool['description']} Arguments: {_signature(tool['input_schema'])}" for tool in tools]
    shape = [] if output_schema is None else [f"The answer must match this JSON Schema: {json_text(output_schema)}"]
    how = ["You have these tools:", *lines, REMINDER] if tools else ['Reply with JSON alone: {"answer": ...}.']
    return "\n".join([*how, *shape])


def _signature(schema: JsonObject) -> str:
    """Short, since the small models that need this read slowly."""
    properties = wire_schema(schema)["properties"]
    return json_text({name: _brief(each) for name, each in properties.items()})


def _brief(schema: Json) -> Json:
    brief = {key: value for key, value in schema.items() if key != "title"} if isinstance(schema, dict) else {}
    return brief["type"] if brief.keys() == {"type"} else brief


def as_plain_turns(messages: Sequence[Message], *, answers_are_json: bool) -> list[Message]:
    """The conversation as the model would have written it under this scheme, with no role that it does not know."""
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result = f"Result of {message['name']}: {message['content']}"
            # Some chat templates insist that roles alternate.
            plain.append(user_message(f"{plain.pop()['content']}\n{result}" if plain[-1]["role"] == "user" else result))
        elif calls := message.get("tool_calls"):
            plain.append(assistant_message("\n".join(json_text({"tool": c["name"], "args": c["args"]}) for c in calls)))
        elif message["role"] == "assistant":
            answer = message["content"] if answers_are_json else json_text(message["content"])
            plain.append(assistant_message(f'{{"answer":{answer}}}'))
        else:
            plain.append(message)
    return plain


def choice_checker(answer_problems: Check) -> Check:
    """A call's arguments are left to whoever runs the tool, as with native calls."""

    def problems(choice: Json) -> list[str]:
        if isinstance(choice, dict) and isinstance(choice.get("tool"), str):
            return [] if isinstance(choice.get("args", {}), dict) else ['"args" must be an object']
        if isinstance(choice, dict) and "answer" in choice:
            return answer_problems(choice["answer"])
        return ['the reply has neither "tool" nor "answer"']

    return problems
