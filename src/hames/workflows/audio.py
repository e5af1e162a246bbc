"""The `audio` task: it transcribes a recording, or speaks a text."""

from hames.definitions.workflows_tasks import AudioTask
from hames.errors import StepError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, is_file
from hames.workflows.call import STEP, Call

_TONES = ["positive", "neutral", "negative"]
_TONE_SCHEMA = {"type": "object", "properties": {"tone": {"enum": _TONES}}, "required": ["tone"]}


async def audio(call: Call[AudioTask]) -> Json:
    task, media = call.task, call.services.models.media
    options: JsonObject = {"model": task.model, "timeout_s": task.timeout, "retries": task.retries}
    if task.text is not None:
        return await media.speak(call.scope, STEP, call.text("text") or "", voice=_given(call, "voice"), **options)
    if not is_file(recording := call.given["audio"]):
        raise StepError(f"audio must be a file, not {shorten(str(call.text('audio')), 100)}", code="bad_value")
    transcript = await media.transcribe(call.scope, STEP, recording, language=_given(call, "language"), **options)
    return transcript | {"tone": await _tone(call, transcript["text"])} if task.tone else transcript


def _given(call: Call[AudioTask], key: str) -> str | None:
    """A template that gives null leaves the choice to the model."""
    return None if call.given[key] is None else call.text(key)


async def _tone(call: Call[AudioTask], words: str) -> JsonObject | None:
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
