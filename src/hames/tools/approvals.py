"""Asking a person to approve a tool call or a task before it runs."""

from hames.definitions.templates.render import guard, off_loop, render_text
from hames.definitions.tools import Approval
from hames.errors import StepError, ToolError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope


async def require_approval(scope: Scope, approval: Approval, names: JsonObject, args: Json, **shown: Json) -> None:
    """Wait at `:approval` for a person to approve `args`, if the approval's guard is true or cannot be evaluated.

    A rejection raises a `ToolError` with the code `rejected`.
    """
    notes = []
    try:
        # Once approval was requested, the answer decides the call, even if the guard would now be false.
        if not scope.was_reached(":approval") and not await off_loop(guard, approval.when, names):
            return
    except StepError as error:
        notes.append(f"(asked because the approval's guard failed: {error.message})")
    try:
        message = "" if approval.message is None else await off_loop(render_text, approval.message, names)
    except StepError as error:
        message = f"(the approval's message failed: {error.message})"
    answer = await scope.wait_for_approval(
        ":approval",
        args,
        timeout_s=approval.timeout,
        permission=approval.permission,
        message=" ".join([message, *notes]).strip() or None,
        **shown,
    )
    if not answer["approved"]:
        reason = f"{answer['by']} rejected it: {answer.get('comment') or ''}".removesuffix(": ")
        raise ToolError(reason, code="rejected", details={"by": answer["by"]})
