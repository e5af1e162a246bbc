"""Knowing that code runs in the body of a Python workflow, outside any step."""

from contextvars import ContextVar

from hames.errors import UsageError
from hames.kernel.scope import Scope
from hames.kernel.steps import current_attempt

# Each branch is a task with a value of its own, so one Context serves them all.
current_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def refuse_in_workflow_body(call: str, instead: str) -> None:
    """For calls that the run's journal would not see. They are fine inside a step, which records the result."""
    if current_scope.get() is not None and current_attempt.get() is None:
        message = f"{call} in a workflow's own body would escape its journal and run again on resume; use {instead}"
        raise UsageError(message, code="escapes_journal")
