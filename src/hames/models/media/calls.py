"""Transcription, speech and embedding calls, which use the same pipeline as chat, and the parsing of their replies."""

import asyncio
import base64
import json
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from hames.definitions.models import ModelSpec
from hames.embedded.job import DEFAULTS, VOICE_NAME, Work
from hames.errors import ModelError, StepError
from hames.journal.secrets import shorten
from hames.journal.values import File, JsonObject, is_file
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.kernel.view import RunView
from hames.models import spending
from hames.models.failures import MALFORMED, failure
from hames.models.media.files import check_recording, fit_picture
from hames.models.pipeline import EndpointCall, ModelPipeline, RoutedCall
from hames.models.tokens import FILE_TOKENS, estimate

T = TypeVar("T")

MAX_SPOKEN_CHARS = 20_000
INPUTS_PER_REQUEST = 64
EMBEDDING_PICTURE_EDGE = 1024
HOSTED_VOICE = "alloy"
_PATHS = {"transcription": "/audio/transcriptions", "speech": "/audio/speech", "embedding": "/embeddings"}
# Formats by their first bytes. A server that cannot produce WAV sends another format, and often mislabels it.
_SOUNDS = {
    b"RIFF": ("wav", "audio/wav"),
    b"OggS": ("ogg", "audio/ogg"),
    b"fLaC": ("flac", "audio/flac"),
    b"ID3": ("mp3", "audio/mpeg"),
    b"\xff": ("mp3", "audio/mpeg"),
}


class MediaModels:
    def __init__(self, pipeline: ModelPipeline) -> None:
        self._pipeline = pipeline

    async def transcribe(
        self,
        scope: Scope,
        name: str,
        audio: JsonObject,
        *,
        model: str | None = None,
        language: str | None = None,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> JsonObject:
        """Run a step that returns {text, language, duration, segments}."""

        async def execute(attempt: Attempt) -> JsonObject:
            recording = await asyncio.to_thread(check_recording, await scope.run.read_file(audio))
            fields = {"file": recording.file, "response_format": "verbose_json"}
            fields |= {"language": language} if language else {}
            call = self._call(attempt, "transcription", model, timeout_s, retries)
            return await self._post(call, fields, read_transcript) | {"duration": recording.duration_s}

        request = {"model": model, "audio": audio, "language": language}
        return await self._step(scope, name, "transcription", request, execute)

    async def speak(
        self,
        scope: Scope,
        name: str,
        text: str,
        *,
        model: str | None = None,
        voice: str | None = None,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> JsonObject:
        """Run a step that returns the spoken text as a file."""

        async def execute(attempt: Attempt) -> File:
            if not re.search(r"\w", text):
                raise StepError("there are no words to speak", code="bad_value")
            if len(text) > MAX_SPOKEN_CHARS:
                message = f"the text has {len(text):,} characters; up to {MAX_SPOKEN_CHARS:,} are spoken at once"
                raise StepError(message, code="bad_value")
            fields = {"input": text, "voice": voice or HOSTED_VOICE, "response_format": "wav"}
            return await self._post(self._call(attempt, "speech", model, timeout_s, retries), fields, read_speech)

        return await self._step(scope, name, "speech", {"model": model, "text": text, "voice": voice}, execute)

    async def embed(
        self, attempt: Attempt, items: Sequence[str] | Sequence[JsonObject], model: str | None = None
    ) -> list[list[float]]:
        """Return a unit vector for each text or picture. Call this inside a step."""
        work: Work = "image embedding" if any(map(is_file, items)) else "text embedding"
        inputs = [item if isinstance(item, str) else await _as_input(attempt.run, item) for item in items]

        async def embed_all(call: EndpointCall) -> list[list[float]]:
            endpoint, vectors = call.endpoint, []
            await endpoint.look_up_price()
            for start in range(0, len(inputs), INPUTS_PER_REQUEST):
                batch = inputs[start : start + INPUTS_PER_REQUEST]
                async with spending.reserved_for_input(attempt.budget, endpoint, _billed_tokens(endpoint.spec, batch)):
                    found, tokens = await self._ask(work, {"input": batch}, partial(read_vectors, len(batch)), call)
                    attempt.charge(spending.priced(endpoint, tokens, 0))
                vectors += found
            return vectors

        return await self._pipeline.perform(self._call(attempt, work, model, timeout_s=None, retries=None), embed_all)

    async def _step(
        self, scope: Scope, name: str, work: Work, request: JsonObject, execute: Callable[[Attempt], Awaitable[object]]
    ) -> JsonObject:
        slot = self._pipeline.router.slot(scope, self._pipeline.route(request["model"], work), work)
        output: JsonObject = await scope.step(name, Step(work, request, execute, slot=slot, error_class=ModelError))
        return output

    def _call(
        self, attempt: Attempt, work: Work, model: str | None, timeout_s: float | None, retries: int | None
    ) -> RoutedCall:
        return RoutedCall(attempt, work, self._pipeline.route(model, work), timeout_s, retries)

    async def _post(self, call: RoutedCall, fields: JsonObject, read: Callable[[bytes], T]) -> T:
        return await self._pipeline.perform(call, partial(self._ask, call.work, fields, read))

    async def _ask(self, work: Work, fields: JsonObject, read: Callable[[bytes], T], call: EndpointCall) -> T:
        from hames.models.media.client import post  # Importing aiohttp would slow every command down.

        endpoint, attempt = call.endpoint, call.attempt
        if endpoint.spec.provider not in ("openai", "openai-responses", "local"):
            message = f'{endpoint.spec.provider} offers no {work}; name an entry with provider "openai" or "local"'
            raise ModelError(message, code="bad_request")
        spec = _with_voice(endpoint.spec, fields)
        body = {"model": spec.model} | fields

        async def send() -> T:
            url = await self._pipeline.router.embedded_url(spec, work)
            return await call.paced(partial(exchange, url))

        async def exchange(url: str | None) -> T:
            reply = await call.timed(post(spec, url, _PATHS[DEFAULTS[work][0]], body, attempt.run.clock))
            try:
                return read(reply)
            except MALFORMED:
                excerpt = shorten(reply.decode(errors="replace"), 200)
                raise failure("bad_reply", f"the reply is no {work}: {excerpt!r}") from None

        def simplify(error: ModelError) -> bool:
            """Fall back to plain JSON, because some models cannot return segments."""
            if body.get("response_format") != "verbose_json" or not re.search("_format|verbose", error.message):
                return False
            body["response_format"] = "json"
            return True

        await call.admit()
        attempt.detail |= {"entry": endpoint.name, "provider": spec.provider, "model": spec.model}
        try:
            return await call.retrying(send, simplify, attempt.note_retry)
        except ModelError as error:  # Raise it as not retryable, so that the enclosing step does not retry too.
            raise ModelError(error.message, code=error.code, details=error.details) from None


def _with_voice(spec: ModelSpec, fields: JsonObject) -> ModelSpec:
    """Piper treats each voice as a model. A voice may come from run data, so it must not name a file or repository."""
    if spec.provider != "local" or fields.get("voice", HOSTED_VOICE) == HOSTED_VOICE:
        return spec
    if not VOICE_NAME.fullmatch(fields["voice"]):
        message = f"{shorten(fields['voice'], 100)!r} is not a Piper voice, which has a name such as en_GB-cori-high"
        raise ModelError(message, code="bad_request")
    return spec.model_copy(update={"model": fields["voice"]})


def _billed_tokens(spec: ModelSpec, inputs: Sequence[str | JsonObject]) -> int:
    if spec.provider == "local":  # The embedded server reports no usage.
        return 0
    return sum(estimate(each) if isinstance(each, str) else FILE_TOKENS for each in inputs)


async def _as_input(run: RunView, file: JsonObject) -> JsonObject:
    picture = await asyncio.to_thread(fit_picture, await run.read_file(file), EMBEDDING_PICTURE_EDGE)
    return {"image": f"data:{picture.content_type};base64,{base64.b64encode(picture.data).decode()}"}


def read_transcript(body: bytes) -> JsonObject:
    reply = json.loads(body)
    segments = [
        {"start": round(each["start"], 2), "end": round(each["end"], 2), "text": each["text"].strip()}
        for each in reply.get("segments") or ()
    ]
    return {"text": reply["text"].strip(), "language": reply.get("language"), "segments": segments}


def read_speech(body: bytes) -> File:
    for magic, (extension, content_type) in _SOUNDS.items():
        if body.startswith(magic):
            return File(body, f"speech.{extension}", content_type)
    raise ValueError("not a recording")


def read_vectors(count: int, body: bytes) -> tuple[list[list[float]], int]:
    """Return unit vectors in input order, and the number of tokens that the server counted."""
    reply = json.loads(body)
    rows = sorted(reply["data"], key=lambda row: row.get("index", 0))
    if len(rows) != count:
        raise ValueError("not one vector for each input")
    return [_unit(row["embedding"]) for row in rows], int((reply.get("usage") or {}).get("prompt_tokens") or 0)


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return [round(value / length, 6) for value in vector]
