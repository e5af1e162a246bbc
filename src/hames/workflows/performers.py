"""What a task's type is handed to do its work."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from hames.definitions.base import seconds
from hames.definitions.templates.engine import as_text
from hames.definitions.workflow.graph import Graph
from hames.definitions.workflow.tasks import (
    AgentTask,
    AudioTask,
    DecisionTask,
    EmailTask,
    HttpGetTask,
    ImageTask,
    LlmTask,
    PlanTask,
    PromptedTask,
    SleepTask,
    Task,
    ToolTask,
    ValueTask,
    WaitTask,
    WorkflowTask,
)
from hames.errors import StepError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, is_file
from hames.kernel.scope import Scope
from hames.models.media.files import is_picture
from hames.services import Services

T = TypeVar("T", bound=Task, covariant=True)

STEP = ":call"  # a part of its task, so errors and waits show the task's own path


@dataclass(slots=True)
class TaskInput(Generic[T]):
    services: Services
    scope: Scope
    graph: Graph
    task: T
    given: JsonObject  # the task's `inputs`, rendered; they are data from here on

    def text(self, key: str) -> str | None:
        return None if getattr(self.task, key) is None else as_text(self.given[key])


async def llm(call: TaskInput[LlmTask]) -> Json:
    return await _ask(call, call.text("system"), call.task.output_schema)


async def image(call: TaskInput[ImageTask]) -> Json:
    given = call.given["image"]
    files = given if isinstance(given, list) else [given]
    if not (files and all(map(is_file, files))):
        message = f"image must be a file or a list of files, not {shorten(str(call.text('image')), 100)}"
        raise StepError(message, code="bad_value")
    # Whatever a file is labelled, the model layer then reads it as a picture or refuses it.
    files = [file if is_picture(file) else file | {"content_type": "image/*"} for file in files]
    return await _ask(call, call.text("system"), call.task.output_schema, files)


async def decision(call: TaskInput[DecisionTask]) -> Json:
    task = call.task
    options = list(dict.fromkeys(task.options or ()))
    most = min(task.max or len(options), len(options))
    if task.next_steps is None:
        system = "\n\n".join(filter(None, (call.text("system"), _menu(call, options, most))))
        steps = (await _ask(call, system, _choice_schema(options, task.min, most)))["next_steps"]
    else:
        steps = call.given["next_steps"]
    chosen = _read_steps(steps, options)
    if not task.min <= len(chosen) <= most:
        raise StepError(f"it chose {chosen}, and must choose {_bounds(task.min, most)}", code="bad_decision")
    return {"next_steps": chosen}


async def _ask(
    call: TaskInput[PromptedTask], system: str | None, schema: Json, files: Sequence[JsonObject] = ()
) -> Json:
    task = call.task
    return await call.services.models.ask(
        call.scope,
        STEP,
        call.text("prompt_template") or call.text("prompt_file") or "",
        model=task.model,
        system=system,
        output_schema=schema,
        temperature=task.temperature,
        max_tokens=task.max_tokens,
        on_overflow=task.on_overflow,
        timeout_s=task.timeout,
        retries=task.retries,
        files=files,
    )


def _menu(call: TaskInput[DecisionTask], options: list[str], most: int) -> str:
    lines = [f"- {name}: {call.graph.nodes[name].task.description}".removesuffix(": ") for name in options]
    return "\n".join([f"Choose {_bounds(call.task.min, most)} of these as next_steps:", *lines])


def _bounds(least: int, most: int) -> str:
    return f"exactly {most}" if least == most else f"{least} to {most}"


def _choice_schema(options: list[str], least: int, most: int) -> JsonObject:
    steps = {"type": "array", "items": {"type": "string", "enum": options}, "minItems": least, "maxItems": most}
    return {"type": "object", "properties": {"next_steps": steps}, "required": ["next_steps"]}


def _read_steps(steps: Json, options: list[str]) -> list[str]:
    """A template may give one name in place of a list, and null or blank text for none."""
    names = [
        step.strip() if isinstance(step, str) else step for step in (steps if isinstance(steps, list) else [steps])
    ]
    names = [name for name in names if name not in (None, "")]
    for name in names:
        if name not in options:
            message = f"{shorten(str(name), 100)!r} is not one of its options, which are {', '.join(options)}"
            raise StepError(message, code="bad_decision")
    return list(dict.fromkeys(names))


_TONES = ["positive", "neutral", "negative"]
_TONE_SCHEMA = {"type": "object", "properties": {"tone": {"enum": _TONES}}, "required": ["tone"]}


async def audio(call: TaskInput[AudioTask]) -> Json:
    task, media = call.task, call.services.media
    options: JsonObject = {"model": task.model, "timeout_s": task.timeout, "retries": task.retries}
    if task.text is not None:
        return await media.speak(call.scope, STEP, call.text("text") or "", voice=_given(call, "voice"), **options)
    if not is_file(recording := call.given["audio"]):
        raise StepError(f"audio must be a file, not {shorten(str(call.text('audio')), 100)}", code="bad_value")
    transcript = await media.transcribe(call.scope, STEP, recording, language=_given(call, "language"), **options)
    return transcript | {"tone": await _tone(call, transcript["text"])} if task.tone else transcript


def _given(call: TaskInput[AudioTask], key: str) -> str | None:
    """A template that gives null leaves the choice to the model."""
    return None if call.given[key] is None else call.text(key)


async def _tone(call: TaskInput[AudioTask], words: str) -> JsonObject | None:
    if not words:
        return None
    prompt = f"Is the tone of these words {', '.join(_TONES[:-1])} or {_TONES[-1]}?\n\n{words}"
    rated = await call.services.models.ask(
        call.scope,
        ":tone",
        prompt,
        model=call.task.tone_model,
        output_schema=_TONE_SCHEMA,
        temperature=0,
        on_overflow="truncate",
    )
    return {"label": rated["tone"], "from": "words"}


# The host ends before any template begins, so no data can have a say in it.
_WRITTEN_HOST = re.compile(r"https?://[^/?#{]+([/?#]|\Z)", re.IGNORECASE)


class Performer(NamedTuple):
    perform: Callable[[TaskInput[Any]], Awaitable[Json]]
    is_call: bool = False  # it makes one call, and applies the task's `timeout` and `retries` to that call's attempts
    is_read: bool = False  # it changes nothing, so a result that fails its `assert` may be asked for again


async def _tool(call: TaskInput[ToolTask]) -> Json:
    task, args = call.task, _table(call, "args")
    result = await call.services.tools.call(
        call.scope, STEP, task.tool, args, timeout_s=task.timeout, retries=task.retries
    )
    return result.output


async def _agent(call: TaskInput[AgentTask]) -> Json:
    return await _invoke(call, call.task.agent, call.text("message"))


async def _workflow(call: TaskInput[WorkflowTask]) -> Json:
    return await _invoke(call, call.task.workflow, None)


async def _invoke(call: TaskInput[Task], name: str, message: str | None) -> Json:
    finish = await call.services.invoke(call.scope, name, {"params": _table(call, "params"), "message": message})
    if finish.error:
        raise finish.error
    return finish.output


async def _plan(call: TaskInput[PlanTask]) -> Json:
    task, services = call.task, call.services
    params = {"goal": call.text("goal") or "", "tools": task.tools, "model": task.model, "review": task.review}
    return await services.linker.run_plan(services, call.scope, params)


async def _wait(call: TaskInput[WaitTask]) -> Json:
    task, signal = call.task, call.text("signal")
    if not signal:
        raise StepError("the signal's name is empty", code="bad_value")
    return await call.scope.wait_for_signal(STEP, signal, schema=task.data_schema, timeout_s=task.timeout)


async def _sleep(call: TaskInput[SleepTask]) -> None:
    try:
        duration_s = seconds(call.given["duration"])
    except ValueError as error:
        raise StepError(str(error), code="bad_value") from None
    await call.scope.sleep(STEP, duration_s)


async def _value(call: TaskInput[ValueTask]) -> Json:
    return call.given["value"]


async def _http_get(call: TaskInput[HttpGetTask]) -> Json:
    task = call.task
    return await call.services.tools.http_get(
        call.scope,
        STEP,
        call.given["url"],
        headers=call.given["headers"],
        trusted=bool(_WRITTEN_HOST.match(task.url)),
        timeout_s=task.timeout,
        retries=task.retries,
    )


async def _email_send(call: TaskInput[EmailTask]) -> Json:
    return await call.services.tools.send_email(
        call.scope,
        STEP,
        to=call.given["to"],
        subject=call.text("subject"),
        body=call.text("body"),
        attachments=call.given["attachments"],
        timeout_s=call.task.timeout,
        retries=call.task.retries,
    )


def _table(call: TaskInput[Task], key: str) -> JsonObject:
    table = call.given[key]
    if not isinstance(table, dict):
        raise StepError(f"{key} must be a table, not {shorten(str(call.text(key)), 100)}", code="bad_value")
    return table


PERFORMERS = {
    "llm": Performer(llm, is_call=True, is_read=True),
    "image": Performer(image, is_call=True, is_read=True),
    "audio": Performer(audio, is_call=True, is_read=True),
    "decision": Performer(decision, is_call=True, is_read=True),
    "tool": Performer(_tool, is_call=True),
    "http_get": Performer(_http_get, is_call=True, is_read=True),
    "email_send": Performer(_email_send, is_call=True),
    "agent": Performer(_agent),
    "workflow": Performer(_workflow),
    "plan": Performer(_plan),
    "wait": Performer(_wait),
    "sleep": Performer(_sleep),
    "value": Performer(_value),
}


def only_reads(services: Services, task: Task) -> bool:
    if isinstance(task, ToolTask):
        return services.tools.describe(task.tool).effect == "read"
    return PERFORMERS[task.type].is_read
