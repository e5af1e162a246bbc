"""What a provider is given and gives back for one request, and the dialects in which a request can be put."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from hames.definitions.models import ModelSpec, OutputMode
from hames.errors import ModelError
from hames.journal.values import File, Json, JsonObject
from hames.models.live import LiveOutput
from hames.models.messages import Message
from hames.models.messages import ToolDefinition as Tool  # The released signature of `Request` has this name.

CONNECT_TIMEOUT_S = 10
MAX_REPLY_BYTES = 8 * 1024 * 1024
MAX_STREAM_BYTES = 256 * 1024 * 1024  # each token comes in an envelope of some 300 bytes


@dataclass(frozen=True, slots=True)
class Dialect:
    """How to put things to a server. It steps down as the server refuses them."""

    output_mode: OutputMode
    native_tools: bool
    streams: bool = True
    stream_options: bool = True
    max_tokens_field: str = "max_tokens"


@dataclass(slots=True)
class Request:
    """A provider notes what crossed the wire in the fields from `url` on, whether or not it then raises."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    output_schema: JsonObject | None  # for the provider to enforce, as far as the dialect says
    dialect: Dialect
    temperature: float | None
    max_tokens: int | None
    files: Mapping[str, File]  # those of the messages, by digest
    id: str = ""
    live: LiveOutput | None = None  # set if the reply is to be streamed
    url: str | None = None
    body: JsonObject | None = None
    status: int | None = None
    raw_reply: str | None = None
    ignored_stream: bool = False  # for a provider that cannot then read the reply

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        return str(self.messages[-1]["content"])


@dataclass(slots=True)
class RawCall:
    id: str | None
    name: str
    arguments: Json  # JSON text, as a rule


@dataclass(slots=True)
class Completion:
    text: str
    calls: list[RawCall] = field(default_factory=list)
    stop_reason: str = "stop"  # or length, or content_filter
    private: JsonObject | None = None
    input_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # reasoning included
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    usd: float | None = None  # if the provider says


class Provider(Protocol):
    async def prepare(self) -> None:
        """Do what may be slow the first time, such as loading a model. It is not timed."""

    async def complete(self, request: Request) -> Completion:
        """One attempt, with no retry. Raises a `ModelError`."""

    async def close(self) -> None: ...


_ABOUT_FORMAT = re.compile(r"response_?format|json[_ ]?(schema|object|mode)|schema|structured|grammar|guided", re.I)
_ABOUT_TOOLS = re.compile(
    r"not support (tool|function)|(tools?|calling|use)\W+(is|are) not supp|--jinja|auto-tool", re.I
)
_ABOUT_STREAMS = re.compile(r"stream", re.I)


def first_dialect(spec: ModelSpec) -> Dialect:
    native_tools = spec.tool_calls == "native" if spec.tool_calls else spec.provider != "local"
    field = "max_completion_tokens" if spec.base_url is None and spec.provider == "openai" else "max_tokens"
    return Dialect(spec.output_mode, native_tools, max_tokens_field=field)


def step_down(request: Request, error: ModelError) -> Dialect | None:
    """A plainer way to put a request, if the server's complaint is about how it was put."""
    dialect, said = request.dialect, error.message
    if request.ignored_stream and dialect.streams:
        return replace(dialect, streams=False)
    if error.code != "bad_request" and error.details.get("status") != 500:
        return None
    if request.max_tokens and dialect.max_tokens_field == "max_tokens" and "max_completion_tokens" in said:
        return replace(dialect, max_tokens_field="max_completion_tokens")
    if request.live and dialect.stream_options and "stream_options" in said:
        return replace(dialect, stream_options=False)
    if request.live and error.code == "bad_request" and _ABOUT_STREAMS.search(said.replace("upstream", "")):
        return replace(dialect, streams=False)
    if request.tools and _ABOUT_TOOLS.search(said):
        return replace(dialect, native_tools=False)
    if request.output_schema is not None and _ABOUT_FORMAT.search(said):
        return replace(dialect, output_mode="json" if dialect.output_mode == "schema" else "prompt")
    return None
