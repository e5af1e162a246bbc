"""What each kind of event holds. These fields are a stored format.

In the store an event may also have `$blobs`, which stands for its large fields, and `secrets`, which says what is
masked. A field named `mail` holds the `seq` of the signal, answer, cancel or retry that the event used up.
"""

from typing import NotRequired, TypeAlias

from typing_extensions import TypedDict

from hames.journal.events import Kind
from hames.journal.values import Json, JsonObject


class Authored(TypedDict):
    by: str
    via: NotRequired[str]  # The user of the application's key that acted for them.


class StartContext(TypedDict, total=False):
    """What a start records besides its request."""

    key: str  # The id of the API key.
    request_id: str | None
    versions: dict[str, str]  # What rollouts chose for each name.
    rollouts: list[str]  # Those that count this run's end.
    model: str | None  # The one model that a fork or an eval puts every question to.
    agent: bool  # It runs an agent, although its kind is `python`.
    fork: JsonObject
    eval: JsonObject
    data: list[JsonObject]  # The recorded answers of a fork or an eval.
    memory: list[JsonObject]  # The history that an eval's case brings.
    secrets: JsonObject  # What is masked in the request's `previous`.
    via: str


class RunStarted(StartContext):
    request: JsonObject
    by: str
    roles: list[str]
    permissions: list[str]
    tasks: list[str]  # Those that a workflow file declares.


class RunResumed(TypedDict, total=False):
    worker: str | None
    mail: int


class RunParked(TypedDict):
    status: str


class RunEnded(TypedDict):
    status: str
    output: Json
    error: NotRequired[JsonObject]
    stop_reason: NotRequired[str]
    detail: NotRequired[JsonObject]
    mail: NotRequired[int]


class ScopeStarted(TypedDict):
    type: str


class ScopeDone(TypedDict):
    status: str
    output: Json


class ScopeFailed(TypedDict):
    error: JsonObject


class ScopeRetried(ScopeFailed, total=False):
    """At the empty path, the whole run is retried."""

    mail: int
    permissions: list[str]


class Intent(TypedDict):
    type: str
    request: JsonObject
    effect: str
    key: str
    shared: NotRequired[bool]  # The key is the same across a tenant's runs.
    until: NotRequired[float]  # The call cannot land after this time.


class Withdrawn(TypedDict):
    """The intent led to nothing."""

    reason: str
    mail: NotRequired[int]


class Ending(TypedDict, total=False):
    """It has either an `output` or an `error`. The `request` is left out if an intent or a wait has it."""

    request: JsonObject
    output: Json
    error: JsonObject
    detail: JsonObject
    mail: int


class StepEnded(Ending):
    type: str
    took: NotRequired[float]
    usage: NotRequired[JsonObject]
    instant: NotRequired[bool]  # A choice made on the spot, which takes no turn on resume.


class WaitStep(TypedDict, total=False):
    """What a wait has if the program asked for it. The kernel's own waits have at most an `until`."""

    type: str
    request: JsonObject
    until: float | None
    hidden: bool


class WaitOpened(WaitStep):
    id: str
    kind: str
    shown: JsonObject


class WaitClosed(TypedDict, total=False):
    """Nobody waits for it any more."""

    mail: int


class Sent(Authored):
    sent_at: float


class Signal(Sent):
    name: str
    data: Json


class Answer(Sent):
    wait: str
    data: JsonObject


class CancelRequest(Sent):
    force: NotRequired[bool]


class RetryRequest(Sent):
    permissions: list[str]


class MailRefused(TypedDict):
    mail: int
    reason: str


class Note(TypedDict):
    """It is only for whoever reads the record. A `version` note has a name and a version, and a `fork` a message."""

    type: str
    name: NotRequired[str]
    version: NotRequired[str | None]
    message: NotRequired[str]


MailPayload: TypeAlias = Signal | Answer | CancelRequest | RetryRequest
_OfRun: TypeAlias = RunStarted | RunResumed | RunParked | RunEnded | ScopeStarted | ScopeDone | ScopeFailed
_OfStep: TypeAlias = Intent | Withdrawn | StepEnded | WaitOpened | WaitClosed
Payload: TypeAlias = _OfRun | ScopeRetried | _OfStep | MailPayload | MailRefused | Note

PAYLOADS: dict[Kind, type] = {
    Kind.RUN_STARTED: RunStarted,
    Kind.RUN_RESUMED: RunResumed,
    Kind.RUN_PARKED: RunParked,
    Kind.RUN_ENDED: RunEnded,
    Kind.SCOPE_STARTED: ScopeStarted,
    Kind.SCOPE_DONE: ScopeDone,
    Kind.SCOPE_FAILED: ScopeFailed,
    Kind.SCOPE_RETRIED: ScopeRetried,
    Kind.INTENT: Intent,
    Kind.WITHDRAWN: Withdrawn,
    Kind.STEP_DONE: StepEnded,
    Kind.STEP_FAILED: StepEnded,
    Kind.WAIT_OPENED: WaitOpened,
    Kind.WAIT_CLOSED: WaitClosed,
    Kind.SIGNAL: Signal,
    Kind.ANSWER: Answer,
    Kind.CANCEL: CancelRequest,
    Kind.RETRY: RetryRequest,
    Kind.MAIL_REFUSED: MailRefused,
    Kind.NOTE: Note,
}
