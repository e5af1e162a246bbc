"""A run's row: who owns it, when it is due, and a summary for lists. The journal is the source of truth."""

import json
from dataclasses import dataclass, fields
from operator import attrgetter

from hames.errors import Conflict
from hames.journal.events import FORMAT

DEFAULT_TENANT = "default"
SCHEDULED_ID_PREFIX = "schedule:"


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


def require_native(run: RunRecord) -> None:
    if run.synced_by is not None:
        message = f"run {run.id} was synced by {run.synced_by}, and can be retried or forked only where it ran"
        raise Conflict(message, code="synced_run")


_NAMES = [field.name for field in fields(RunRecord)]
COLUMNS = ", ".join(_NAMES)
INSERT = f"INSERT INTO runs ({COLUMNS}) VALUES ({', '.join(f'${n + 1}' for n in range(len(_NAMES)))})"
to_row = attrgetter(*_NAMES)
