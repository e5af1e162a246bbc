"""What each kind of event holds. These fields are a stored format.

In the store an event may also have `$blobs`, which stands for its large fields, and `secrets`, which says what is
masked. A field named `mail` holds the `seq` of the signal, answer, cancel or retry that the event consumed.
"""

from typing import NotRequired, TypeAlias

from typing_extensions import TypedDict

from hames.journal.events import Kind
from hames.journal.values import Json, JsonObject


class Authored(TypedDict):
    by: str
    via: NotRequired[str]  # The user who owns the application key that acted on behalf of `by`.


class StartContext(TypedDict, total=False):
    """What a start records besides its request."""

    key: str  # The id of the API key.
    request_id: str | None
    versions: dict[str, str]  # The version that a rollout chose for each name.
    rollouts: list[str]  # The rollouts that count this run's result.
    model: str | None  # The model that a fork or an eval uses for every model call.
    agent: bool  # True if the run executes an agent, although its kind is `python`.
    fork: JsonObject
    eval: JsonObject
    data: list[JsonObject]  # The recorded answers of a fork or an eval.
    memory: list[JsonObject]  # The conversation history that comes with an eval's case.
    secrets: JsonObject  # What is masked in a child's request, or in the `previous` of a scheduled run's.
    via: str
    tags: dict[str, str]
    untrusted: JsonObject  # The mark that it inherits, as `tools.untrusted.mark_of` gave it.
    webhook: str  # The scheme of the webhook that started the run.
    parent: JsonObject  # Of a child run: its parent's `id` and `uid`, the `path` of the step, and its own `depth`.
    limits: list[list[str]]  # A child run has a permission only if each of these lists has it too.
    budgets: list[JsonObject]  # The budgets of its ancestors that a child run draws on.
    deps: bool  # It was started by a process with a dependencies function.
    stream: bool  # Its model replies are streamed, since whoever started it may read its events.


class RunStarted(StartContext):
    request: JsonObject
    by: str
    roles: list[str]
    permissions: list[str]
    tasks: list[str]  # The tasks that a workflow file declares.


class RunContinued(RunStarted):
    """A new generation begins. Of all that came before, it keeps only the spending and the unread signals."""

    generation: int  # The first one, which begins with `run.started`, is 1.
    usage: JsonObject
    spent: NotRequired[list[JsonObject]]  # See `Spending`.
    unread: list[int]  # The `seq` of each signal that it takes over.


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
    of: NotRequired[list[str]]  # An `undo` scope undoes the steps at and inside these paths.


class ScopeDone(TypedDict):
    status: str
    output: Json
    mail: NotRequired[int]
    detail: NotRequired[JsonObject]  # It has `edited` if a fork gave the output.


class ScopeFailed(TypedDict):
    error: JsonObject
    mail: NotRequired[int]
    tolerated: NotRequired[bool]  # The scope around it goes on without its value.


class ScopeRetried(ScopeFailed, total=False):
    """A scope is retried. If the event's path is empty, the whole run is retried."""

    permissions: list[str]


class Intent(TypedDict):
    type: str
    request: JsonObject
    effect: str
    key: str
    shared: NotRequired[bool]  # The key is the same across a tenant's runs.
    shared_key: NotRequired[str]  # What the runs share, if an undo has made `key` differ from it.
    until: NotRequired[float]  # The call cannot take effect after this time.
    sender: NotRequired[str]  # While this worker lives, a thread of its may still send, even after `until`.


class Withdrawn(TypedDict):
    """The intent is withdrawn, because its effect did not take place."""

    reason: str
    mail: NotRequired[int]
    usage: NotRequired[JsonObject]  # What a read had spent when it was stopped.


class Ending(TypedDict, total=False):
    """How a step ended: with an `output` or an `error`. `request` is left out if an intent or a wait holds it."""

    request: JsonObject
    output: Json
    error: JsonObject
    detail: JsonObject
    mail: int


class StepEnded(Ending):
    type: str
    took: NotRequired[float]
    usage: NotRequired[JsonObject]
    instant: NotRequired[bool]  # True for a `Scope.decide` choice, which a resume does not replay in order.


class WaitStep(TypedDict, total=False):
    """The fields of a wait that the program asked for. The kernel's own may have an `until`, or tell of a failure."""

    error: JsonObject  # Why an undo, or the latest attempt at an effect, failed.
    attempts: int  # How many attempts the effect has had.
    retryable: bool
    type: str
    request: JsonObject
    until: float | None
    hidden: bool


class WaitOpened(WaitStep):
    id: str
    kind: str
    shown: JsonObject


class WaitClosed(TypedDict, total=False):
    """The run no longer waits here."""

    mail: int
    returns: int  # The wait lost a race, and this signal, which had ended it, is queued again.


class Sent(Authored):
    sent_at: float


class NamedSignal(Sent):
    name: str
    data: Json


class Signal(NamedSignal):
    wait: NotRequired[str]  # The id of the only wait that may take it.


class Answer(Sent):
    wait: str
    data: JsonObject


class CancelRequest(Sent):
    force: NotRequired[bool]


class RetryRequest(Sent):
    permissions: list[str]


class ChildEnded(Sent):
    id: str
    status: str


class MailRefused(TypedDict):
    mail: int
    reason: str


class Note(TypedDict):
    """A fact about the run that is no step. A `version` note has a name and a version, and a `fork` note a message.

    A `progress` note has what `ctx.progress` was given. In a fork, `undone` lists the `paths` that its source undid.
    `tools/untrusted.py` describes the type `untrusted`, and `agents/workspace/state.py` the type `workspace`.
    An `agent` note has the `name` of the agent that its scope runs, and that agent's message and params as `data`.
    """

    type: str
    name: NotRequired[str]
    version: NotRequired[str | None]
    message: NotRequired[str]
    progress: NotRequired[Json]
    data: NotRequired[JsonObject]
    citations: NotRequired[list[JsonObject]]  # Of the type `citations`: those of an agent's latest answer.


MailPayload: TypeAlias = NamedSignal | Signal | Answer | CancelRequest | RetryRequest | ChildEnded
_OfRun: TypeAlias = (
    RunStarted | RunContinued | RunResumed | RunParked | RunEnded | ScopeStarted | ScopeDone | ScopeFailed
)
_OfStep: TypeAlias = Intent | Withdrawn | StepEnded | WaitOpened | WaitClosed
Payload: TypeAlias = _OfRun | ScopeRetried | _OfStep | MailPayload | MailRefused | Note

PAYLOADS: dict[Kind, type] = {
    Kind.RUN_STARTED: RunStarted,
    Kind.RUN_CONTINUED: RunContinued,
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
    Kind.CHILD: ChildEnded,
    Kind.MAIL_REFUSED: MailRefused,
    Kind.NOTE: Note,
}
