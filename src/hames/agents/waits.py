"""Where an agent hears from people: a stage's signal, a new message, and the question at a limit."""

from functools import partial

from hames.agents.moves import Limit
from hames.definitions.agents import REDIRECT_SIGNAL, Reminder, StageWait
from hames.definitions.templates import off_loop, render
from hames.definitions.templating.engine import as_text
from hames.errors import StepError
from hames.journal.events import Kind
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.tools.gate import Gate


async def wait_for_signal(gate: Gate, scope: Scope, wait: StageWait, names: JsonObject) -> Json:
    place = scope.within("wait")
    async with place.branches() as branches:
        if wait.remind:
            args = await off_loop(render, wait.remind.args, names)
            branches.start(partial(_keep_reminding, gate, wait.remind, args))
        return await place.wait_for_signal("", wait.signal, schema=wait.data_schema, timeout_s=wait.timeout)


async def _keep_reminding(gate: Gate, reminder: Reminder, args: JsonObject, scope: Scope) -> None:
    pause_s: float | None = reminder.after
    while pause_s:
        await scope.sleep(":remind", pause_s, hidden=True)
        try:
            await gate.call(scope, "reminder", reminder.tool, args)
        except StepError:  # it is on record, and the wait goes on
            scope.mark("degraded")
        pause_s = reminder.every


async def new_message(scope: Scope, move_number: int) -> str | None:
    """A message that was sent to the run's own agent while it worked.

    Most moves find none, and record nothing. So a resumed run looks only where it found one, until it has caught up.
    """
    run, name = scope.run, f":message#{move_number}"
    if scope.path:
        return None
    if name not in run.state.outcomes:
        if run.order.has_history_in(""):
            return None
        await run.read_mail_if_any()
        if not any(
            mail.kind == Kind.SIGNAL and mail.data["name"] == REDIRECT_SIGNAL for mail in run.state.mail.values()
        ):
            return None
    signal = await scope.poll_signal(name, REDIRECT_SIGNAL)
    return as_text(signal["data"]) if signal else None


async def may_go_on(scope: Scope, agent: str, limit: Limit) -> bool:
    message = f"The agent {agent} has stopped: {limit.message}. Let it go on?"
    answer = await scope.wait_for_approval("limit", {"agent": agent, "limit": limit.reason}, message=message)
    return bool(answer["approved"])
