"""The tasks of a workflow file: the keys that all of them take, and those of each type."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from hames.definitions.base import Duration, HeaderName, Schema, Spec, as_list, seconds, written_fields
from hames.definitions.loading.locations import Findings, Location
from hames.definitions.loading.sources import FileTemplate
from hames.definitions.models import OnOverflow
from hames.definitions.templates.render import Guard, Template, TextTemplate, is_template
from hames.definitions.tools import Approval
from hames.definitions.wording import unknown
from hames.journal.values import Json, JsonObject

RESERVED_NAMES = ("params", "item", "index", "run", "input")
MAX_ITEMS = 10_000
MAX_REPEATS = 10_000


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise ValueError(f"{name[:120]!r} is no name for a task; use up to 100 letters, digits, _ and -")
    return name


def _seconds_unless_template(duration: Any) -> Any:
    return duration if is_computed(duration) else seconds(duration)


def is_computed(value: Json) -> bool:
    return isinstance(value, str) and is_template(value)


Names: TypeAlias = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str])]


class Slot(NamedTuple):
    """A template in a task."""

    location: Location
    template: Json
    locals: tuple[str, ...] = ()  # Names that are defined only in this template. They hide tasks of the same name.
    is_guard: bool = False


class Undo(Spec):
    tool: str
    args: Template = Field({}, description="It sees the task's own `output` too")


class Task(Spec):
    inputs: ClassVar[tuple[str, ...]] = ()  # The keys that are rendered and passed to the type's performer.

    name: Annotated[str, AfterValidator(_check_name)]
    type: str
    description: str = ""
    depends_on: Names = Field([])
    condition: Guard | None = None
    join: Literal["all", "any"] = "all"
    on_demand: bool = Field(False, description="Runs only if a decision chooses it")
    timeout: Duration | None = Field(None, gt=0)
    retries: int | None = Field(None, ge=0, le=100, description="After the first attempt")
    resource_type: Literal["io", "cpu"] | None = None
    assertion: Guard | None = Field(None, alias="assert")
    assert_message: TextTemplate | None = None
    approval: Approval | None = None
    on_error: Literal["fail", "continue"] = "fail"
    fallback: Template = None
    repeat_until: Guard | None = None
    max_repeats: int = Field(10, ge=1, le=MAX_REPEATS, description="How often it may run, the first time included")
    for_each: Template = None
    concurrency: int = Field(32, ge=1, le=MAX_ITEMS)
    undo: Undo | None = Field(None, description="The call that reverses the task if the workflow fails or is cancelled")

    def input_templates(self) -> JsonObject:
        return {key: getattr(self, key) for key in self.inputs}

    def slots(self) -> Iterator[Slot]:
        per_item = () if self.for_each is None else ("item", "index")
        per_round = per_item if self.repeat_until is None else (*per_item, self.name)
        with_output = (*per_item, self.name, "output")
        slots = [
            Slot(("for_each",), self.for_each),
            Slot(("condition",), self.condition, per_item, is_guard=True),
            *(Slot((key,), template, per_round) for key, template in self.input_templates().items()),
            Slot(("repeat_until",), self.repeat_until, with_output, is_guard=True),
            Slot(("assert",), self.assertion, with_output, is_guard=True),
            Slot(("assert_message",), self.assert_message, with_output),
            Slot(("fallback",), self.fallback, per_item),
            Slot(("undo", "args"), self.undo and self.undo.args, with_output),
        ]
        if self.approval:
            slots.append(Slot(("approval", "when"), self.approval.when, (*per_round, "args"), is_guard=True))
            slots.append(Slot(("approval", "message"), self.approval.message, (*per_round, "args")))
        return (slot for slot in slots if slot.template is not None)

    def mistakes(self) -> Findings:
        """Report problems with how this task's keys are combined."""
        if self.type not in TASK_TYPES:
            yield ("type",), unknown("task type", self.type, TASK_TYPES)
        if self.name in RESERVED_NAMES:
            yield ("name",), f"{self.name!r} cannot name a task: templates reserve {', '.join(RESERVED_NAMES)}"
        for key, needed, is_there in (
            ("fallback", 'on_error = "continue"', self.on_error == "continue"),
            ("assert_message", "assert", self.assertion is not None),
            ("max_repeats", "repeat_until", self.repeat_until is not None),
            ("concurrency", "for_each", self.for_each is not None),
        ):
            if key in self.model_fields_set and not is_there:
                yield (key,), f"{key} has no effect without {needed}"
        if not (self.for_each is None or isinstance(self.for_each, list) or is_computed(self.for_each)):
            yield ("for_each",), 'must be a list, or a template that gives one, such as "{{ params.pages }}"'

    def _exactly_one_of(self, *keys: str) -> Findings:
        if sum(getattr(self, key) is not None for key in keys) != 1:
            yield (), f"a task of type {self.type} takes exactly one of {', '.join(keys)}"


class ModelTask(Task):
    model: str | None = Field(None, description="An entry of [models]")


class PromptedTask(ModelTask):
    inputs: ClassVar[tuple[str, ...]] = ("prompt_template", "prompt_file", "system")
    prompt_sources: ClassVar[tuple[str, ...]] = ("prompt_template", "prompt_file")

    prompt_template: TextTemplate | None = None
    prompt_file: FileTemplate | None = None
    system: TextTemplate | None = None
    temperature: float | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, gt=0)
    on_overflow: OnOverflow = "fail"

    def mistakes(self) -> Findings:
        yield from super().mistakes()
        yield from self._exactly_one_of(*self.prompt_sources)


class LlmTask(PromptedTask):
    output_schema: Schema | None = None


class ImageTask(LlmTask):
    inputs = (*LlmTask.inputs, "image")

    image: Template


class DecisionTask(PromptedTask):
    inputs = (*PromptedTask.inputs, "next_steps")
    prompt_sources = (*PromptedTask.prompt_sources, "next_steps")

    options: Names | None = Field(None, min_length=1, description="By default, the tasks with on_demand = true")
    min: int = Field(0, ge=0)
    max: int | None = Field(None, ge=1)
    next_steps: Template = None


class AudioTask(ModelTask):
    inputs = ("audio", "language", "text", "voice")

    audio: Template = None
    language: TextTemplate | None = None
    tone: bool = Field(False, description="Label the speaker's tone too")
    tone_model: str | None = Field(None, description="The entry that labels the tone")
    text: TextTemplate | None = None
    voice: TextTemplate | None = None

    def mistakes(self) -> Findings:
        yield from super().mistakes()
        yield from self._exactly_one_of("audio", "text")
        given, others = ("text", ("language", "tone", "tone_model")) if self.audio is None else ("audio", ("voice",))
        for key in others:
            if getattr(self, key):
                yield (key,), f"has no meaning in an audio task with `{given}`"


class PlanTask(ModelTask):
    inputs = ("goal",)

    goal: TextTemplate
    tools: Names = Field(["*"], description="Names or globs of the tools that the plan may use")
    review: bool = Field(True, description="Ask for approval of the plan before it runs")


class ToolTask(Task):
    inputs = ("args",)

    tool: str
    args: Template = Field({})


class CallingTask(Task):
    child: bool = Field(False, description="Run it as a child run, and wait for its result")
    detach: bool = Field(False, description="Start it as a child run that outlives this one. The task's value is {id}")


class AgentTask(CallingTask):
    inputs = ("message", "params")

    agent: str
    message: Template = None
    params: Template = Field({})


class WorkflowTask(CallingTask):
    inputs = ("params",)

    workflow: str
    params: Template = Field({})


class TaskReminder(Spec):
    task: str
    after: Duration | None = Field(None, gt=0, description="By default, the same as every")
    every: Duration | None = Field(None, gt=0, description="By default, there is one reminder")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.after is None and self.every is None:
            raise ValueError("give after, every or both")
        return self


class WaitTask(Task):
    inputs = ("signal",)

    signal: TextTemplate | None = None
    data_schema: Schema | None = Field(None, alias="schema")
    remind: TaskReminder | None = None


class SleepTask(Task):
    inputs = ("duration",)

    duration: Annotated[Template, BeforeValidator(_seconds_unless_template)]


class ValueTask(Task):
    inputs = ("value",)

    value: Template


class KnowledgeTask(Task):
    inputs = ("query",)

    knowledge: str = Field(description="An entry of [knowledge]")
    query: TextTemplate
    limit: int = Field(5, ge=1, le=100)


class HttpGetTask(Task):
    inputs = ("url", "headers")

    url: TextTemplate
    headers: dict[HeaderName, Template] = Field({})


class EmailTask(Task):
    inputs = ("to", "subject", "body", "attachments")

    to: Template
    subject: TextTemplate | None = None
    body: Template = None
    attachments: Template = None


TASK_TYPES: dict[str, type[Task]] = {
    "llm": LlmTask,
    "tool": ToolTask,
    "decision": DecisionTask,
    "agent": AgentTask,
    "workflow": WorkflowTask,
    "wait": WaitTask,
    "sleep": SleepTask,
    "value": ValueTask,
    "http_get": HttpGetTask,
    "email_send": EmailTask,
    "image": ImageTask,
    "audio": AudioTask,
    "plan": PlanTask,
    "knowledge": KnowledgeTask,
}
LONG_TYPES = {f"{short}_node": short for short in ("llm", "tool", "decision", "image", "audio")}


def task_class(fields: Json) -> type[Task]:
    """The class for a task's raw fields, or plain `Task` if its type is unknown."""
    return TASK_TYPES.get(_short_type(fields), Task)


def _short_type(fields: Json) -> str:
    written = str(fields.get("type", "")) if isinstance(fields, dict) else ""
    return LONG_TYPES.get(written, written)


def _validate(fields: Json, info: ValidationInfo) -> Task:
    short = _short_type(fields)
    if short in TASK_TYPES:
        return TASK_TYPES[short].model_validate(fields | {"type": short}, context=info.context)
    if not isinstance(fields, dict):
        raise ValueError("a task is a table with a name and a type")
    # The type is unknown, so only the common keys can be validated. `Task.mistakes` reports the type.
    common = written_fields(Task)
    return Task.model_validate({key: fields[key] for key in fields if key in common}, context=info.context)


AnyTask: TypeAlias = Annotated[Task, PlainValidator(_validate)]
