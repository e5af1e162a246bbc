"""The events of a journal. Their kinds are a stored format, and `payloads` says what each holds."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypedDict

from hames.errors import HamesError, ModelError, StepError, ToolError, WaitTimeout
from hames.journal.secrets import Secrets, shorten
from hames.journal.values import JsonObject, decode, encode, to_json

FORMAT = 2
MAX_MESSAGE_CHARS = 4000

ENDED = ("succeeded", "failed", "cancelled")
PARKED = ("waiting", "blocked")
BLOCKING_WAITS = ("in_doubt", "diverged", "crashing", "undo_failed")
# The types of the steps that start, signal and cancel a child run. Each commits together with what it does.
START, SIGNAL_CHILD, CANCEL_CHILD = CHILD_STEPS = ("start", "signal_child", "cancel_child")
_ERROR_CLASSES: dict[str, type[StepError]] = {"tool": ToolError, "model": ModelError, "wait": WaitTimeout}


class Kind(StrEnum):
    RUN_STARTED = "run.started"
    RUN_CONTINUED = "run.continued"
    RUN_RESUMED = "run.resumed"
    RUN_PARKED = "run.parked"
    RUN_ENDED = "run.ended"
    SCOPE_STARTED = "scope.started"
    SCOPE_DONE = "scope.done"
    SCOPE_FAILED = "scope.failed"
    SCOPE_RETRIED = "scope.retried"
    INTENT = "step.intent"
    WITHDRAWN = "step.withdrawn"
    STEP_DONE = "step.done"
    STEP_FAILED = "step.failed"
    WAIT_OPENED = "wait.opened"
    WAIT_CLOSED = "wait.closed"
    SIGNAL = "mail.signal"
    ANSWER = "mail.answer"
    CANCEL = "mail.cancel"
    RETRY = "mail.retry"
    CHILD = "mail.child"
    MAIL_REFUSED = "mail.refused"
    NOTE = "note"


@dataclass(slots=True)
class Event:
    seq: int
    kind: str
    path: str
    at: float
    data: JsonObject


@dataclass(slots=True)
class UnmaskedEvent(Event):
    """An event with its secrets restored, as a program sees it. `stored` is the masked data."""

    stored: JsonObject


class PackedEvent(UnmaskedEvent):
    """An event that is kept as JSON text until it is next read. That is smaller, and costs the collector nothing."""

    __slots__ = ("_body", "_secrets")

    def __init__(self, event: Event, secrets: Secrets) -> None:
        self.seq, self.kind, self.path, self.at = event.seq, event.kind, event.path, event.at
        self._body, self._secrets = encode(stored_data(event)), secrets

    def __getattr__(self, name: str) -> object:
        """Python calls this only while `data` and `stored` are unset."""
        if name in ("data", "stored"):
            whole = unmasked(Event(self.seq, self.kind, self.path, self.at, decode(self._body)), self._secrets)
            self.data, self.stored = whole.data, stored_data(whole)
        return object.__getattribute__(self, name)


class JournalEvent(TypedDict):
    """An event as the API returns it."""

    seq: int
    kind: str
    path: str
    at: str
    data: JsonObject  # `journal.payloads` has its type for each kind.


def stored_data(event: Event) -> JsonObject:
    return event.stored if isinstance(event, UnmaskedEvent) else event.data


def unmasked(event: Event, secrets: Secrets) -> Event:
    """Restore an event's secrets. A run's start event is stored as it was sent, so it needs no unmasking."""
    if event.kind == Kind.RUN_STARTED or (data := secrets.unmask(event.data)) is event.data:
        return event
    return UnmaskedEvent(event.seq, event.kind, event.path, event.at, data, secrets.with_control_fields(event.data))


def error_to_json(error: BaseException, path: str) -> JsonObject:
    """Describe a failure. Its path is that of the first failed step among its causes, or else `path`."""
    known = error if isinstance(error, HamesError) else as_step_error(error)
    described = {
        "code": known.code,
        "message": shorten(known.message, MAX_MESSAGE_CHARS),
        "path": _failed_step_path(error) or path,
    }
    extras = {
        "details": to_json(known.details, "details", lambda value, _: repr(value)),
        "class": next((name for name, cls in _ERROR_CLASSES.items() if isinstance(known, cls)), None),
        "happened": isinstance(known, StepError) and known.happened,
    }
    return described | {name: value for name, value in extras.items() if value}


def as_step_error(error: BaseException, cls: type[StepError] = StepError) -> StepError:
    if isinstance(error, cls):
        return error
    if isinstance(error, HamesError):
        return cls(error.message, code=error.code, details=error.details)
    name = type(error).__name__
    return cls(f"{name}: {error}".removesuffix(": "), code="exception", details={"exception": name})


def error_from_json(described: JsonObject) -> StepError:
    cls = _ERROR_CLASSES.get(described.get("class", ""), StepError)
    error = cls(described["message"], code=described["code"], details=described.get("details"))
    error.path = described["path"]
    error.happened = described.get("happened", False)
    return error


def _failed_step_path(error: BaseException | None) -> str | None:
    seen = set()
    while error and id(error) not in seen:
        if isinstance(error, StepError) and error.path is not None:
            return error.path
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
