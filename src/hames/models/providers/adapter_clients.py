"""Opens each provider's SDK client with the SDK's retries off, and records its HTTP traffic on the current request."""

import contextvars
import json
import os
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from pydantic_ai.models import Model

from hames.definitions.models import ModelSpec
from hames.models.failures import failure
from hames.models.provider import CONNECT_TIMEOUT_S, Request

BEDROCK_CONNECTIONS = 256  # How many are kept for reuse. More are opened as needed.
UNLIMITED_S = 86_400  # Effectively no limit, so that the call's own timeout applies.

current_request: contextvars.ContextVar[Request] = contextvars.ContextVar("model_request")

_KEY_VARIABLES = {
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "openai-responses": ("OPENAI_API_KEY",),
}


def open_http() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(UNLIMITED_S, connect=CONNECT_TIMEOUT_S),
        limits=httpx2.Limits(max_connections=None),
        event_hooks={"request": [_note_request], "response": [_note_response]},
    )


def open_model(spec: ModelSpec, http: httpx2.AsyncClient) -> Model:
    if spec.provider == "bedrock":
        return _bedrock(spec)
    return {"anthropic": _anthropic, "google": _google}.get(spec.provider, _responses)(spec, _key(spec), http)


def _key(spec: ModelSpec) -> str:
    """A key from the environment is sent only to its vendor, never to a custom base_url."""
    if spec.api_key or spec.base_url:
        return spec.api_key or "no-api-key"
    variables = _KEY_VARIABLES[spec.provider]
    if key := next(filter(None, map(os.environ.get, variables)), None):
        return key
    raise failure("bad_key", f"it has no key, and {variables[0]} is not set")


def _anthropic(spec: ModelSpec, key: str, http: httpx2.AsyncClient) -> Model:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    base_url = spec.base_url and spec.base_url.rstrip("/").removesuffix("/v1")  # The SDK adds "/v1".
    client = AsyncAnthropic(api_key=key, base_url=base_url, http_client=http, max_retries=0, timeout=http.timeout)
    return AnthropicModel(spec.model, provider=AnthropicProvider(anthropic_client=client))


def _google(spec: ModelSpec, key: str, http: httpx2.AsyncClient) -> Model:
    from google.genai.types import HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    base_url = spec.base_url and spec.base_url.rstrip("/").removesuffix("/v1beta")
    no_retries = HttpRetryOptions(attempts=1)
    provider = GoogleProvider(api_key=key, base_url=base_url, http_client=http, retry_options=no_retries)
    return GoogleModel(spec.model, provider=provider)


def _responses(spec: ModelSpec, key: str, http: httpx2.AsyncClient) -> Model:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(api_key=key, base_url=spec.base_url, http_client=http, max_retries=0, timeout=http.timeout)
    return OpenAIResponsesModel(spec.model, provider=OpenAIProvider(openai_client=client))


def _bedrock(spec: ModelSpec) -> Model:
    """With an api_key, AWS credentials are not looked up. Without one, boto3 uses its usual credential chain."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    def before_send(request: Any, **_: Any) -> None:
        if spec.api_key:
            request.headers["Authorization"] = f"Bearer {spec.api_key}"
        _note_sent(request.url, request.body)

    def before_parse(response_dict: dict[str, Any], **_: Any) -> None:
        request, body = current_request.get(), response_dict["body"]
        request.status = response_dict["status_code"]
        if isinstance(body, bytes):
            request.raw_reply = body.decode("utf-8", "replace")
        else:
            request.ignored_stream = "json" in response_dict["headers"].get("Content-Type", "")

    config = Config(
        retries={"total_max_attempts": 1},
        connect_timeout=CONNECT_TIMEOUT_S,
        read_timeout=spec.timeout,
        max_pool_connections=BEDROCK_CONNECTIONS,
        signature_version=UNSIGNED if spec.api_key else None,
    )
    try:
        session = boto3.Session(region_name=spec.region)
        client = session.client("bedrock-runtime", endpoint_url=spec.base_url, config=config)
    except BotoCoreError as error:
        raise failure("bad_request", f"cannot open a Bedrock client: {error}") from None
    client.meta.events.register("before-send", before_send)
    client.meta.events.register("before-parse", before_parse)
    return BedrockConverseModel(spec.model, provider=BedrockProvider(bedrock_client=client))


def _note_sent(url: str, body: bytes) -> None:
    request = current_request.get()
    request.url, request.body = url.partition("?")[0], json.loads(body)


async def _note_request(sent: httpx2.Request) -> None:
    _note_sent(str(sent.url), await sent.aread())


async def _note_response(response: httpx2.Response) -> None:
    request = current_request.get()
    request.status = response.status_code
    if response.is_error or "json" in response.headers.get("Content-Type", ""):
        request.raw_reply = (await response.aread()).decode("utf-8", "replace")
        request.ignored_stream = response.is_success and request.live is not None
    elif isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _WatchedStream(response.stream, request)


class _WatchedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, request: Request) -> None:
        self._stream = stream
        self._request = request

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if self._request.on_traffic:
                self._request.on_traffic()
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
