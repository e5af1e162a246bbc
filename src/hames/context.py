"""Durable Python: the `Context` through which a workflow's body takes steps."""

import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeAlias, TypedDict, Unpack, cast, get_args, overload
from uuid import UUID

from typing_extensions import TypeVar

from hames import children
from hames.children import ChildRun
from hames.definitions.agents import AgentSpec
from hames.definitions.base import Effect, label_of, seconds
from hames.definitions.flow import StartTime
from hames.definitions.models import OnOverflow
from hames.definitions.schema.checks import check_params, written_schema_mistake
from hames.definitions.templates.render import off_loop, render_text
from hames.definitions.tools import NamedTool
from hames.errors import UsageError
from hames.journal import paths
from hames.journal.values import File, Json, JsonObject, encode, is_plain_scalar, to_json
from hames.kernel.scope import Body, Scope, current_scope
from hames.kernel.steps import Attempt, Step, is_async
from hames.kernel.together import sagas
from hames.kernel.together.children import continue_as_new
from hames.kernel.together.races import race
from hames.models.outputs import output_type
from hames.models.router import GivenModel
from hames.retrieval.results import Found
from hames.services import ChildOptions, Services
from hames.tools.python import PythonTool
from hames.typed_call import TypedCall

T = TypeVar("T")
Item = TypeVar("Item")
Duration: TypeAlias = float | str | timedelta

Deps_co = TypeVar("Deps_co", covariant=True, default=Any)

MAX_MAP_ITEMS = 100_000
MAX_PROGRESS_BYTES = 2000
# This blocks the run. The effect may have happened by then, and if the run failed nothing would undo it.
_MISUSED_SAGA = "saga.do needs a call that takes a step, with no inner await: saga.do(ctx.tool(...), undo=...)"
_EFFECTS = get_args(Effect)


class AskOptions(TypedDict, total=False):
    system: str | None
    files: Sequence[File | JsonObject]  # Pictures or documents to show the model.
    temperature: float | None
    max_tokens: int | None
    on_overflow: OnOverflow  # What to do with a prompt that does not fit the context window.
    timeout: Duration | None  # For each attempt.
    retries: int | None


class LlmOptions(AskOptions, total=False):
    model: str | GivenModel | None  # An entry of hames.toml, or a `hames.Model`.
    name: str  # The name of the step.


class ChildKeywords(TypedDict, total=False):
    id: str | None  # If a run has this id and the same request, that run is the child.
    tags: Mapping[str, str] | None
    detach: bool
    priority: int | None  # By default, this run's.
    start_at: StartTime | None


class Context(Generic[Deps_co]):
    """Records everything that a workflow's body does that could give a different result on resume."""

    def __init__(self, services: Services, scope: Scope, params_schema: JsonObject | None = None) -> None:
        self._services = services
        self._params_schema = params_schema
        self._root = scope
        self._patches: dict[str, bool] = {}
        self._is_remembering = False
        current_scope.set(scope)

    @property
    def user(self) -> str:
        """Who started the run."""
        return self._root.run.record.username

    @property
    def run_id(self) -> str:
        return self._root.run.record.id

    @property
    def deps(self) -> Deps_co:
        """What the runtime's dependencies function built for this run. Use it inside steps."""
        return cast(Deps_co, self._root.run.deps)

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        effect: Effect,
        retries: int = 0,
        timeout: Duration | None = None,
        **kwargs: Any,
    ) -> Json:
        """Call a function, sync or async, unless the journal has its result. The result is JSON either way."""
        if effect not in _EFFECTS:
            raise UsageError(f"the effect of step {name!r} must be read, idempotent or once, not {effect!r}")
        if not callable(function):
            raise UsageError(f"step {name!r} needs a function and its arguments, not the result of calling one")
        request: JsonObject = {
            "args": [arg if is_plain_scalar(arg) else _as_json(self._unless_deps(arg)) for arg in args]
        }
        if kwargs:
            request["kwargs"] = _as_json({key: self._unless_deps(value) for key, value in kwargs.items()})
        step = Step("function", request, partial(_call_function, function, args, kwargs), effect)
        step.timeout_s, step.retries = _timeout_s(timeout), retries
        step.needs_thread = not is_async(function)
        return await self._scope.step(_step_name(name), step)

    async def run(self, call: TypedCall[T]) -> T:
        """Make a call that `with_args` built, inside this run, and return its result as the declared type."""
        if not isinstance(call, TypedCall):
            raise UsageError(f"ctx.run takes what `with_args` returns, such as my_tool.with_args(1), and not {call!r}")
        if isinstance(call.target, PythonTool):
            output = await self.tool(call.target, call.params)
        elif isinstance(getattr(call.target, "spec", None), AgentSpec):
            output = await self.agent(call.target, call.message or "", call.params)
        else:
            ref = str(vars(call.target)["name"])
            output = await self._invoke(self._services.including(call.target), ref, "workflow", call.params, {})
        return await call.result_from(output, self._root.run.read_file)

    async def tool(self, tool: Any, args: Mapping[str, Any] | None = None) -> Json:
        """Call a tool through the gate. `tool` is a name, `name@version` or a `@hames.tool` function."""
        services, ref = self._resolve(tool)
        scope = self._scope
        given = scope.run.to_json(args or {}, f"the arguments of {ref}")
        return (await services.tools.call(scope, _step_name(ref.partition("@")[0]), ref, given)).output

    async def search_knowledge(self, name: str, text: str, limit: int = 5) -> list[Found]:
        """Passages of a knowledge base, best first, with `id`, `source`, `page`, `heading` and `text`."""
        from hames.retrieval.knowledge import search_step  # Most processes read no documents.

        return await search_step(self._services.retrieval, self._scope, "search_knowledge", name, text, limit)

    @overload
    async def llm(
        self,
        prompt: str,
        values: Mapping[str, object] | None = None,
        *,
        output: None = None,
        **options: Unpack[LlmOptions],
    ) -> str: ...
    @overload
    async def llm(
        self, prompt: str, values: Mapping[str, object] | None = None, *, output: type[T], **options: Unpack[LlmOptions]
    ) -> T: ...
    @overload
    async def llm(
        self, prompt: str, values: Mapping[str, object] | None = None, *, output: object, **options: Unpack[LlmOptions]
    ) -> Json: ...
    async def llm(
        self,
        prompt: str,
        values: Mapping[str, object] | None = None,
        *,
        output: object = None,
        model: str | GivenModel | None = None,
        system: str | None = None,
        files: Sequence[File | JsonObject] = (),
        temperature: float | None = None,
        max_tokens: int | None = None,
        on_overflow: OnOverflow = "fail",
        timeout: Duration | None = None,
        retries: int | None = None,
        name: str = "llm",
    ) -> Any:
        """Ask a model, as `Model.ask` does. `model` is an entry of hames.toml or a `hames.Model`."""
        if on_overflow not in get_args(OnOverflow):
            raise UsageError(f"on_overflow must be one of {', '.join(get_args(OnOverflow))}")
        kind, models = output_type(output), self._services.models
        reply = await models.ask(
            self._scope,
            _step_name(name),
            await off_loop(_render_prompt, prompt, values),
            model=model if model is None or isinstance(model, str) else models.router.name_of(model),
            system=system,
            files=self._root.run.to_json(files, "files"),
            output_schema=kind.schema,
            check=kind.problems,
            temperature=temperature,
            max_tokens=max_tokens,
            on_overflow=on_overflow,
            timeout_s=_timeout_s(timeout),
            retries=retries,
        )
        return kind.build(reply)

    async def agent(
        self, agent: Any, message: str, params: Mapping[str, Any] | None = None, *, remember: bool = False
    ) -> Json:
        """Run an agent, by name or as a `hames.Agent`, and return its output. Raises if it stops at a limit.

        With `remember`, the agent takes a turn in the run's thread, if the run has one.
        """
        services, ref = self._resolve(agent)
        warn_of_listed_message(message)
        if not remember:
            return await self._invoke(services, ref, "agent", params, {"message": message})
        if self._is_remembering:
            raise UsageError("agents with remember=True share one conversation, so they cannot run side by side")
        self._is_remembering = True
        try:
            return await self._invoke(services, ref, "agent", params, {"message": message, "remember": True})
        finally:
            self._is_remembering = False

    async def wait(self, signal: str, *, timeout: Duration | None = None, schema: JsonObject | None = None) -> Json:
        """Return the data of the next signal with this name, or raise `WaitTimeout`. The run is parked meanwhile."""
        if schema is not None and (mistake := written_schema_mistake(schema)):
            raise UsageError(f"the schema of the wait {signal!r} is not a valid JSON Schema: {mistake}")
        name, timeout_s = _step_name(signal), _timeout_s(timeout)
        return await self._scope.wait_for_signal(name, signal, schema=schema, timeout_s=timeout_s)

    async def sleep(self, duration: Duration) -> None:
        """Wait on a durable timer. The run parks, so it may sleep for days and through restarts."""
        await self._scope.sleep("sleep", _seconds(duration))

    def now(self) -> datetime:
        """The time in UTC when the run first reached this call."""
        return datetime.fromtimestamp(self._scope.decide("now", self._root.run.clock.now), UTC)

    def uuid(self) -> UUID:
        """A random UUID, which is the same on resume."""
        random = self._root.run.host.random
        return UUID(self._scope.decide("uuid", lambda: str(UUID(int=random.getrandbits(128), version=4))))

    def random(self) -> float:
        """A random number from 0 up to 1, which is the same on resume."""
        return float(self._scope.decide("random", self._root.run.host.random.random))

    def progress(self, value: object) -> None:
        """Show a small JSON value as the run's `progress`. It may be called from inside a step too."""
        progress, scope = to_json(value, "the progress"), self._scope
        if len(encode(progress)) > MAX_PROGRESS_BYTES:
            raise UsageError(f"a run's progress may have {MAX_PROGRESS_BYTES:,} bytes as JSON")
        if threading.get_ident() == scope.run.host.thread_id:
            scope.show_progress(progress)
        else:
            scope.run.host.loop.call_soon_threadsafe(scope.show_progress, progress)

    def patched(self, name: str) -> bool:
        """False in a run that passed this point before the call was added, and True in every other."""
        if name not in self._patches:
            scope, step = self._scope, f"patched {_step_name(name)}"
            # On resume, the first branch to get here may not be the branch that recorded the answer.
            earlier = (each for path, each in scope.run.state.outcomes.items() if path.rpartition("/")[2] == step)
            if recorded := next(earlier, None):
                self._patches[name] = recorded.data["output"]
            else:
                self._patches[name] = scope.decide(step, lambda: not scope.has_passed())
        return self._patches[name]

    async def gather(self, *calls: Awaitable[T]) -> list[T]:
        """Await the calls concurrently. The first failure stops the others and is raised."""
        try:
            return await self._branch_out("gather", [functools.partial(lambda x: x, call) for call in calls], None)
        finally:
            _close_unstarted(calls)

    async def race(self, /, **calls: Awaitable[T]) -> tuple[str, T]:
        """Await the calls concurrently, and give the name and result of the first to end. The others are stopped."""
        if not calls:
            raise UsageError(
                "ctx.race needs named calls, as in ctx.race(reply=ctx.wait('reply'), late=ctx.sleep('1h'))"
            )
        try:
            return await race(self._scope.within("race"), {name: _on_branch(call) for name, call in calls.items()})
        finally:
            _close_unstarted(calls.values())

    def saga(self) -> "Saga":
        """Use it as `async with`. If an error or a cancel leaves the block, what `saga.do` has done is undone."""
        return Saga(self._root)

    @overload
    async def start(self, target: TypedCall[T], **options: Unpack[ChildKeywords]) -> ChildRun[T]: ...
    @overload
    async def start(
        self,
        target: object,
        params: Mapping[str, object] | None = None,
        *,
        message: str | None = None,
        **options: Unpack[ChildKeywords],
    ) -> ChildRun[Json]: ...
    async def start(
        self,
        target: object,
        params: Mapping[str, object] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        tags: Mapping[str, str] | None = None,
        detach: bool = False,
        priority: int | None = None,
        start_at: StartTime | None = None,
    ) -> ChildRun[Json]:
        """Start a child run: a workflow or an agent, by name or as an object. With `detach`, it outlives this run."""
        scope, call = self._scope, target if isinstance(target, TypedCall) else None
        if call and (params is not None or message is not None):
            raise UsageError("a call from with_args already has its arguments, so it takes no params or message")
        if call:
            target, params, message = call.target, call.params, call.message
        ref = target if isinstance(target, str) else getattr(getattr(target, "spec", target), "name", None)
        if not isinstance(ref, str):
            raise UsageError(f"{target!r} is not a name, a @hames.workflow function or a hames.Agent")
        request = {"name": ref, "params": scope.run.to_json(params or {}, "params")}
        request |= {} if message is None else {"message": message}
        name, options = _step_name(ref.partition("@")[0]), ChildOptions(id, tags, detach, priority, start_at)
        started = await children.start(self._services, scope, f"start {name}", target, request, options)
        return ChildRun(started, name, self._root, call)

    async def continue_as_new(self, params: Mapping[str, object] | None = None) -> NoReturn:
        """Begin this workflow again, under the same id and with an empty journal. Unread signals carry over."""
        scope = self._scope
        checked = check_params(self._params_schema, scope.run.to_json(params or {}, "params"))
        await continue_as_new(scope, {"request": {"params": checked}} | children.inherited(scope))

    async def map(
        self, function: Callable[[Item], Awaitable[T]], items: Iterable[Item], *, concurrency: int | None = None
    ) -> list[T]:
        """Like `gather` over `function(item)`, with at most `concurrency` at once. Results keep the items' order."""
        calls = [functools.partial(function, item) for item in itertools.islice(items, MAX_MAP_ITEMS + 1)]
        if len(calls) > MAX_MAP_ITEMS:
            raise UsageError(f"ctx.map takes at most {MAX_MAP_ITEMS:,} items", code="too_many_items")
        if concurrency is not None and concurrency < 1:
            raise UsageError(f"concurrency must be 1 or more, not {concurrency}")
        return await self._branch_out("map", calls, concurrency)

    @property
    def _scope(self) -> Scope:
        return current_scope.get() or self._root

    async def _branch_out(
        self, name: str, calls: Iterable[Callable[[], Awaitable[T]]], concurrency: int | None
    ) -> list[T]:
        async def run_branch(index: int, call: Callable[[], Awaitable[T]], scope: Scope) -> T:
            current_scope.set(scope.within(f"[{index}]"))
            return await call()

        bodies = (functools.partial(run_branch, index, call) for index, call in enumerate(calls))
        return await self._scope.within(name).gather_without_doubt(bodies, concurrency=concurrency)

    async def _invoke(
        self, services: Services, ref: str, kind: str, params: Mapping[str, object] | None, request: JsonObject
    ) -> Json:
        async def run(scope: Scope) -> Json:
            finish = await services.invoke(scope, ref, {"params": scope.run.to_json(params or {}, "params"), **request})
            if finish.error:
                raise finish.error
            return finish.output

        outer = self._scope
        try:
            return (await outer.child(_step_name(ref.partition("@")[0]), run, type=kind)).value
        finally:
            current_scope.set(outer)  # A Python workflow inside has set its own.

    def _unless_deps(self, argument: object) -> object:
        """The dependencies, and the objects that they hold, are recorded by a placeholder."""
        deps = self._root.run.deps
        if deps is None or isinstance(argument, str | int | float | None):
            return argument
        if argument is deps or any(argument is part for part in _parts_of(deps)):
            return "<deps>"
        if type(argument) is dict:
            return {key: self._unless_deps(item) for key, item in argument.items()}
        is_sequence = type(argument) is list or type(argument) is tuple
        return [self._unless_deps(item) for item in cast(Sequence[object], argument)] if is_sequence else argument

    def _resolve(self, target: Any) -> tuple[Services, str]:
        if isinstance(target, str):
            return self._services, target
        spec = getattr(target, "spec", None)
        if not isinstance(spec, NamedTool | AgentSpec):
            raise UsageError(f"{target!r} is not a name, a @hames.tool function or a hames.Agent")
        return self._services.including(target), label_of(spec.name, spec.version)


class Saga:
    """What `ctx.saga()` returns."""

    def __init__(self, root: Scope) -> None:
        self._root = root
        self._saga = sagas.Saga(current_scope.get() or root)

    async def __aenter__(self) -> Self:
        await self._saga.__aenter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._saga.__aexit__(kind, error, traceback)

    async def do(self, call: Awaitable[T], *, undo: Callable[[T], Awaitable[object]]) -> T:
        """Await `call`, such as `ctx.tool(...)`. `undo` is given its result, and makes the call that reverses it."""
        outer, action = current_scope.get() or self._root, sagas.Action()
        try:
            self._saga.require_open()
            if not (inspect.isawaitable(call) and callable(undo)):
                outer.diverge(_MISUSED_SAGA)
            with sagas.acting(outer, action) as scope:
                current_scope.set(scope)
                result = await call
            if not action.paths:
                outer.diverge(_MISUSED_SAGA)
            action.undo = functools.partial(_undo, undo, result)
            return result
        finally:
            current_scope.set(outer)
            self._saga.add(action)
            _close_unstarted([call])


async def _undo(undo: Callable[[T], Awaitable[object]], result: T, scope: Scope) -> None:
    current_scope.set(scope)
    call: object = undo(result)
    if not inspect.isawaitable(call):
        raise UsageError("an undo must return a step, such as ctx.tool(...) or ctx.step(...), so that it is recorded")
    while inspect.isawaitable(call):  # An async undo may return its step, as a lambda does.
        call = await call


def _on_branch(call: Awaitable[T]) -> Body[T]:
    def body(scope: Scope) -> Awaitable[T]:
        current_scope.set(scope)
        return call

    return body


def _close_unstarted(calls: Iterable[object]) -> None:
    """Otherwise Python would warn that they were never awaited."""
    for call in calls:
        if inspect.iscoroutine(call) and inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
            call.close()


def warn_of_listed_message(message: object) -> None:
    if isinstance(message, list | tuple):
        advice = "To give an agent earlier messages, use `await runtime.thread(id).append(messages)`"
        warnings.warn(f"message is a list, so the model gets it as one JSON text. {advice}", stacklevel=3)


def _parts_of(deps: object) -> Iterable[object]:
    if isinstance(deps, Mapping):
        return deps.values()
    if isinstance(deps, tuple):
        return deps
    slots = (getattr(deps, name, None) for name in getattr(type(deps), "__slots__", ()))
    return [*getattr(deps, "__dict__", {}).values(), *slots]


def _as_json(argument: object) -> Json:
    """An argument with no JSON form, such as a connection, is passed as it is and recorded by its type."""
    return to_json(argument, "an argument", lambda value, _: f"<{type(value).__name__}>")


def _render_prompt(prompt: str, values: Mapping[str, Any] | None) -> str:
    if not isinstance(prompt, str):
        raise UsageError(f"a prompt must be text, not a {type(prompt).__name__}")
    if values is None:
        return prompt
    if not isinstance(names := to_json(values, "values"), dict):
        raise UsageError(f"a prompt's values must be a dict of names, not a {type(values).__name__}")
    return render_text(prompt, names)


def _call_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], attempt: Attempt
) -> Awaitable[object]:
    return attempt.call(function, *args, **kwargs)


def _step_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"a step's name must be text, not {name!r}")
    return paths.escape(name)


def _timeout_s(duration: Duration | None) -> float | None:
    return None if duration is None else _seconds(duration)


def _seconds(duration: Duration) -> float:
    try:
        return seconds(duration)
    except ValueError as error:
        raise UsageError(str(error)) from None
