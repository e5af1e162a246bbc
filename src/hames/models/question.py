"""What a caller wants, how that is put to a server, and whether a reply gives it. There is no I/O here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hames.definitions.models import ModelSpec
from hames.journal.secrets import shorten
from hames.journal.values import File, JsonObject
from hames.models import outputs, schema_tools
from hames.models.exchange import Completion, Dialect, RawCall, Request
from hames.models.messages import Message, Tool, assistant_message, user_message, with_instructions
from hames.models.outputs import Check, Reading

EMBEDDED_MAX_TOKENS = 1024  # small models can run on for ever
MAX_ECHOED_CHARS = 8000


@dataclass(slots=True)
class Question:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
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
            messages = schema_tools.as_plain_turns(messages, answers_are_json=schema is not None)
            messages = with_instructions(messages, schema_tools.instructions(tools, schema))
            tools, schema = (), schema_tools.choice_schema(tools, schema)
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
        reading = outputs.read_output(completion.text, schema_tools.choice_checker(problems_of))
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
        reminder = (
            schema_tools.REMINDER if self.is_choice(dialect) else outputs.format_instructions(self.output_schema or {})
        )
        echo = shorten(text, MAX_ECHOED_CHARS) if text.strip() else "(nothing)"
        return [assistant_message(echo), user_message(outputs.feedback(problems, reminder))]
