"""The types, errors and helpers that the gate, its callers and its transports share."""

import hashlib
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, cast

from typing_extensions import TypeVar

from hames.definitions.base import Effect, label_of
from hames.definitions.schema.checks import Violation
from hames.definitions.templates.engine import as_text
from hames.definitions.tools import OAuth, Policy
from hames.errors import StepError, ToolError, UsageError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, is_file, to_json
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step, current_attempt
from hames.kernel.view import RunView

Deps_co = TypeVar("Deps_co", covariant=True, default=Any)

DISPLAY_CHARS = 500
KEY_VARIABLE = "HAMES_IDEMPOTENCY_KEY"  # Passes the key to a tool that runs in its own process.
FILE_SCHEMA: JsonObject = {
    "type": "object",
    "description": "A file",
    "required": ["file", "name", "content_type", "size"],
    "properties": {
        "file": {"type": "string"},
        "name": {"type": "string"},
        "content_type": {"type": "string"},
        "size": {"type": "integer"},
    },
}

# A transport makes one attempt. It raises UnusableReply if the target did its work, and any other ToolError only if it
# is sure that nothing changed.
Transport: TypeAlias = Callable[[Attempt, JsonObject], Awaitable[object]]
# It builds a call's step around a transport, with the tool's effect, key, limits and checks.
StepFor: TypeAlias = Callable[[Transport], Step]


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool of any kind, ready to be called."""

    name: str
    version: str | None
    kind: str
    effect: Effect
    policy: Policy
    send: Transport
    url: str | None = None  # A health check's path is resolved against this URL.
    headers: Mapping[str, str] = field(default_factory=dict)  # Only the fixed headers, which health checks send.
    blocking: bool = False  # True if a call occupies a thread or a process.
    health_of: str | None = None  # The label of the MCP server or API whose health check covers this tool.
    needs_thread: bool = False
    function: object = None  # The `PythonTool` behind this tool, if there is one.
    result_schema: JsonObject | None = None  # The schema of a Python function's return type.
    # Returns whatever shapes a request besides its arguments, such as its headers. It is part of the cache key.
    variant: Callable[[RunView, JsonObject], Awaitable[Json]] | None = None
    # A built-in tool that takes its own steps, or waits, has this in place of `send`. It gets the call's scope.
    perform: Callable[[Scope, JsonObject], Awaitable[Json]] | None = None
    auth: OAuth | None = None  # Health checks use it too.
    # A tool whose calls may wait, or ask questions, takes those steps here. It ends with `take_call`.
    converse: Callable[[Scope, JsonObject, StepFor], Awaitable[Json]] | None = None

    @property
    def label(self) -> str:
        return label_of(self.name, self.version)

    @property
    def output_schema(self) -> JsonObject | None:
        return self.policy.schemas.output or self.result_schema


@dataclass(frozen=True)
class ToolInfo:
    """A tool as a caller or a model sees it."""

    name: str
    version: str | None
    description: str
    input_schema: JsonObject  # Bound arguments are left out.
    effect: Effect
    group: str | None
    permission: str | None
    polling: bool
    state: str  # healthy, degraded or down


class ToolResult(NamedTuple):
    output: Json
    caption: str | None = None  # Rendered from the tool's `display` template.
    degraded: bool = False
    remark: str | None = None  # What the call's approver changed or said, for the model.
    attachments: Json = None  # What an MCP tool sent beside its structured output.

    @property
    def display(self) -> str:
        """The result as text for people. It is built on demand, because most results are never shown."""
        if self.caption is not None:
            return self.caption
        if is_file(self.output):
            return f"{self.output['name']} ({self.output['content_type']}, {self.output['size']:,} bytes)"
        text = "done" if self.output is None else as_text(self.output)
        return shorten(text, DISPLAY_CHARS)


@dataclass(frozen=True)
class ToolCall(Generic[Deps_co]):
    """The tool call in progress. It is passed to hooks, and to a Python tool's parameter of this type."""

    tool: str
    args: JsonObject
    run_id: str
    user: str
    tenant: str
    deps: Deps_co = field(default=cast(Deps_co, None), repr=False, compare=False)

    def progress(self, text: str) -> None:
        """Send a live event of kind `progress` to whoever follows the run. A sync tool may call it too."""
        if attempt := current_attempt.get():
            host, emit = attempt.run.host, partial(attempt.emit, "progress", text=str(text))
            if threading.get_ident() == host.thread_id:
                emit()
            else:
                host.loop.call_soon_threadsafe(emit)


def describe_call(run: RunView, tool: str, args: JsonObject) -> ToolCall[object]:
    """`args` is copied, because a user's function may change it, and neither the journal nor a retry may see that."""
    return ToolCall(tool, to_json(args), run.record.id, run.record.username, run.record.tenant, run.deps)


async def take_call(place: Scope, step: Step) -> Json:
    """Take a call's own step. After `Unfinished`, this takes it again at the same path."""
    return await place.on_branch_of(place).step("", step)


class UnusableReply(ToolError):
    """The target did its work, but its reply cannot be used. An effect still counts as done."""

    code = "bad_output"


class BadArguments(ToolError):
    code = "bad_arguments"


@contextmanager
def preparing_to_send() -> Iterator[None]:
    """Report unexpected errors as `BadArguments`. Nothing has been sent yet, so the effect must not be in doubt."""
    try:
        yield
    except StepError:
        raise
    except Exception as error:
        raise BadArguments(f"the arguments cannot be sent: {error}") from None


def violation_details(found: list[Violation]) -> JsonObject:
    return {"violations": [violation._asdict() for violation in found]}


def reply_too_large(limit_bytes: int) -> UnusableReply:
    message = f"the reply is over the limit of {limit_bytes:,} bytes ([tools] max_reply_bytes)"
    return UnusableReply(message, code="reply_too_large")


def idempotency_key() -> str:
    """Return the key of the current `idempotent` or `once` step or tool. It is the same for every attempt."""
    attempt = current_attempt.get()
    key = attempt.key if attempt else os.environ.get(KEY_VARIABLE)
    if key is None:
        raise UsageError("only a step or tool whose effect is idempotent or once has an idempotency key")
    return key


def span_id(run_uid: str, path: str) -> str:
    """Derive a step's span id from the trace id (the run's uid), so that it needs no tracer and survives a restart."""
    return hashlib.sha256((run_uid + path).encode("utf-8", "surrogatepass")).hexdigest()[:16]


def traceparent(run_uid: str, path: str) -> str:
    """The W3C Trace Context header for the requests that a step sends."""
    return f"00-{run_uid}-{span_id(run_uid, path)}-01"
