"""The provider interface: one request, its completion, and the dialects in which a request can be sent."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from hames.definitions.models import ModelSpec, OutputMode
from hames.errors import ModelError
from hames.journal.values import File, Json, JsonObject
from hames.models.failures import NEEDS_RESPONSES
from hames.models.live import LiveOutput
from hames.models.messages import Message
from hames.models.messages import ToolDefinition as Tool  # The released signature of `Request` has this name.
from hames.models.quirks import Quirk, quirks_of, quirks_shown_by

CONNECT_TIMEOUT_S = 10
MAX_REPLY_BYTES = 8 * 1024 * 1024
MAX_STREAM_BYTES = 256 * 1024 * 1024  # Each streamed token arrives in an event of about 300 bytes.
TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
_ABOUT_FORMAT = re.compile(r"response_?format|json[_ ]?(schema|object|mode)|schema|structured|grammar|guided", re.I)
_ABOUT_TOOLS = re.compile(
    r"not support (tool|function)|(tools?|calling|use)\W+(is|are) not supp|--jinja|auto-tool", re.I
)
_ABOUT_STREAMS = re.compile(r"stream", re.I)


@dataclass(frozen=True, slots=True)
class Dialect:
    """The protocol features to use with a server. `step_down` turns them off as the server refuses them."""

    output_mode: OutputMode
    native_tools: bool
    streams: bool = True
    stream_options: bool = True
    max_tokens_field: str = "max_tokens"
    quirks: frozenset[Quirk] = frozenset()


@dataclass(slots=True)
class Request:
    """One request. The provider records the HTTP exchange in `url` and the fields after it, even if it then raises."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    output_schema: JsonObject | None  # The provider enforces this as far as the dialect allows.
    dialect: Dialect
    temperature: float | None
    max_tokens: int | None
    files: Mapping[str, File]  # The files attached to the messages, by digest.
    id: str = ""
    live: LiveOutput | None = None  # Set if the reply should be streamed.
    url: str | None = None
    body: JsonObject | None = None
    status: int | None = None
    raw_reply: str | None = None
    ignored_stream: bool = False  # Set if the server ignored `stream` and the provider cannot read its reply.
    on_traffic: Callable[[], None] | None = None  # It is called whenever bytes of a stream arrive.
    received: "Completion | None" = field(default=None, init=False)  # What is billed if the attempt then fails.

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        return str(self.messages[-1]["content"])


@dataclass(slots=True)
class RawCall:
    id: str | None
    name: str
    arguments: Json  # Usually JSON text.


class Unusable(NamedTuple):
    """Why a reply is no answer. The model is shown `problem`, and the call fails with `code` if it does no better."""

    code: str
    problem: str


@dataclass(slots=True)
class Completion:
    text: str
    calls: list[RawCall] = field(default_factory=list)
    stop_reason: str = "stop"  # "stop", "length", "content_filter", "paused", or "tool_calls" though it has none.
    private: JsonObject | None = None
    input_tokens: int | None = None  # Includes cached tokens.
    output_tokens: int | None = None  # Includes reasoning tokens.
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    usd: float | None = None  # Set only if the provider reports a cost.
    reasoning_tokens: int = 0
    mended: list[str] = field(default_factory=list)  # What Hames changed in the reply, for the record.
    was_rewritten: bool = False  # The text is not what a stream of this reply showed.
    unusable: Unusable | None = None
    input_was_cut: bool = False  # The usage shows that the server dropped a part of the prompt.
    may_be_unfinished: bool = False  # The server did not say why the reply ended.
    hour_write_tokens: int = 0  # The part of `cache_write_tokens` that is kept for an hour, which costs more.
    model: str | None = None  # The model that the reply names.
    raw: str = ""  # The reply as it was written, before any number in it became a float.


class ProviderClient(Protocol):
    async def prepare(self) -> None:
        """Do slow first-time work, such as loading a model. The call's timeout does not apply."""

    async def complete(self, request: Request) -> Completion:
        """Make one attempt, with no retry. A failure raises `ModelError`."""

    async def close(self) -> None: ...


def first_dialect(spec: ModelSpec) -> Dialect:
    native_tools = spec.tool_calls == "native" if spec.tool_calls else spec.provider != "local"
    is_openai = spec.base_url is None and spec.provider == "openai"
    field = "max_completion_tokens" if is_openai or "max_completion_tokens" in spec.extra_body else "max_tokens"
    return Dialect(spec.output_mode, native_tools, max_tokens_field=field, quirks=quirks_of(spec))


def max_tokens_of(spec: ModelSpec) -> int | None:
    """A limit in `extra_body` counts as the entry's `max_tokens`, so that budgets know of it."""
    limits = (spec.max_tokens, *map(spec.extra_body.get, TOKEN_LIMITS))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def extra_fields(spec: ModelSpec) -> JsonObject:
    """The entry's `extra_body`, without the limits that would override the one that a request has reserved."""
    return {name: value for name, value in spec.extra_body.items() if name not in TOKEN_LIMITS}


def step_down(request: Request, error: ModelError) -> Dialect | None:
    """Return a simpler dialect if the server's error is about a protocol feature, or else None."""
    dialect, message = request.dialect, error.message
    if request.ignored_stream and dialect.streams:
        return replace(dialect, streams=False)
    if error.code != "bad_request" and error.details.get("status") != 500:
        return None
    if learned := quirks_shown_by(message) - dialect.quirks:
        return replace(dialect, quirks=dialect.quirks | learned)
    if request.max_tokens and dialect.max_tokens_field == "max_tokens" and "max_completion_tokens" in message:
        return replace(dialect, max_tokens_field="max_completion_tokens")
    if (request.live or "streams_only" in dialect.quirks) and dialect.stream_options and "stream_options" in message:
        return replace(dialect, stream_options=False)
    if request.live and error.code == "bad_request" and _ABOUT_STREAMS.search(message.replace("upstream", "")):
        return replace(dialect, streams=False)
    if request.tools and _ABOUT_TOOLS.search(message) and NEEDS_RESPONSES not in message:
        return replace(dialect, native_tools=False)
    if request.output_schema is not None and _ABOUT_FORMAT.search(message):
        return replace(dialect, output_mode="json" if dialect.output_mode == "schema" else "prompt")
    return None
