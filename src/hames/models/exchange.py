"""One request to one provider and what came back: all that a provider and the rest of the layer share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hames.definitions.models import OutputMode
from hames.journal.values import File, Json, JsonObject
from hames.models.live import LiveOutput
from hames.models.messages import Message, Tool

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
