"""The performers: one function for each task type, which does that type's work. `PERFORMERS` lists them all."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from hames import children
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
    KnowledgeTask,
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
from hames.services import ChildOptions, Services

T = TypeVar("T", bound=Task, covariant=True)

STEP = ":call"  # A ":part" of its task, so that errors and waits show the task's own path.
_TONES = ["positive", "neutral", "negative"]
_TONE_SCHEMA = {"type": "object", "properties": {"tone": {"enum": _TONES}}, "required": ["tone"]}
# Matches a URL whose host ends before any template begins, so that data cannot influence the host.
_WRITTEN_HOST = re.compile(r"https?://[^/?#{]+([/?#]|\Z)", re.IGNORECASE)


@dataclass(slots=True)
class TaskInput(Generic[T]):
    services: Services
    scope: Scope
    graph: Graph
    task: T
    given: JsonObject  # The task's `inputs` after rendering. They are never rendered again.
    item: Json = None  # The element of `for_each` that this call is for.

    def text(self, key: str) -> str | None:
        return None if getattr(self.task, key) is None else as_text(self.given[key])

    def table(self, key: str) -> JsonObject:
        table = self.given[key]
        if not isinstance(table, dict):
            raise StepError(f"{key} must be a table, not {shorten(str(self.text(key)), 100)}", code="bad_value")
        return table


async def _llm(call: TaskInput[LlmTask]) -> Json:
    return await _ask(call, call.text("system"), call.task.output_schema)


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


async def _image(call: TaskInput[ImageTask]) -> Json:
    given = call.given["image"]
    files = given if isinstance(given, list) else [given]
    if not (files and all(map(is_file, files))):
        message = f"image must be a file or a list of files, not {shorten(str(call.text('image')), 100)}"
        raise StepError(message, code="bad_value")
    # Label every file as a picture, so that the model layer either reads it as a picture or refuses it.
    files = [file if is_picture(file) else file | {"content_type": "image/*"} for file in files]
    return await _ask(call, call.text("system"), call.task.output_schema, files)


async def _decision(call: TaskInput[DecisionTask]) -> Json:
    task = call.task
    options = list(dict.fromkeys(task.options or ()))
    most = min(task.max or len(options), len(options))
    if task.next_steps is None:
        system = "\n\n".join(filter(None, (call.text("system"), _menu(call, options, most))))
        choice = {"type": "array", "items": {"type": "string", "enum": options}, "minItems": task.min, "maxItems": most}
        schema = {"type": "object", "properties": {"next_steps": choice}, "required": ["next_steps"]}
        steps = (await _ask(call, system, schema))["next_steps"]
    else:
        steps = call.given["next_steps"]
    chosen = _read_steps(steps, options)
    if not task.min <= len(chosen) <= most:
        raise StepError(f"it chose {chosen}, and must choose {_bounds(task.min, most)}", code="bad_decision")
    return {"next_steps": chosen}


def _menu(call: TaskInput[DecisionTask], options: list[str], most: int) -> str:
    lines = [f"- {name}: {call.graph.nodes[name].task.description}".removesuffix(": ") for name in options]
    return "\n".join([f"Choose {_bounds(call.task.min, most)} of these as next_steps:", *lines])


def _bounds(least: int, most: int) -> str:
    return f"exactly {most}" if least == most else f"{least} to {most}"


def _read_steps(steps: Json, options: list[str]) -> list[str]:
    """A template may give one name in place of a list, and null or blank text for none."""
    listed = steps if isinstance(steps, list) else [steps]
    names = [step.strip() if isinstance(step, str) else step for step in listed]
    names = [name for name in names if name not in (None, "")]
    for name in names:
        if name not in options:
            message = f"{shorten(str(name), 100)!r} is not one of its options, which are {', '.join(options)}"
            raise StepError(message, code="bad_decision")
    return list(dict.fromkeys(names))


async def _audio(call: TaskInput[AudioTask]) -> Json:
    task, media = call.task, call.services.media
    options: JsonObject = {"model": task.model, "timeout_s": task.timeout, "retries": task.retries}
    if task.text is not None:
        return await media.speak(call.scope, STEP, call.text("text") or "", voice=_option(call, "voice"), **options)
    if not is_file(recording := call.given["audio"]):
        raise StepError(f"audio must be a file, not {shorten(str(call.text('audio')), 100)}", code="bad_value")
    transcript = await media.transcribe(call.scope, STEP, recording, language=_option(call, "language"), **options)
    return transcript | {"tone": await _tone(call, transcript["text"])} if task.tone else transcript


def _option(call: TaskInput[AudioTask], key: str) -> str | None:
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


async def _tool(call: TaskInput[ToolTask]) -> Json:
    task, tools, args = call.task, call.services.tools, call.table("args")
    result = await tools.call(call.scope, STEP, task.tool, args, timeout_s=task.timeout, retries=task.retries)
    return result.output


async def _invoke(call: TaskInput[AgentTask | WorkflowTask]) -> Json:
    task = call.task
    name, message = (task.agent, call.text("message")) if isinstance(task, AgentTask) else (task.workflow, None)
    if task.child or task.detach:
        request = {"name": name, "params": call.table("params")} | ({} if message is None else {"message": message})
        options = ChildOptions(detach=task.detach)
        child = await children.start(call.services, call.scope, ":start", name, request, options)
        return {"id": child["id"]} if task.detach else await children.result(call.scope, STEP, child)
    finish = await call.services.invoke(call.scope, name, {"params": call.table("params"), "message": message})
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
    item = None if call.item is None else shorten(as_text(call.item), 300)
    return await call.scope.wait_for_signal(STEP, signal, schema=task.data_schema, timeout_s=task.timeout, item=item)


async def _sleep(call: TaskInput[SleepTask]) -> None:
    try:
        duration_s = seconds(call.given["duration"])
    except ValueError as error:
        raise StepError(str(error), code="bad_value") from None
    await call.scope.sleep(STEP, duration_s)


async def _value(call: TaskInput[ValueTask]) -> Json:
    return call.given["value"]


async def _knowledge(call: TaskInput[KnowledgeTask]) -> Json:
    from hames.retrieval.knowledge import search_step  # Most processes read no documents.

    task, retrieval, query = call.task, call.services.retrieval, call.text("query") or ""
    return await search_step(
        retrieval, call.scope, STEP, task.knowledge, query, task.limit, timeout_s=task.timeout, retries=task.retries
    )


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


class Performer(NamedTuple):
    perform: Callable[[TaskInput[Any]], Awaitable[Json]]
    is_call: bool = False  # It makes one call, and applies the task's `timeout` and `retries` to that call.
    is_read: bool = False  # It changes nothing, so it may run again if its result fails the task's `assert`.


PERFORMERS = {
    "llm": Performer(_llm, is_call=True, is_read=True),
    "image": Performer(_image, is_call=True, is_read=True),
    "audio": Performer(_audio, is_call=True, is_read=True),
    "decision": Performer(_decision, is_call=True, is_read=True),
    "tool": Performer(_tool, is_call=True),
    "http_get": Performer(_http_get, is_call=True, is_read=True),
    "knowledge": Performer(_knowledge, is_call=True, is_read=True),
    "email_send": Performer(_email_send, is_call=True),
    "agent": Performer(_invoke),
    "workflow": Performer(_invoke),
    "plan": Performer(_plan),
    "wait": Performer(_wait),
    "sleep": Performer(_sleep),
    "value": Performer(_value),
}


def only_reads(services: Services, task: Task) -> bool:
    if isinstance(task, ToolTask):
        return services.tools.describe(task.tool).effect == "read"
    return PERFORMERS[task.type].is_read
