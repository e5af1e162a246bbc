"""What each type of task does. A new type is a class in `workflows_tasks` and a row in `PERFORMERS`."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from hames.definitions.base import seconds
from hames.definitions.workflows_tasks import (
    AgentTask,
    EmailTask,
    HttpGetTask,
    PlanTask,
    SleepTask,
    Task,
    ToolTask,
    ValueTask,
    WaitTask,
    WorkflowTask,
)
from hames.errors import StepError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject
from hames.services import Services
from hames.workflows import prompts
from hames.workflows.audio import audio
from hames.workflows.call import STEP, Call

# The host ends before any template begins, so no data can have a say in it.
_WRITTEN_HOST = re.compile(r"https?://[^/?#{]+([/?#]|\Z)", re.IGNORECASE)


class Performer(NamedTuple):
    perform: Callable[[Call[Any]], Awaitable[Json]]
    is_call: bool = False  # it makes one call, and applies the task's `timeout` and `retries` to that call's attempts
    is_read: bool = False  # it changes nothing, so a result that fails its `assert` may be asked for again


async def _tool(call: Call[ToolTask]) -> Json:
    task, args = call.task, _table(call, "args")
    result = await call.services.tools.call(
        call.scope, STEP, task.tool, args, timeout_s=task.timeout, retries=task.retries
    )
    return result.output


async def _agent(call: Call[AgentTask]) -> Json:
    return await _invoke(call, call.task.agent, call.text("message"))


async def _workflow(call: Call[WorkflowTask]) -> Json:
    return await _invoke(call, call.task.workflow, None)


async def _invoke(call: Call[Task], name: str, message: str | None) -> Json:
    finish = await call.services.invoke(call.scope, name, {"params": _table(call, "params"), "message": message})
    if finish.error:
        raise finish.error
    return finish.output


async def _plan(call: Call[PlanTask]) -> Json:
    from hames.workflows.planner import run_plan  # a plan runs as a workflow, so the planner imports this module

    task, goal = call.task, call.text("goal") or ""
    return await run_plan(call.services, call.scope, goal, tools=task.tools, model=task.model, review=task.review)


async def _wait(call: Call[WaitTask]) -> Json:
    task, signal = call.task, call.text("signal")
    if not signal:
        raise StepError("the signal's name is empty", code="bad_value")
    return await call.scope.wait_for_signal(STEP, signal, schema=task.data_schema, timeout_s=task.timeout)


async def _sleep(call: Call[SleepTask]) -> None:
    try:
        duration_s = seconds(call.given["duration"])
    except ValueError as error:
        raise StepError(str(error), code="bad_value") from None
    await call.scope.sleep(STEP, duration_s)


async def _value(call: Call[ValueTask]) -> Json:
    return call.given["value"]


async def _http_get(call: Call[HttpGetTask]) -> Json:
    task = call.task
    return await call.services.tools.http_get(
        call.scope,
        STEP,
        call.given["url"],
        headers=call.given["headers"],
        trusted=bool(_WRITTEN_HOST.match(task.url)),
        timeout_s=task.timeout,
        retries=task.retries,
    )


async def _email_send(call: Call[EmailTask]) -> Json:
    return await call.services.tools.send_email(
        call.scope,
        STEP,
        to=call.given["to"],
        subject=call.text("subject"),
        body=call.text("body"),
        attachments=call.given["attachments"],
        timeout_s=call.task.timeout,
        retries=call.task.retries,
    )


def _table(call: Call[Task], key: str) -> JsonObject:
    table = call.given[key]
    if not isinstance(table, dict):
        raise StepError(f"{key} must be a table, not {shorten(str(call.text(key)), 100)}", code="bad_value")
    return table


PERFORMERS = {
    "llm": Performer(prompts.llm, is_call=True, is_read=True),
    "image": Performer(prompts.image, is_call=True, is_read=True),
    "audio": Performer(audio, is_call=True, is_read=True),
    "decision": Performer(prompts.decision, is_call=True, is_read=True),
    "tool": Performer(_tool, is_call=True),
    "http_get": Performer(_http_get, is_call=True, is_read=True),
    "email_send": Performer(_email_send, is_call=True),
    "agent": Performer(_agent),
    "workflow": Performer(_workflow),
    "plan": Performer(_plan),
    "wait": Performer(_wait),
    "sleep": Performer(_sleep),
    "value": Performer(_value),
}


def only_reads(services: Services, task: Task) -> bool:
    if isinstance(task, ToolTask):
        return services.tools.describe(task.tool).effect == "read"
    return PERFORMERS[task.type].is_read
