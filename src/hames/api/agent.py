"""`hames.Agent`: a model with tools, in a bounded loop. It needs no project, and may also be defined in one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hames.api.model import Model
from hames.api.standalone import Standalone
from hames.definitions.agents import AgentSpec, AgentTable
from hames.definitions.base import Known, label_of
from hames.definitions.keywords import from_keywords
from hames.errors import ModelError, UsageError
from hames.journal.values import Usage
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope, refuse_in_workflow_body
from hames.models.outputs import output_type
from hames.runtime.objects import PythonAgent
from hames.services import Services
from hames.tools.python import PythonTool, tool


@dataclass(frozen=True, slots=True)
class AgentResult:
    output: Any  # at a limit, the work so far: {text, results}
    stop_reason: str
    usage: Usage


class Agent(PythonAgent):
    """Takes the keys of an agent file's `[agent]` table, and its `stages`.

    `model` is a `hames.Model` or, in a project, an entry's name. `tools` holds functions, other agents and, in a
    project, names and globs. `output` is a type or a JSON Schema.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model | str | None = None,
        tools: Sequence[Any] = (),
        output: Any = None,
        stages: Sequence[Mapping[str, Any]] = (),
        **keys: Any,
    ) -> None:
        if not isinstance(model, Model | str | None):
            raise UsageError("hames.Agent: model must be a hames.Model, or the name of an entry in hames.toml")
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise UsageError(f"hames.Agent: tools must be a list, not {tools!r}")
        self.model = model
        self.tools = [_as_tool(each) for each in tools]
        self._output = output_type(output)
        table = {
            "name": name,
            "model": f"agent:{name}" if isinstance(model, Model) else model or "default",
            "tools": [_ref(each) for each in self.tools],
            "output_schema": self._output.schema,
        }
        agent = from_keywords(AgentTable, table | keys, "hames.Agent")
        self.spec = from_keywords(AgentSpec, {"agent": agent, "stages": list(stages)}, "hames.Agent")
        self._standalone: Standalone = model._standalone if isinstance(model, Model) else Standalone()

    def __repr__(self) -> str:
        return f"Agent({self.spec.name!r})"

    async def run(self, message: str | None = None, params: Mapping[str, Any] | None = None) -> AgentResult:
        """One turn, kept in memory only. Stopping at a limit is a result; any other failure raises."""
        refuse_in_workflow_body("Agent.run", "ctx.agent")

        async def body(services: Services, scope: Scope) -> Finish:
            services = services.including(self)
            tools = [*services.tools.names(), *(each.label for each in services.tools.tools)]
            known = Known(tools, services.agents, (), services.models.names())
            if problems := list(self.spec.problems(known)):
                raise _mistakes(problems)
            request = {"params": scope.run.to_json(params or {}, "params"), "message": message}
            return await services.invoke(scope, self.spec.name, request)

        finish, usage = await self._standalone.run(body)
        if finish.error and not finish.stop_reason:
            raise finish.error
        output = finish.output if finish.error else self._typed(finish.output)
        return AgentResult(output, finish.stop_reason or "", usage)

    def _typed(self, output: Any) -> Any:
        if problems := self._output.problems(output):
            raise ModelError(f"the answer is not valid: {'; '.join(problems)}", code="invalid_output")
        return self._output.build(output)


def _as_tool(value: object) -> "str | PythonTool | Agent":
    if isinstance(value, str | PythonTool | Agent):
        return value
    if callable(value):
        return tool(value)
    raise UsageError(f"hames.Agent: {value!r} is no function, agent or name of a tool")


def _ref(given: "str | PythonTool | Agent") -> str:
    """A tool keeps its version, or a higher one of the same name would be called in its place."""
    if isinstance(given, PythonTool):
        return label_of(given.spec.name, given.spec.version)
    return given if isinstance(given, str) else given.spec.name


def _mistakes(problems: Sequence[tuple[Sequence[str | int], str]]) -> UsageError:
    lines = (f"{'.'.join(map(str, place)).removeprefix('agent.')}: {message}" for place, message in problems)
    return UsageError(f"hames.Agent: {'; '.join(lines)}", code="bad_definition")
