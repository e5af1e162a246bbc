"""What a caller wants, how that is put to a server, and whether a reply gives it. There is no I/O here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hames.definitions.models import ModelSpec
from hames.journal.secrets import shorten
from hames.journal.values import File, Json, JsonObject
from hames.models import outputs
from hames.models.messages import Message, ToolDefinition, assistant_message, user_message, with_instructions
from hames.models.outputs import Check, Reading, json_text
from hames.models.provider import Completion, Dialect, RawCall, Request
from hames.models.tool_calls import inline_references, wire_schema

EMBEDDED_MAX_TOKENS = 1024  # small models can run on for ever
MAX_ECHOED_CHARS = 8000


@dataclass(slots=True)
class Question:
    messages: Sequence[Message]
    tools: Sequence[ToolDefinition] = ()
    output_schema: JsonObject | None = None
    check: Check | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    timeout_s: float | None = None
    retries: int | None = None
    files: Mapping[str, File] = field(default_factory=dict)
    detail: JsonObject = field(default_factory=dict)

    def is_choice(self, dialect: Dialect) -> bool:
        """Whether replies go through the schema of tool calls. With no tool left, a model would imitate its last."""
        return not dialect.native_tools and (bool(self.tools) or any(each["role"] == "tool" for each in self.messages))

    def request(self, spec: ModelSpec, dialect: Dialect, corrections: Sequence[Message]) -> Request:
        messages, tools, schema = self.messages, self.tools, self.output_schema
        if self.is_choice(dialect):
            messages = as_plain_turns(messages, answers_are_json=schema is not None)
            messages = with_instructions(messages, instructions(tools, schema))
            tools, schema = (), choice_schema(tools, schema)
        elif schema is not None and (tools or dialect.output_mode != "schema"):
            messages = with_instructions(messages, outputs.format_instructions(schema))
            # A format that the server enforces leaves the model no way to call a tool, and JSON mode gives objects.
            schema = None if tools or schema.get("type", "object") != "object" else schema
        return Request(
            [*messages, *corrections] if corrections else messages,
            tools,
            None if dialect.output_mode == "prompt" else schema,
            dialect,
            spec.temperature if self.temperature is None else self.temperature,
            self.max_tokens or spec.max_tokens or (EMBEDDED_MAX_TOKENS if spec.provider == "local" else None),
            self.files,
        )

    def read(self, completion: Completion, dialect: Dialect) -> Reading | None:
        """None if there is nothing to check. A choice is unwrapped in `completion`, as if it had been native."""
        schema, is_choice = self.output_schema, self.is_choice(dialect)
        if completion.calls or (schema is None and not is_choice):
            return None
        if completion.stop_reason == "length":
            return Reading(None, [outputs.CUT_OFF])
        problems_of = outputs.checker({"type": "string"} if schema is None else schema, self.check)
        if not is_choice:
            return outputs.read_output(completion.text, problems_of, may_be_text=outputs.takes_text(schema or {}))
        reading = outputs.read_output(completion.text, choice_checker(problems_of))
        if reading.problems and not self.tools:  # there is nothing to choose, so a bare answer will do
            may_be_text = schema is None or outputs.takes_text(schema)
            return outputs.read_output(completion.text, problems_of, may_be_text=may_be_text)
        if reading.problems:
            return reading
        choice = reading.value
        if isinstance(choice.get("tool"), str):
            completion.text, completion.calls = "", [RawCall(None, choice["tool"], choice.get("args"))]
            return reading
        completion.text = choice["answer"] if schema is None else outputs.json_text(choice["answer"])
        return reading._replace(value=choice["answer"])

    def corrections(self, text: str, problems: list[str], dialect: Dialect) -> list[Message]:
        """The turns that show a model its mistake."""
        reminder = REMINDER if self.is_choice(dialect) else outputs.format_instructions(self.output_schema or {})
        echo = shorten(text, MAX_ECHOED_CHARS) if text.strip() else "(nothing)"
        return [assistant_message(echo), user_message(outputs.feedback(problems, reminder))]


REMINDER = 'Reply with JSON alone: {"tool": NAME, "args": {...}} to call a tool, or {"answer": ...} to answer.'


def choice_schema(tools: Sequence[ToolDefinition], output_schema: JsonObject | None) -> JsonObject:
    calls = [
        {"tool": {"const": tool["name"]}, "args": _embeddable(wire_schema(tool["input_schema"]))} for tool in tools
    ]
    answer = {"answer": {"type": "string"} if output_schema is None else _embeddable(inline_references(output_schema))}
    closed = {"type": "object", "additionalProperties": False}
    return {"anyOf": [closed | {"properties": each, "required": list(each)} for each in (*calls, answer)]}


def _embeddable(schema: JsonObject) -> JsonObject:
    """References that are left would point at nothing inside another schema. The original is checked later."""
    return {"type": schema.get("type", "object")} if '"$ref":' in json_text(schema) else schema


def instructions(tools: Sequence[ToolDefinition], output_schema: JsonObject | None) -> str:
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
