"""A child run as its parent holds it, in Python and in workflow files."""

from functools import partial
from typing import Generic, TypeVar, cast

from hames.definitions.flow import checked_priority, start_time
from hames.journal import paths
from hames.journal.values import Json, JsonObject, checked_tags, require_label
from hames.kernel.scope import Scope, current_scope
from hames.kernel.together.children import NewChild, cancel_child, child_result, signal_child, start_child
from hames.services import ChildOptions, Services
from hames.store.records import require_unreserved
from hames.tools import untrusted
from hames.typed_call import TypedCall

Result_co = TypeVar("Result_co", covariant=True)


async def start(
    services: Services, scope: Scope, name: str, target: object, request: JsonObject, options: ChildOptions
) -> JsonObject:
    """`target` is a name or a Python object, and `request` holds its `name`, its `params` and any `message`."""
    run = scope.run

    def check() -> NewChild:
        new = services.linker.check_child(run, target, request)
        if options.id is not None:
            new.id = require_label(options.id, "a run's id")
            require_unreserved(new.id)
        new.tags, new.detached = checked_tags(options.tags), options.detach
        new.priority = run.record.priority if options.priority is None else checked_priority(options.priority)
        new.not_before = None if options.start_at is None else start_time(options.start_at, run.clock.now())
        new.context |= inherited(scope)
        return new

    return await start_child(scope, name, request | ({"id": options.id} if options.id else {}), check)


async def result(scope: Scope, name: str, child: JsonObject) -> Json:
    return await child_result(scope, name, child, partial(untrusted.adopt_mark_of, scope))


def inherited(scope: Scope) -> JsonObject:
    """What a child or a new generation starts with, besides what the kernel passes on."""
    mark = untrusted.mark_of(scope.run.state)
    return {untrusted.MARK: mark} if mark else {}


class ChildRun(Generic[Result_co]):
    """What `ctx.start` returns. Each of its methods is a step of the parent."""

    def __init__(self, started: JsonObject, name: str, root: Scope, call: TypedCall[Result_co] | None) -> None:
        self._started = started
        self._name = name
        self._root = root
        self._call = call

    @property
    def id(self) -> str:
        return str(self._started["id"])

    async def result(self) -> Result_co:
        """The child's output. The parent is parked meanwhile. Raises `StepError` if the child fails or is cancelled."""
        output = await result(self._scope, f"result of {self._name}", self._started)
        return await self._call.result_from(output, self._root.run.read_file) if self._call else cast(Result_co, output)

    async def signal(self, name: str, data: object = None) -> None:
        """Send the child a signal, exactly once."""
        signal, value = require_label(name, "a signal's name"), self._root.run.to_json(data, "the signal's data")
        await signal_child(self._scope, f"{paths.escape(signal)} to {self._name}", self._started, signal, value)

    async def cancel(self) -> None:
        """Ask the child to stop. Await `result` to know when it has."""
        await cancel_child(self._scope, f"cancel {self._name}", self._started)

    @property
    def _scope(self) -> Scope:
        return current_scope.get() or self._root
