"""Transcription, speech and embeddings. They share each entry's breaker, rate limits and fallbacks with chat calls."""

import asyncio
import base64
import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from hames.definitions.models import ModelSpec
from hames.errors import ModelError, StepError
from hames.journal.secrets import shorten
from hames.journal.values import File, JsonObject, is_file
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step, back_off
from hames.models import spending
from hames.models.entry import Entry
from hames.models.failures import MALFORMED, failure, is_worth_retrying
from hames.models.fallbacks import first_answer
from hames.models.local import LocalModels
from hames.models.local.defaults import DEFAULTS, Work
from hames.models.local.job import VOICE_NAME
from hames.models.media import replies
from hames.models.media.pictures import fit_picture
from hames.models.media.sounds import check_recording
from hames.models.tokens import FILE_TOKENS, estimate

T = TypeVar("T")

MAX_SPOKEN_CHARS = 20_000
INPUTS_PER_REQUEST = 64
EMBEDDING_PICTURE_EDGE = 1024
HOSTED_VOICE = "alloy"
_PATHS = {"transcription": "/audio/transcriptions", "speech": "/audio/speech", "embedding": "/embeddings"}


@dataclass(frozen=True, slots=True)
class _Order(Generic[T]):
    work: Work
    fields: JsonObject
    read: Callable[[bytes], T]
    timeout_s: float | None = None
    retries: int | None = None


class MediaModels:
    """`chain` gives an entry and its fallbacks for a kind of work. It is given None where no entry was named."""

    def __init__(self, chain: Callable[[str | None, Work], list[Entry]], local: LocalModels, folder: Path) -> None:
        self._chain = chain
        self._local = local
        self._folder = folder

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
        """A step that gives {text, language, duration, segments}."""

        async def execute(attempt: Attempt) -> JsonObject:
            recording = await asyncio.to_thread(check_recording, await scope.read_file(audio))
            fields = {"file": recording.file, "response_format": "verbose_json"}
            fields |= {"language": language} if language else {}
            order = _Order("transcription", fields, replies.read_transcript, timeout_s, retries)
            return await self._through(attempt, model, order) | {"duration": recording.duration_s}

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
        """A step that gives a file."""

        async def execute(attempt: Attempt) -> File:
            if not re.search(r"\w", text):
                raise StepError("there are no words to speak", code="bad_value")
            if len(text) > MAX_SPOKEN_CHARS:
                message = f"the text has {len(text):,} characters; up to {MAX_SPOKEN_CHARS:,} are spoken at once"
                raise StepError(message, code="bad_value")
            fields = {"input": text, "voice": voice or HOSTED_VOICE, "response_format": "wav"}
            return await self._through(
                attempt, model, _Order("speech", fields, replies.read_speech, timeout_s, retries)
            )

        return await self._step(scope, name, "speech", {"model": model, "text": text, "voice": voice}, execute)

    async def embed(
        self, attempt: Attempt, items: Sequence[str] | Sequence[JsonObject], model: str | None = None
    ) -> list[list[float]]:
        """A unit vector for each text, or for each picture. It is for the inside of a step."""
        work: Work = "image embedding" if any(map(is_file, items)) else "text embedding"
        inputs = [item if isinstance(item, str) else await _as_input(attempt.scope, item) for item in items]
        vectors: list[list[float]] = []
        # No fallbacks, since the vectors of two models cannot be compared.
        entry = self._chain(model, work)[0]
        await entry.look_up_price()
        for start in range(0, len(inputs), INPUTS_PER_REQUEST):
            batch = inputs[start : start + INPUTS_PER_REQUEST]
            order = _Order(work, {"input": batch}, functools.partial(replies.read_vectors, len(batch)))
            async with spending.reserved_for_input(attempt.scope.budget, entry, _billed_tokens(entry.spec, batch)):
                found, tokens = await self._ask(attempt, order, entry, has_fallback=False)
                attempt.charge(spending.priced(entry, tokens, 0))
            vectors += found
        return vectors

    async def _step(
        self, scope: Scope, name: str, work: Work, request: JsonObject, execute: Callable[[Attempt], Awaitable[object]]
    ) -> JsonObject:
        slot = self._local.slot(scope, self._chain(request["model"], work)[0].spec)
        output: JsonObject = await scope.step(name, Step(work, request, execute, slot=slot, error_class=ModelError))
        return output

    async def _through(self, attempt: Attempt, model: str | None, order: _Order[T]) -> T:
        return await first_answer(attempt, self._chain(model, order.work), functools.partial(self._ask, attempt, order))

    async def _ask(self, attempt: Attempt, order: _Order[T], entry: Entry, has_fallback: bool) -> T:
        if entry.spec.provider not in ("openai", "openai-responses", "local"):
            message = f'{entry.spec.provider} offers no {order.work}; name an entry with provider "openai" or "local"'
            raise ModelError(message, code="bad_request")
        timeout_s = order.timeout_s or entry.spec.timeout
        await entry.breaker.admit(timeout_s, has_fallback=has_fallback)
        fields, failures = order.fields, 0
        retries = entry.spec.retries if order.retries is None else order.retries
        while True:
            try:
                result = await self._send(attempt, entry, order, fields, timeout_s)
            except ModelError as error:
                await entry.breaker.note_failure(entry.masked(error), timeout_s)
                if fields.get("response_format") == "verbose_json" and re.search("_format|verbose", error.message):
                    fields = fields | {"response_format": "json"}  # some models give no segments
                    continue
                failures += 1
                await entry.pause_if_throttled(error, failures)
                if failures > retries or not is_worth_retrying(error):
                    raise ModelError(error.message, code=error.code, details=error.details) from None
                attempt.number += 1
                await back_off(attempt, error)
            else:
                await entry.breaker.note_answer()
                return result

    async def _send(self, attempt: Attempt, entry: Entry, order: _Order[T], fields: JsonObject, timeout_s: float) -> T:
        from hames.models.media.client import post  # aiohttp would slow every command down

        spec, service, clock = _with_voice(entry.spec, fields), DEFAULTS[order.work][0], attempt.scope.run.clock
        attempt.detail |= {"entry": entry.name, "provider": spec.provider, "model": spec.model}
        url = await self._local.endpoint(spec, self._folder, service) if spec.provider == "local" else None
        if entry.limiter:
            await entry.limiter.admit(0)
        try:
            async with entry.slot_for(attempt.scope.run.record.tenant), clock.timeout(timeout_s):
                body = await post(spec, url, _PATHS[service], {"model": spec.model} | fields, clock)
        except TimeoutError:
            raise failure("timeout", f"no reply within {timeout_s:g} s") from None
        try:
            return order.read(body)
        except MALFORMED:
            raise failure(
                "bad_reply", f"the reply is no {order.work}: {shorten(body.decode(errors='replace'), 200)!r}"
            ) from None


def _with_voice(spec: ModelSpec, fields: JsonObject) -> ModelSpec:
    """To Piper each voice is a model. A voice may come from data, so it can name no file or repository."""
    if spec.provider != "local" or fields.get("voice", HOSTED_VOICE) == HOSTED_VOICE:
        return spec
    if not VOICE_NAME.fullmatch(fields["voice"]):
        message = f"{shorten(fields['voice'], 100)!r} is not a Piper voice, which has a name such as en_GB-cori-high"
        raise ModelError(message, code="bad_request")
    return spec.model_copy(update={"model": fields["voice"]})


def _billed_tokens(spec: ModelSpec, inputs: Sequence[str | JsonObject]) -> int:
    if spec.provider == "local":  # it reports no usage
        return 0
    return sum(estimate(each) if isinstance(each, str) else FILE_TOKENS for each in inputs)


async def _as_input(scope: Scope, file: JsonObject) -> JsonObject:
    picture = await asyncio.to_thread(fit_picture, await scope.read_file(file), EMBEDDING_PICTURE_EDGE)
    return {"image": f"data:{picture.content_type};base64,{base64.b64encode(picture.data).decode()}"}
