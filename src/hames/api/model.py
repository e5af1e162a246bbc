"""`hames.Model`: one hardened call, with no project."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from hames.api.blocking import call_blocking
from hames.api.events import Event
from hames.api.providers import OwnProvider, Provider
from hames.api.standalone import Body, Standalone
from hames.clock import Clock
from hames.context import AskOptions, Context, Duration
from hames.definitions.keywords import from_keywords
from hames.definitions.models import ModelSpec, OnOverflow, OutputMode, ProviderName
from hames.errors import UsageError
from hames.journal.values import File, Json, JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope, refuse_in_workflow_body
from hames.models.provider import ProviderClient
from hames.services import Services

if TYPE_CHECKING:
    from pydantic_ai.models import Model as PydanticAiModel

T = TypeVar("T")


class ModelOptions(TypedDict, total=False):
    """The keys of a `[models.NAME]` entry."""

    provider: "ProviderName | Provider | PydanticAiModel"
    base_url: str | None
    api_key: str | None
    headers: Mapping[str, str]
    region: str | None  # For Bedrock.
    context_window: int | None  # In tokens.
    rpm: int | None  # The most requests a minute.
    tpm: int | None  # The most tokens a minute.
    timeout: Duration  # For each attempt.
    stall_timeout: Duration  # How long a stream may be silent.
    retries: int  # After an outage or a rate limit.
    output_retries: int  # After output that does not fit its schema.
    temperature: float | None
    max_tokens: int | None  # For each reply.
    stream: bool | None  # By default, replies are streamed only if someone may be reading along.
    output_mode: OutputMode  # How an output schema is put to the model.
    tool_calls: Literal["native", "schema"] | None
    max_image_edge: int  # Pictures are scaled down to this many pixels a side.
    cache: bool | None  # Whether Claude and Bedrock cache prompts. By default, they do in a conversation.
    price: Mapping[str, float] | None  # Dollars for a million `input`, `output`, `cached_input` and `cache_write`.
    extra_body: JsonObject  # Added to each request.
    local: Mapping[str, object]  # Options of the embedded model.


class Model:
    """Calls on one object share its connections, rate limits and breaker."""

    _stand_in: ProviderClient | None = None

    def __init__(
        self, model: str | None = None, *, fallback: "Model | None" = None, **entry: Unpack[ModelOptions]
    ) -> None:
        """`model` is the provider's name for it. `fallback` answers when this one fails."""
        if not isinstance(fallback, Model | None):
            raise UsageError("fallback must be another hames.Model")
        keys: JsonObject = {**entry} if model is None else {**entry, "model": model}
        if own := None if isinstance(keys.get("provider", ""), str) else keys.pop("provider"):
            name = getattr(own, "model_name", type(own).__name__)
            # No request goes to this URL. It keeps the breakers and limits of different providers apart.
            keys = {"model": name, "base_url": f"http://own-provider/{type(own).__qualname__}"} | keys
        self.spec = from_keywords(ModelSpec, keys, "hames.Model")
        if own:
            self.spec = self.spec.model_copy(update={"provider": "own"})
            self._stand_in = _adapted(own, self.spec)
        self.fallback = fallback
        self._standalone = Standalone({"default": self})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spec.model!r}, provider={self.spec.provider!r})"

    @overload
    async def ask(
        self,
        prompt: str,
        values: Mapping[str, Any] | None = None,
        *,
        output: None = None,
        **options: Unpack[AskOptions],
    ) -> str: ...
    @overload
    async def ask(
        self, prompt: str, values: Mapping[str, Any] | None = None, *, output: type[T], **options: Unpack[AskOptions]
    ) -> T: ...
    @overload
    async def ask(
        self, prompt: str, values: Mapping[str, Any] | None = None, *, output: object, **options: Unpack[AskOptions]
    ) -> Json: ...
    async def ask(
        self,
        prompt: str,
        values: Mapping[str, Any] | None = None,
        *,
        output: object = None,
        system: str | None = None,
        files: Sequence[File | JsonObject] = (),
        temperature: float | None = None,
        max_tokens: int | None = None,
        on_overflow: OnOverflow = "fail",
        timeout: Duration | None = None,
        retries: int | None = None,
    ) -> Any:
        """With `values`, the prompt is a template. Gives text, or an `output`: a type, or a JSON Schema."""
        refuse_in_workflow_body("model.ask", "ctx.llm")
        options = AskOptions(system=system, files=files, temperature=temperature, max_tokens=max_tokens)
        options |= AskOptions(on_overflow=on_overflow, timeout=timeout, retries=retries)
        answers: list[object] = []  # The answer is kept beside the run's output, which can hold only JSON.
        finish, _ = await self._standalone.run(_asking(prompt, values, output, options, answers.append))
        if finish.error:
            raise finish.error
        return answers[-1]

    @overload
    def ask_sync(
        self,
        prompt: str,
        values: Mapping[str, Any] | None = None,
        *,
        output: None = None,
        **options: Unpack[AskOptions],
    ) -> str: ...
    @overload
    def ask_sync(
        self, prompt: str, values: Mapping[str, Any] | None = None, *, output: type[T], **options: Unpack[AskOptions]
    ) -> T: ...
    @overload
    def ask_sync(
        self, prompt: str, values: Mapping[str, Any] | None = None, *, output: object, **options: Unpack[AskOptions]
    ) -> Json: ...
    def ask_sync(
        self,
        prompt: str,
        values: Mapping[str, Any] | None = None,
        *,
        output: object = None,
        **options: Unpack[AskOptions],
    ) -> Any:
        """As `ask`, for code that is not async. It may be called from many threads."""
        return call_blocking(lambda: self.ask(prompt, values, output=output, **options))

    async def stream(
        self,
        prompt: str,
        values: Mapping[str, Any] | None = None,
        *,
        output: object = None,
        **options: Unpack[AskOptions],
    ) -> AsyncGenerator[Event]:
        """As `ask`, but give the call's events. The last is `run.ended`, and its `output` is the answer as JSON."""
        refuse_in_workflow_body("model.stream", "ctx.llm")
        body = _asking(prompt, values, output, options, lambda answer: answer)
        async with contextlib.aclosing(self._standalone.stream(body)) as events:  # This frame keeps the model alive.
            async for event in events:
                yield event


def _asking(
    prompt: str,
    values: Mapping[str, Any] | None,
    output: object,
    options: AskOptions,
    as_output: Callable[[object], object],
) -> Body:
    async def body(services: Services, scope: Scope) -> Finish:
        return Finish(
            as_output(await Context(services, scope).llm(prompt, values, output=output, name="ask", **options))
        )

    return body


def _adapted(own: Any, spec: ModelSpec) -> ProviderClient:
    if any(base.__module__ == "pydantic_ai.models" for base in type(own).__mro__):
        from hames.models.providers.adapter import Adapter

        return Adapter(spec, Clock(), own)
    if isinstance(own, type) or not inspect.iscoroutinefunction(getattr(own, "complete", None)):
        message = "a name, a pydantic-ai model, or an object with the method `async def complete(request)`"
        raise UsageError(f"hames.Model: provider must be {message}, and {own!r} is not", code="bad_definition")
    return OwnProvider(own)
