"""A workflow file whose tasks have an `undo` is a saga.

A resume skips the tasks that have finished, so each task records its undo's call as soon as it has its result.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from hames.definitions.templates.render import off_loop, render
from hames.definitions.workflow.graph import Graph
from hames.definitions.workflow.tasks import Task, Undo
from hames.errors import StepError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.together import sagas
from hames.services import Services

_RECORD = ":undo"


async def perform_undoably(
    scope: Scope, task: Task, undo: Undo, names: JsonObject, perform: Callable[[Scope], Awaitable[Json]]
) -> Json:
    action, call = sagas.Action(), None
    try:
        with sagas.acting(scope, action) as inner:
            output = await perform(inner)
            try:
                args = await off_loop(render, undo.args, names | {"output": output, task.name: output})
                call = {"tool": undo.tool, "args": args}
            except StepError as error:  # The task has done its work, and the undo may never be needed.
                call = {"error": error.message}
        return output
    finally:
        sagas.remember(scope, _RECORD, action, call)


def saga_of(services: Services, scope: Scope, graph: Graph) -> sagas.Saga | None:
    tasks = [name for name, node in graph.nodes.items() if node.task.undo]

    def actions() -> Iterator[sagas.Action]:
        for action, call in sagas.remembered(scope, tasks):
            action.undo = partial(_undo, services, call) if call else None
            yield action

    return sagas.Saga(scope, actions) if tasks else None


async def _undo(services: Services, call: JsonObject, scope: Scope) -> None:
    if "error" in call:
        advice = "The run keeps the files that it started with, so undo the task by hand, and resolve this as done"
        raise StepError(f"the undo's args cannot be made: {call['error']}. {advice}", code="template")
    await services.tools.call(scope, ":call", call["tool"], call["args"])
