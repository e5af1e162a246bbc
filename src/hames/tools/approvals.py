"""Asking a person to approve a tool call or a task before it runs."""

from dataclasses import dataclass

from hames.definitions.templates.engine import as_text
from hames.definitions.templates.render import guard, off_loop, render_text
from hames.definitions.tools import Approval
from hames.errors import StepError, ToolError
from hames.journal import paths
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.tools import untrusted

STEP = ":approval"
_FIRST_STEPS = ("", ":asked#1", ":card#1")  # MCP and A2A calls may take other steps before their own.


@dataclass(frozen=True, slots=True)
class Consent:
    """What an approver said besides yes. It is empty if nobody was asked."""

    by: str = ""
    comment: str | None = None
    args: JsonObject | None = None  # The arguments to use in place of those that were asked for.

    def remark(self) -> str | None:
        """What a model is told with the call's result."""
        parts = [] if self.args is None else [f"changed its arguments to {as_text(self.args)}"]
        parts += [f"said: {self.comment}"] if self.comment else []
        return f"{self.by} approved this call, and {', and '.join(parts)}" if parts else None


async def require_approval(
    scope: Scope,
    approval: Approval | None,
    names: JsonObject,
    args: Json,
    *,
    exposed_by: str | None = None,
    **shown: Json,
) -> Consent:
    """Wait at `:approval` for a person to approve `args`, if the approval's guard is true or cannot be evaluated.

    With `exposed_by`, the untrusted tool that may have shaped the call, it asks whatever the guard says. An approver
    may change the arguments if `shown` has their `schema`. A rejection raises a `ToolError` with the code `rejected`.
    """
    notes = []
    if exposed_by:
        notes.append(f"Asked because a model has read output of {exposed_by}, which is untrusted.")
        shown["untrusted"] = exposed_by
    # Once approval was requested, the answer decides the call, even if the guard would now be false.
    elif not scope.was_reached(STEP):
        try:
            if approval is None or not await off_loop(guard, approval.when, names):
                return Consent()
        except StepError as error:
            notes.append(f"(asked because the approval's guard failed: {error.message})")
    approval = approval or Approval()
    if isinstance(approval.when, str) and not notes:
        shown["when"] = approval.when
    try:
        message = "" if approval.message is None else await off_loop(render_text, approval.message, names)
    except StepError as error:
        message = f"(the approval's message failed: {error.message})"
    answer = await scope.wait_for_approval(
        STEP,
        args,
        timeout_s=approval.timeout,
        permission=approval.permission,
        message=" ".join([message, *notes]).strip() or None,
        **shown,
    )
    if not answer["approved"]:
        reason = f"{answer['by']} rejected it: {answer.get('comment') or ''}".removesuffix(": ")
        raise ToolError(reason, code="rejected", details={"by": answer["by"]})
    # Release 0.1.0 showed no schema and kept comments from the model, and its runs must make the same requests.
    asked = scope.run.state.requests[paths.join(scope.path, STEP)]
    comment = answer.get("comment") if "schema" in asked.data.get("shown", ()) else None
    return Consent(answer["by"], comment, answer.get("args"))


async def require_approval_if_exposed(scope: Scope, args: Json, **shown: Json) -> Consent:
    """For a call that reaches outside and has no policy of its own, such as sending mail or running a workflow."""
    exposed_by = None if was_made(scope) else untrusted.exposure(scope)
    return await require_approval(scope, None, {}, args, exposed_by=exposed_by, **shown)


def was_made(scope: Scope) -> bool:
    """Whether the call at this place has begun. It then keeps its recorded steps, whatever a deploy has changed."""
    return any(map(scope.was_reached, _FIRST_STEPS)) or scope.path in scope.run.state.scopes
