"""The tasks that ask a model: `llm`, `image`, and `decision` unless a template decides."""

from collections.abc import Sequence

from hames.definitions.workflows_tasks import DecisionTask, ImageTask, LlmTask, PromptedTask
from hames.errors import StepError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, is_file
from hames.models.media.attachments import is_picture
from hames.workflows.call import STEP, Call


async def llm(call: Call[LlmTask]) -> Json:
    return await _ask(call, call.text("system"), call.task.output_schema)


async def image(call: Call[ImageTask]) -> Json:
    given = call.given["image"]
    files = given if isinstance(given, list) else [given]
    if not (files and all(map(is_file, files))):
        message = f"image must be a file or a list of files, not {shorten(str(call.text('image')), 100)}"
        raise StepError(message, code="bad_value")
    # Whatever a file is labelled, the model layer then reads it as a picture or refuses it.
    files = [file if is_picture(file) else file | {"content_type": "image/*"} for file in files]
    return await _ask(call, call.text("system"), call.task.output_schema, files)


async def decision(call: Call[DecisionTask]) -> Json:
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


async def _ask(call: Call[PromptedTask], system: str | None, schema: Json, files: Sequence[JsonObject] = ()) -> Json:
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


def _menu(call: Call[DecisionTask], options: list[str], most: int) -> str:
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
