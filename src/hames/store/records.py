"""A run's row: who owns it, when it is due, and a summary for lists. The journal is the source of truth."""

import hashlib
import json
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

from hames.errors import Conflict, UsageError
from hames.journal.events import FORMAT

DEFAULT_TENANT = "default"
LEASE_S = 6.0  # A worker that shows no sign of life for this long loses its runs.
SCHEDULED_ID_PREFIX = "schedule:"
RESERVED_ID_PREFIXES = {SCHEDULED_ID_PREFIX: "scheduled runs", "webhook:": "the runs of webhooks"}
TRIAL_OF = "trial_of"  # The tag of a trial that names the run whose prompt it holds.

_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Limit(NamedTuple):
    """A concurrency, a rate or a debounce, as it applies to one run."""

    lane: str  # The runs that share the limit have the same lane.
    key: str | None  # What the definition's `key` gave, to show to people.
    runs: int = 0
    period_s: float = 0.0


@dataclass(slots=True)
class RunRecord:
    uid: str
    tenant: str
    id: str
    name: str
    kind: str
    version: str | None
    username: str
    snapshot: str
    request_digest: str
    created_at: float
    thread: str | None = None
    turn: int | None = None
    held: bool = False
    format: int = FORMAT
    status: str = "queued"
    owner: str | None = None
    epoch: int = 0
    next_seq: int = 0
    wake_at: float | None = None
    crashes: int = 0
    mail_posted: int = 0
    mail_read: int = 0
    ended_at: float | None = None
    summary: bytes | None = None
    needs_answer: bool = False  # True if the run has an open wait other than a timer.
    synced_by: str | None = None  # For a run that ran elsewhere, the user whose key sent it here.
    bound_to: str | None = None  # The worker that holds the Python object which the run was started with.
    tags: str | None = None  # A JSON object.
    needs_deps: bool = False  # Only a process with a dependencies function may advance the run.
    parent: str | None = None  # The id of the run that started this one.
    parent_uid: str | None = None
    detached: bool = False  # The run outlives its parent.
    first_seq: int = 0  # The first event of the current generation.
    first_mail: int = 0  # How much of the inbox earlier generations have used.
    priority: int = 0
    not_before: float | None = None
    flow: str | None = None  # The run's limits as a JSON object, by their kind.
    line: str | None = None  # The lane that the run waits in.
    slot: str | None = None  # The lane that has let it in.

    @property
    def limits(self) -> dict[str, Limit]:
        return {kind: Limit(*fields) for kind, fields in json.loads(self.flow).items()} if self.flow else {}

    @property
    def tag_values(self) -> dict[str, str]:
        return json.loads(self.tags) if self.tags else {}

    @property
    def needs_own_code(self) -> bool:
        """Whether some workers of the project may lack what the run needs."""
        return self.kind == "python" or self.needs_deps

    @property
    def is_settled(self) -> bool:
        """The run is neither queued nor running, and has no unread mail."""
        return self.status not in ("queued", "running") and self.mail_read == self.mail_posted

    @property
    def is_finished(self) -> bool:
        """The run has ended and has no effect in doubt. Only such runs are archived, erased or synced."""
        return self.ended_at is not None and self.owner is None and self.is_settled and not self.needs_answer


def request_digest(name: str, request: object, thread: str | None, user: str, *more: str) -> str:
    """Starts with the same id are the same run only if this is the same too."""
    return hashlib.sha256(_canonical([name, request, thread, user, *more]).encode()).hexdigest()[:32]


def require_unreserved(id: str) -> None:
    for prefix, owners in RESERVED_ID_PREFIXES.items():
        if id.startswith(prefix):
            raise UsageError(f"ids that start with {prefix!r} are kept for {owners}")


def require_native(run: RunRecord) -> None:
    if run.synced_by is not None:
        message = f"run {run.id} was synced by {run.synced_by}, and can be retried or forked only where it ran"
        raise Conflict(message, code="synced_run")


_NAMES = [field.name for field in fields(RunRecord)]
COLUMNS = ", ".join(_NAMES)
INSERT = f"INSERT INTO runs ({COLUMNS}) VALUES ({', '.join(f'${n + 1}' for n in range(len(_NAMES)))})"
to_row = attrgetter(*_NAMES)
