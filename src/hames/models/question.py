"""Turns a caller's question into a request, and checks the reply. This module does no I/O.

Without native tool calls, the model replies with a JSON "choice": {"tool": ..., "args": ...} or {"answer": ...}.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hames.definitions.models import ModelSpec
from hames.journal.secrets import shorten
from hames.journal.values import File, Json, JsonObject
from hames.kernel.steps import Attempt
from hames.models import outputs
from hames.models.digits import with_all_digits
from hames.models.messages import Message, ToolDefinition, assistant_message, user_message, with_instructions
from hames.models.outputs import Check, Reading, json_text
from hames.models.provider import Completion, Dialect, RawCall, Request, max_tokens_of
from hames.models.tool_calls import inline_references, wire_schema

EMBEDDED_MAX_TOKENS = 1024  # Small models may never stop by themselves.
MAX_ECHOED_CHARS = 8000
REMINDER = 'Reply with JSON alone: {"tool": NAME, "args": {...}} to call a tool, or {"answer": ...} to answer.'


@dataclass(frozen=True, slots=True)
class Review:
    # It gets a text and returns the text to use. A retryable `ModelError` from it goes back to the model.
    check: Callable[[Attempt, str], Awaitable[str]]
    spoken: Mapping[str, str]  # For some tools, the argument that is reviewed as a reply's text is.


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
    review: Review | None = None  # With one, no text of the model's is streamed or recorded until it has passed.

    def is_choice(self, dialect: Dialect) -> bool:
        """Whether the reply must be a choice. A model imitates its earlier calls even when it has no tools left."""
        return not dialect.native_tools and (bool(self.tools) or any(each["role"] == "tool" for each in self.messages))

    def request(self, spec: ModelSpec, dialect: Dialect, corrections: Sequence[Message]) -> Request:
        messages, tools, schema = self.messages, self.tools, self.output_schema
        if self.is_choice(dialect):
            messages = as_plain_turns(messages, answers_are_json=schema is not None)
            messages = with_instructions(messages, instructions(tools, schema))
            tools, schema = (), choice_schema(tools, schema)
        elif schema is not None and (tools or dialect.output_mode != "schema"):
            messages = with_instructions(messages, outputs.format_instructions(schema))
            # An enforced format would stop the model from calling a tool, and JSON mode can only produce objects.
            schema = None if tools or schema.get("type", "object") != "object" else schema
        return Request(
            [*messages, *corrections] if corrections else messages,
            tools,
            None if dialect.output_mode == "prompt" else schema,
            dialect,
            spec.temperature if self.temperature is None else self.temperature,
            self.max_tokens or max_tokens_of(spec) or (EMBEDDED_MAX_TOKENS if spec.provider == "local" else None),
            self.files,
        )

    def read(self, completion: Completion, dialect: Dialect) -> Reading | None:
        """Check a reply, or return None if it needs no check. A choice becomes a native reply in `completion`."""
        schema, is_choice = self.output_schema, self.is_choice(dialect)
        if completion.calls or (schema is None and not is_choice):
            return None
        if completion.stop_reason == "length":
            return Reading(None, [outputs.CUT_OFF])
        text, schema = completion.text, {"type": "string"} if schema is None else schema
        if not is_choice:
            return self._read_value(text, schema)
        reading = outputs.read_output(text, choice_checker(self._checker(text, schema)))
        if reading.problems and not self.tools:  # With no tool to choose, a bare answer is accepted.
            return self._read_value(text, schema)
        if reading.problems:
            return reading
        choice = reading.value
        if isinstance(choice.get("tool"), str):
            completion.text, completion.calls = "", [RawCall(None, choice["tool"], choice.get("args"))]
            return reading
        answer = with_all_digits(schema, choice["answer"], text)
        completion.text = answer if self.output_schema is None else outputs.json_text(answer)
        return reading._replace(value=answer)

    def read_answer(self, text: str) -> Reading | None:
        """Check the text that a review put in place of the model's."""
        return None if self.output_schema is None else self._read_value(text, self.output_schema)

    def _read_value(self, text: str, schema: JsonObject) -> Reading:
        reading = outputs.read_output(text, self._checker(text, schema), may_be_text=outputs.takes_text(schema))
        return reading._replace(value=with_all_digits(schema, reading.value, text))

    def _checker(self, text: str, schema: JsonObject) -> Check:
        problems_of = outputs.checker(schema, self.check)
        return lambda value: problems_of(with_all_digits(schema, value, text))

    def corrections(self, text: str, problems: list[str], dialect: Dialect) -> list[Message]:
        """Return the messages that show the model its mistake and ask it to try again."""
        shape = "" if self.output_schema is None else outputs.format_instructions(self.output_schema)
        reminder = REMINDER if self.is_choice(dialect) else shape
        echo = shorten(text, MAX_ECHOED_CHARS) if text.strip() else "(nothing)"
        feedback = "\n".join(["That reply cannot be used:", *(f"- {problem}" for problem in problems), reminder])
        return [assistant_message(echo), user_message(feedback.strip())]


def choice_schema(tools: Sequence[ToolDefinition], output_schema: JsonObject | None) -> JsonObject:
    calls = [
        {"tool": {"const": tool["name"]}, "args": _embeddable(wire_schema(tool["input_schema"]))} for tool in tools
    ]
    answer = {"answer": {"type": "string"} if output_schema is None else _embeddable(inline_references(output_schema))}
    closed = {"type": "object", "additionalProperties": False}
    return {"anyOf": [closed | {"properties": each, "required": list(each)} for each in (*calls, answer)]}


def _embeddable(schema: JsonObject) -> JsonObject:
    """A `$ref` would break inside another schema, so such a schema is reduced to its type and checked later."""
    return {"type": schema.get("type", "object")} if '"$ref":' in json_text(schema) else schema


def instructions(tools: Sequence[ToolDefinition], output_schema: JsonObject | None) -> str:
    lines = [f"- {tool['name']}: {tool['description']} Arguments: {_signature(tool['input_schema'])}" for tool in tools]
    shape = [] if output_schema is None else [f"The answer must match this JSON Schema: {json_text(output_schema)}"]
    how = ["You have these tools:", *lines, REMINDER] if tools else ['Reply with JSON alone: {"answer": ...}.']
    return "\n".join([*how, *shape])


def _signature(schema: JsonObject) -> str:
    """Describe a tool's arguments briefly, because the small models that need this text read slowly."""
    properties = wire_schema(schema)["properties"]
    return json_text({name: _brief(each) for name, each in properties.items()})


def _brief(schema: Json) -> Json:
    brief = {key: value for key, value in schema.items() if key != "title"} if isinstance(schema, dict) else {}
    return brief["type"] if brief.keys() == {"type"} else brief


def as_plain_turns(messages: Sequence[Message], *, answers_are_json: bool) -> list[Message]:
    """Rewrite tool calls and answers as choices, and tool results as user messages."""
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
    """Check a choice. As with native calls, the code that runs the tool validates the arguments."""

    def problems(choice: Json) -> list[str]:
        if isinstance(choice, dict) and isinstance(choice.get("tool"), str):
            return [] if isinstance(choice.get("args", {}), dict) else ['"args" must be an object']
        if isinstance(choice, dict) and "answer" in choice:
            return answer_problems(choice["answer"])
        return ['the reply has neither "tool" nor "answer"']

    return problems
