"""`hames.Agent`: a model with tools, in a bounded loop. It needs no project, and may also be defined in one."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Generic, Literal, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from hames.api.blocking import call_blocking
from hames.api.events import Event
from hames.api.model import Model
from hames.api.standalone import Body, Standalone
from hames.context import Duration, warn_of_listed_message
from hames.definitions.agents import AgentSpec, AgentTable, Builtin
from hames.definitions.base import Known, label_of
from hames.definitions.keywords import from_keywords
from hames.errors import ModelError, UsageError
from hames.journal.values import Json, JsonObject, Usage
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope, refuse_in_workflow_body
from hames.models.outputs import output_type
from hames.runtime.objects import PythonAgent
from hames.runtime.python_workflow import Concurrency, Debounce, PythonWorkflow, Rate
from hames.services import Services
from hames.tools.python import PythonTool, tool
from hames.typed_call import TypedCall

T = TypeVar("T")
Output_co = TypeVar("Output_co", covariant=True, default=Any)


@dataclass(frozen=True)
class AgentResult(Generic[Output_co]):
    """What one turn of an agent gave, why it stopped, and what it cost."""

    output: Output_co  # If the agent stopped at a limit, this is its work so far instead: {text, results}.
    stop_reason: str
    usage: Usage


class AgentOptions(TypedDict, total=False):
    """The keys of an agent file's `[agent]` table."""

    instructions: str  # The system prompt, which is a template.
    instructions_file: str
    description: str  # What callers and other agents are told about it.
    version: str | float | None
    temperature: float | None
    max_tokens: int | None  # For each reply.
    builtins: Sequence[Builtin]  # Tools that Hames itself provides.
    skills: str | PathLike[str]  # A folder of skills, each a folder with a SKILL.md.
    knowledge: Sequence[str]  # The entries of `[knowledge]` in hames.toml that it may search.
    memory: Literal["user"] | None  # Remember facts about each user across their threads.
    params: JsonObject | None  # A JSON Schema for its params.
    output_schema: JsonObject | None
    goal: str | bool | None  # A guard. Once it holds, the agent concludes.
    max_steps: int  # The most model calls in one turn.
    budget: Mapping[str, float | None]  # The most `tokens` or `usd` for one turn.
    timeout: Duration | None  # Working time. Waiting does not count.
    on_limit: Literal["stop", "ask"]
    context: Mapping[str, object]  # How its context window is managed.
    workspace: Mapping[str, object]  # The limits of `files` and `shell`.
    code: Mapping[str, object]  # The limits of `code`.
    concurrency: int | Concurrency | None  # These three limit the agent's runs.
    rate: Rate | None
    debounce: Debounce | None


class AgentArguments(AgentOptions, total=False):
    model: Model | str | None  # A `hames.Model` or, in a project, an entry's name.
    tools: Sequence[object]  # Functions, workflows, other agents and, in a project, names and globs.
    handoffs: Sequence["Agent | str"]  # Agents that may take over the conversation, or their names.
    stages: Sequence[Mapping[str, Any]]


class Agent(PythonAgent, Generic[Output_co]):
    """A model with tools, in a bounded loop. `output` is a type or a JSON Schema; without one, it answers in text."""

    @overload
    def __init__(self: "Agent[T]", name: str, *, output: type[T], **keys: Unpack[AgentArguments]) -> None: ...
    @overload
    def __init__(self: "Agent[str]", name: str, *, output: None = None, **keys: Unpack[AgentArguments]) -> None: ...
    @overload
    def __init__(self: "Agent[Json]", name: str, *, output: object, **keys: Unpack[AgentArguments]) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        model: Model | str | None = None,
        tools: Sequence[object] = (),
        handoffs: Sequence["Agent | str"] = (),
        output: object = None,
        stages: Sequence[Mapping[str, Any]] = (),
        **keys: Unpack[AgentOptions],
    ) -> None:
        if not isinstance(model, Model | str | None):
            raise UsageError("hames.Agent: model must be a hames.Model, or the name of an entry in hames.toml")
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise UsageError(f"hames.Agent: tools must be a list, not {tools!r}")
        if not isinstance(handoffs, list | tuple) or not all(isinstance(each, Agent | str) for each in handoffs):
            raise UsageError(f"hames.Agent: handoffs must be a list of agents or their names, not {handoffs!r}")
        self.model = model
        self.handoffs = list(handoffs)
        self.tools = [_as_tool(each) for each in tools]
        self._output = output_type(output)
        table = {
            "name": name,
            "model": f"agent:{name}" if isinstance(model, Model) else model or "default",
            "tools": [_ref(each) for each in self.tools],
            "handoffs": [_ref(each) for each in handoffs],
            "output_schema": self._output.schema,
        }
        agent = from_keywords(AgentTable, {**table, **keys}, "hames.Agent")
        self.spec = from_keywords(AgentSpec, {"agent": agent, "stages": list(stages)}, "hames.Agent")
        self._standalone: Standalone = model._standalone if isinstance(model, Model) else Standalone()

    def __repr__(self) -> str:
        return f"Agent({self.spec.name!r})"

    def with_args(self, message: str | None = None, params: Mapping[str, object] | None = None) -> TypedCall[Output_co]:
        """A turn of this agent, whose result arrives as its `output` type."""
        return TypedCall(self, params or {}, message, self._output.adapter)

    async def run(
        self, message: str | None = None, params: Mapping[str, Any] | None = None, *, deps: object = None
    ) -> AgentResult[Output_co]:
        """One turn, kept in memory only. Stopping at a limit is a result; any other failure raises.

        `deps` is what its tools get as `call.deps`.
        """
        finish, usage = await self._standalone.run(self._turn("Agent.run", message, params, deps))
        if finish.error and not finish.stop_reason:
            raise finish.error
        output = finish.output if finish.error else self._typed(finish.output)
        return AgentResult(output, finish.stop_reason or "", usage)

    def run_sync(
        self, message: str | None = None, params: Mapping[str, Any] | None = None, *, deps: object = None
    ) -> AgentResult[Output_co]:
        """As `run`, for code that is not async. It may be called from many threads."""
        return call_blocking(lambda: self.run(message, params, deps=deps))

    def stream(
        self, message: str | None = None, params: Mapping[str, Any] | None = None, *, deps: object = None
    ) -> AsyncGenerator[Event]:
        """As `run`, but give the turn's events. The last is `run.ended`, and its `output` is the answer as JSON."""
        return self._standalone.stream(self._turn("Agent.stream", message, params, deps))

    def _turn(self, called: str, message: str | None, params: Mapping[str, Any] | None, deps: object) -> Body:
        refuse_in_workflow_body(called, "ctx.agent")
        warn_of_listed_message(message)

        async def body(services: Services, scope: Scope) -> Finish:
            services, scope.run.deps = services.including(self), deps
            tools = [*services.tools.names(), *(each.label for each in services.tools.tools)]
            known = Known(tools, services.agents, services.workflow_objects, services.models.names())
            if problems := list(self.spec.problems(known)):
                raise _mistakes(problems)
            request = {"params": scope.run.to_json(params or {}, "params"), "message": message}
            return await services.invoke(scope, self.spec.name, request)

        return body

    def _typed(self, output: Any) -> Any:
        if problems := self._output.problems(output):
            raise ModelError(f"the answer is not valid: {'; '.join(problems)}", code="invalid_output")
        return self._output.build(output)


def _as_tool(value: object) -> str | PythonTool | PythonWorkflow | Agent:
    if isinstance(value, str | PythonTool | PythonWorkflow | Agent):
        return value
    if callable(value):
        return tool(value)
    shown = repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"  # It may hold a key.
    raise UsageError(f"hames.Agent: {shown} is no function, workflow, agent or name of a tool")


def _ref(given: str | PythonTool | PythonWorkflow | Agent) -> str:
    """A tool keeps its version, or a higher one of the same name would be called in its place."""
    if isinstance(given, PythonTool):
        return label_of(given.spec.name, given.spec.version)
    if isinstance(given, PythonWorkflow):
        return given.name
    return given if isinstance(given, str) else given.spec.name


def _mistakes(problems: Sequence[tuple[Sequence[str | int], str]]) -> UsageError:
    lines = (f"{'.'.join(map(str, place)).removeprefix('agent.')}: {message}" for place, message in problems)
    return UsageError(f"hames.Agent: {'; '.join(lines)}", code="bad_definition")
