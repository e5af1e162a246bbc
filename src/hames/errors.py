"""Errors, sorted by who must act. Each has a stable `code`."""

from dataclasses import dataclass
from typing import Any


class HamesError(Exception):
    """The base of every error that Hames raises."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = details or {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A process pool would rebuild it from its message, which is not what every kind is made from.
        return type(self).__new__, (type(self), *self.args), vars(self)


class UsageError(HamesError):
    """The caller must change the request."""

    code = "bad_request"


class NotFound(UsageError):
    code = "not_found"


class Conflict(UsageError):
    code = "conflict"


class Unauthorized(HamesError):
    code = "unauthorized"


class Forbidden(UsageError):
    code = "forbidden"


@dataclass(frozen=True, slots=True)
class Problem:
    """One mistake in a definition file."""

    file: str
    place: str
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.place, self.message) if part)


class DefinitionError(UsageError):
    """The author of the definitions must fix these problems."""

    code = "bad_definition"

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


class StepError(HamesError):
    """A step failed, and the program may handle it. Raised by an effect, it says that the effect did not happen."""

    code = "step_failed"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        details: dict[str, Any] | None = None,
        retryable: bool = False,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message, code=code, details=details)
        self.retryable = retryable
        self.retry_after_s = retry_after_s
        self.path: str | None = None
        # True when the effect took place and only its reply was unusable: nothing may stand in for it.
        self.happened = False


# In the details of an error that a target gave, if it says nothing of whether the effect took place.
UNCERTAIN = "may_have_taken_effect"


class ToolError(StepError):
    """A tool failed, and changed nothing."""

    code = "tool_failed"


class ModelError(StepError):
    """A model gave no usable reply."""

    code = "model_failed"


class WaitTimeout(StepError):
    """Nobody answered in time."""

    code = "wait_timeout"


class OutcomeUnknown(HamesError):
    """An attempt may or may not have reached its target. The kernel deals with it; an effect's caller never sees it."""

    code = "outcome_unknown"


class RunError(HamesError):
    """A run gave no output: it failed, was cancelled or is blocked. `run` is the run as `hames show` gives it."""

    def __init__(self, run: dict[str, Any]) -> None:
        cause = run["error"] or {"code": run["status"], "message": "; ".join(map(_describe, run["waits"]))}
        state = {"failed": "failed", "cancelled": "was cancelled"}.get(run["status"], f"is {run['status']}")
        super().__init__(f"run {run['id']} {state}: {cause['message']}", code=cause["code"])
        self.run = run


def _describe(wait: dict[str, Any]) -> str:
    return f"{wait['kind']} at {wait['path']}: {wait.get('message', '')}".removesuffix(": ")


class ArchiveError(HamesError):
    """The archive is out of reach, or does not hold what the store says it does."""

    code = "archive_unavailable"


class StoreUnavailable(HamesError):
    """The database is locked, full or out of reach. The transaction may have committed, and is tried again."""

    code = "store_unavailable"
