"""The provider for Anthropic, Gemini, OpenAI Responses and Bedrock, built on pydantic-ai's direct API."""

import asyncio
import contextlib
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from hames.clock import Clock, Timer
from hames.definitions.models import ModelSpec
from hames.errors import ModelError
from hames.extras import needs_extra
from hames.journal.secrets import shorten
from hames.journal.values import JsonObject
from hames.models.failures import MAX_QUOTED_CHARS, failure, refusal
from hames.models.live import LiveOutput
from hames.models.outputs import json_text
from hames.models.provider import Completion, Request, extra_fields

if TYPE_CHECKING:
    import httpx2
    from pydantic_ai.messages import ModelResponse
    from pydantic_ai.models import Model, StreamedResponse
    from pydantic_ai.settings import ModelSettings

CLAUDE_MAX_TOKENS = 16_384  # Anthropic requires a limit, and requires streaming if it is much higher.
MIN_THINKING_TOKENS = 1024


class Adapter:
    def __init__(self, spec: ModelSpec, clock: Clock, model: "Model | None" = None) -> None:
        """`model` is a user's own pydantic-ai model. Without one, `spec` says which to open."""
        self._is_given = model is not None
        self._spec = spec
        self._clock = clock
        self._opening = asyncio.Lock()
        self._http: httpx2.AsyncClient | None = None
        self._model = model

    async def prepare(self) -> None:
        async with self._opening:
            if self._model is None:
                await asyncio.to_thread(self._open)  # The SDKs take seconds to import.

    async def complete(self, request: Request) -> Completion:
        from hames.models.providers.adapter_clients import current_request
        from hames.models.providers.adapter_messages import billed_in_raw_reply, to_completion

        token = current_request.set(request)
        try:
            with _room_for_a_thread() if self._spec.provider == "bedrock" else contextlib.nullcontext():
                return to_completion(await self._exchange(request), request)
        except ModelError:
            raise
        except Exception as error:  # Each SDK raises its own errors for a reply that it cannot read.
            # This is how a pydantic-ai model says that it cannot stream. The request is then made without a stream.
            if self._is_given and request.live and isinstance(error, NotImplementedError | AssertionError):
                request.ignored_stream = True
            request.received = request.received or billed_in_raw_reply(request)
            raise self._failure(error, request) from None
        finally:
            current_request.reset(token)

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()

    def _open(self) -> None:
        with needs_extra("providers", f"The provider {self._spec.provider!r}"):
            importlib.import_module("hames.models.providers.adapter_messages")
            from hames.models.providers.adapter_clients import open_http, open_model

            self._http = self._http or open_http()
            self._model = open_model(self._spec, self._http)

    async def _exchange(self, request: Request) -> "ModelResponse":
        from pydantic_ai import direct

        from hames.models.providers.adapter_messages import billed_part, dump, to_messages, to_parameters

        assert self._model
        arguments: dict[str, Any] = {
            "model": self._model,
            "messages": to_messages(request),
            "model_settings": self._settings(request),
            "model_request_parameters": to_parameters(request),
            "instrument": False,
        }
        if request.live is None:
            response = await direct.model_request(**arguments)
            request.received = billed_part(response)
            return response
        async with direct.model_request_stream(**arguments) as stream:
            try:
                await self._follow(stream, request, request.live)
            finally:
                response = stream.get()
                request.received = billed_part(response)
                request.raw_reply = request.raw_reply or json_text(dump(response))
        has_ended = (
            response.finish_reason
            or response.state == "suspended"
            or (response.provider_details or {}).get("finish_reason")
        )
        if not (has_ended or self._is_given):  # A user's own model need not say why it stopped.
            raise failure("stream_broken", "the stream ended before the reply did")
        return response

    async def _follow(self, stream: "StreamedResponse", request: Request, live: LiveOutput) -> None:
        from hames.models.providers.adapter_messages import show

        names, stall_s = dict[int, str](), self._spec.stall_timeout
        try:
            async with asyncio.timeout(None) as limit:
                with contextlib.closing(_StallWatch(self._clock, stall_s, limit)) as watch:
                    request.on_traffic = watch.note_traffic
                    async for event in stream:
                        watch.restart()
                        show(event, live, names)
        except TimeoutError:
            raise failure("stream_stalled", f"the stream was silent for {stall_s:g} s") from None

    def _settings(self, request: Request) -> "ModelSettings":
        spec, quirks = self._spec, request.dialect.quirks
        default_max_tokens = CLAUDE_MAX_TOKENS + spec.thinking_tokens if "max_tokens_required" in quirks else None
        max_tokens = request.max_tokens or default_max_tokens
        extra = _with_thinking_within(max_tokens, spec)
        thinks = isinstance(extra.get("thinking"), dict) and extra["thinking"].get("type") in ("enabled", "adaptive")
        extra_key = "bedrock_additional_model_requests_fields" if spec.provider == "bedrock" else "extra_body"
        settings = {
            "max_tokens": max_tokens,
            # Claude refuses any other temperature than its default while it thinks.
            "temperature": None if thinks or "fixed_temperature" in quirks else request.temperature,
            "extra_headers": spec.headers | {"X-Request-Id": request.id},
            extra_key: extra or None,
        }
        is_conversation = bool(request.tools) or len(request.messages) > 2
        if "explicit_cache" in quirks and (is_conversation if spec.cache is None else spec.cache):
            parts = ("tool_definitions", "instructions", "messages")
            settings |= {f"{spec.provider}_cache_{part}": True for part in parts}
        return cast("ModelSettings", {name: value for name, value in settings.items() if value is not None})

    def _failure(self, error: Exception, request: Request) -> ModelError:
        from pydantic_ai import exceptions as ai

        if isinstance(error, ai.ModelHTTPError):
            status = error.status_code if error.status_code >= 300 else None
            body = request.raw_reply if (request.status or 0) >= 300 else error.body
            return refusal(status, body or error.body, error.headers, self._clock.now())
        if isinstance(error, ai.ContentFilterError):
            return failure("content_filter", error.message)
        if isinstance(error, ai.ModelConnectionError):
            return failure("unreachable" if request.status is None else "stream_broken", error.message)
        if isinstance(error, ai.ModelAuthenticationError):
            return failure("bad_key", error.message)
        if isinstance(error, ai.ModelAPIError) and error.in_stream:
            return refusal(None, error.body or error.message)
        code = "bad_request" if request.body is None else "stream_broken" if request.live else "bad_reply"
        return failure(code, shorten(f"{type(error).__name__}: {error}", MAX_QUOTED_CHARS))


class _StallWatch:
    """Trips `limit` when a stream has been silent for too long. A model may be slow to start, so it starts idle."""

    def __init__(self, clock: Clock, stall_s: float, limit: asyncio.Timeout) -> None:
        self._clock = clock
        self._stall_s = stall_s
        self._limit = limit
        self._timer: Timer | None = None

    def restart(self) -> None:
        self.close()
        self._timer = self._clock.call_later(self._stall_s, lambda: self._limit.reschedule(0))

    def note_traffic(self) -> None:
        """Bytes count even if they make no event, since Claude sends only pings while it thinks."""
        if self._timer:
            self.restart()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _with_thinking_within(max_tokens: int | None, spec: ModelSpec) -> JsonObject:
    """Claude's thinking budget must be below `max_tokens`. It is cut to fit, or left out if too little is left."""
    extra = extra_fields(spec)
    if max_tokens is None or spec.thinking_tokens < max_tokens:
        return extra
    if max_tokens <= MIN_THINKING_TOKENS * 1.25:
        return {name: value for name, value in extra.items() if name != "thinking"}
    budget = max(max_tokens // 2, MIN_THINKING_TOKENS)
    return extra | {"thinking": extra["thinking"] | {"budget_tokens": budget}}


@contextlib.contextmanager
def _room_for_a_thread() -> Iterator[None]:
    """boto3 blocks, so each call takes a thread from anyio's pool of 40. The application may need those itself."""
    from anyio.to_thread import current_default_thread_limiter

    limiter = current_default_thread_limiter()
    limiter.total_tokens += 1
    try:
        yield
    finally:
        limiter.total_tokens -= 1
