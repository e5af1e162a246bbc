"""Errors, sorted by who must act. Each has a stable `code`."""

from dataclasses import dataclass
from typing import Any

# A key in an error's `details`: the target's error does not say whether the effect took place.
UNCERTAIN = "may_have_taken_effect"


class HamesError(Exception):
    """The base of every error that Hames raises."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = details or {}

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, pickle calls the class with the message, but some subclasses take other arguments.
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
    """A step failed, and the program may handle it. An effect raises this to say that it did not take place."""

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
        # True if the effect took place and only its reply was unusable. No fallback may then replace the call.
        self.happened = False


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
    """An attempt may or may not have reached its target. The kernel handles this, so programs never see it."""

    code = "outcome_unknown"


class RunError(HamesError):
    """A run gave no output: it failed, was cancelled or is blocked. `run` is the run as `hames show` gives it."""

    def __init__(self, run: dict[str, Any]) -> None:
        cause = run["error"] or {"code": run["status"], "message": "; ".join(map(_describe_wait, run["waits"]))}
        state = {"failed": "failed", "cancelled": "was cancelled"}.get(run["status"], f"is {run['status']}")
        super().__init__(f"run {run['id']} {state}: {cause['message']}", code=cause["code"])
        self.run = run


def _describe_wait(wait: dict[str, Any]) -> str:
    return f"{wait['kind']} at {wait['path']}: {wait.get('message', '')}".removesuffix(": ")


class ArchiveError(HamesError):
    """The archive is unreachable, or lacks something that the store says it holds."""

    code = "archive_unavailable"


class StoreUnavailable(HamesError):
    """The database is locked, full or unreachable. The transaction may have committed, and is retried."""

    code = "store_unavailable"
