"""The tools that an agent may call in its stage, and the subset of them that its model is shown."""

from collections.abc import Sequence

from hames.agents import routing
from hames.definitions.agents import AgentSpec, Stage
from hames.errors import ToolError
from hames.journal.values import JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.messages import ToolDefinition
from hames.models.tokens import estimate
from hames.services import Services
from hames.tools.contract import Tool, ToolInfo

KEPT_IN_USE = 3  # Routing keeps the most recently called tools, so that "do it again" works.
FOUND_PER_SEARCH = 5


class Toolbox:
    def __init__(self, services: Services, spec: AgentSpec, stage: Stage, built_in: Sequence[Tool] = ()) -> None:
        """The `built_in` tools are offered in every stage and never routed. A listed tool hides one of its name."""
        self.stage = stage
        self.refs = spec.refs(stage, services.tools.names())
        self.built_in = {tool.name: tool for tool in built_in if tool.name not in self.refs}
        self.tools = {name: info for name, ref in self.refs.items() if (info := _describe(services, ref))}
        self.agents = {name for name in self.tools if _is_agent(services, name)}
        self.workflows = {name for name in self.tools if _workflow_as_tool(services, self.refs[name])}
        self.is_routed = False
        self._gate = services.tools
        self._settings = spec.agent.context
        self._usable: list[ToolInfo] = []
        self._found: list[str] = []  # Tools that the model's own searches found, latest first.
        self._ranking: tuple[str, list[str]] | None = None  # The user's intent, and the best tools for it.

    async def offer(self, scope: Scope, intent: str, in_use: Sequence[str], tokens: int) -> list[ToolDefinition]:
        """Return definitions that fit in `tokens`, in a fixed order, without tools that are down or forbidden."""
        always = [
            {"name": name, "description": tool.policy.description, "input_schema": tool.policy.schemas.input}
            for name, tool in self.built_in.items()
        ]
        return [*await self._route(scope, intent, in_use, tokens - sum(map(estimate, always))), *always]

    async def _route(self, scope: Scope, intent: str, in_use: Sequence[str], tokens: int) -> list[ToolDefinition]:
        withheld = await self._withheld(scope)
        self._usable = [tool for name, tool in self.tools.items() if name not in withheld]
        definitions = {tool.name: definition(tool) for tool in self._usable}
        is_too_long = bool(definitions) and estimate([*definitions.values()]) > tokens
        self.is_routed = len(definitions) > self._settings.route_above or is_too_long
        if not self.is_routed:
            return list(definitions.values())
        if self._ranking is None or self._ranking[0] != intent:
            step = Step("route", {}, lambda attempt: self.rank(attempt, intent, 2 * self._settings.offer))
            self._ranking = intent, await scope.step(":route", step)
        chosen: set[str] = set()
        for name in dict.fromkeys([*self._found[:FOUND_PER_SEARCH], *in_use[:KEPT_IN_USE], *self._ranking[1]]):
            if name in definitions and len(chosen) < self._settings.offer and estimate(definitions[name]) <= tokens:
                chosen.add(name)
                tokens -= estimate(definitions[name])
        return [each for name, each in definitions.items() if name in chosen]

    async def rank(self, attempt: Attempt, text: str, limit: int) -> list[str]:
        """Call this inside a step, because its result can vary."""
        host, use_vectors = attempt.run.host, self._settings.vectors
        ranked, attempt.detail["search"] = await routing.rank(host, self._usable, text, use_vectors=use_vectors)
        return [tool.name for tool in ranked[:limit]]

    def keep_offering(self, names: Sequence[str]) -> None:
        self._found = [*names, *self._found]

    async def _withheld(self, scope: Scope) -> list[str]:
        if not self.tools:
            return []
        await self._gate.refresh()

        def look() -> list[str]:
            programs = self.agents | self.workflows
            now = {name: self._gate.describe(self.refs[name]) for name in self.tools if name not in programs}
            return [name for name, tool in now.items() if not routing.is_usable(tool, scope.run.may)]

        withheld: list[str] = scope.decide(":withheld", look)
        return withheld


def definition(tool: ToolInfo) -> ToolDefinition:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}


def _is_agent(services: Services, name: str) -> bool:
    return name in services.agents and name not in services.tools.names()


def _describe(services: Services, ref: str) -> ToolInfo | None:
    """Return None for a tool of an optional server that is down."""
    name, _, version = ref.partition("@")
    if _is_agent(services, name):
        return _agent_as_tool((version and services.project.agents.get(ref)) or services.agents[name])
    try:
        return _workflow_as_tool(services, ref) or services.tools.describe(ref)
    except ToolError as error:
        if error.code != "tool_down":
            raise
        return None


def _workflow_as_tool(services: Services, ref: str) -> ToolInfo | None:
    """A tool or an agent of the same name comes first."""
    name = ref.partition("@")[0]
    if name in services.agents or services.tools.has(ref) or not (found := services.linker.workflow(services, ref)):
        return None
    description, schema = found.description or f"Run the workflow {name}.", {"type": "object", **(found.params or {})}
    return ToolInfo(name, found.version, description, schema, "once", None, None, False, "healthy")


def _agent_as_tool(spec: AgentSpec) -> ToolInfo:
    properties: JsonObject = {"message": {"type": "string", "description": "The task, with all that it needs to know"}}
    schema = {"type": "object", "properties": properties, "required": ["message"]}
    if spec.params:
        properties["params"] = spec.params
        schema |= {key: spec.params[key] for key in ("$defs", "definitions") if key in spec.params}
        schema["required"] = ["message", "params"] if spec.params.get("required") else ["message"]
    description = spec.description or f"Hand a task to the agent {spec.name}."
    return ToolInfo(spec.name, spec.version, description, schema, "once", None, None, False, "healthy")
