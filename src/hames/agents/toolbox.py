"""The tools that an agent may call in its stage, and the subset of them that its model is shown."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from hames.agents import routing
from hames.agents.builtins.code import code_tool
from hames.agents.builtins.contract import Feature
from hames.definitions.agents import AgentSpec, Stage
from hames.definitions.schema.checks import explain, violations
from hames.errors import ToolError
from hames.journal.frozen import Frozen
from hames.journal.values import Json, JsonObject, to_json
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.messages import ToolDefinition
from hames.models.outputs import json_text
from hames.models.tokens import estimate, estimate_tool, estimate_tools
from hames.services import Services
from hames.tools.approvals import Consent, require_approval_if_exposed
from hames.tools.contract import ToolInfo, ToolResult

KEPT_IN_USE = 3  # Routing keeps the most recently called tools, so that "do it again" works.
FOUND_PER_SEARCH = 5
MAX_AGENT_DEPTH = 5

InUse: TypeAlias = Callable[[], Sequence[str]]  # It returns the tools that the window shows calls of, latest first.


class Toolbox:
    def __init__(self, services: Services, spec: AgentSpec, stage: Stage, features: Feature) -> None:
        """The tools of `features` are offered in every stage and never routed. A listed tool hides one of its name."""
        self.stage = stage
        self.refs = spec.refs(stage, services.tools.names())
        self.tools = {name: info for name, ref in self.refs.items() if (info := _describe(services, ref))}
        self.agents = {name for name in self.tools if _is_agent(services, name)}
        self.workflows = {name for name in self.tools if _workflow_as_tool(services, self.refs[name])}
        self.is_routed = False
        self.script_results: JsonObject = {}  # The latest output of each tool that a script called.
        built_in = [*features.tools, *features.direct_tools]
        self._has_code = "code" in spec.agent.builtins
        if self._has_code:
            effects = {name: tool.effect for name, tool in self.tools.items()}
            effects |= {tool.name: tool.effect for tool in features.tools if tool.name not in self.refs}
            built_in.append(code_tool(spec.agent.code, effects, self.call, self._keep_results))
        self.built_in = {tool.name: tool for tool in built_in if tool.name not in self.refs}
        self._services = services
        self._gate = services.tools
        self._settings = spec.agent.context
        self._retrieval = services.retrieval
        self._always = [
            _frozen({"name": name, "description": tool.policy.description, "input_schema": tool.policy.schemas.input})
            for name, tool in self.built_in.items()
        ]
        self._always_tokens = sum(map(estimate, self._always))
        self._usable: list[ToolInfo] = []
        self._definitions: dict[str, ToolDefinition] = {}  # Those of the usable tools.
        self._definition_tokens = 0
        self._found: list[str] = []  # Tools that the model's own searches found, latest first.
        self._ranking: tuple[str, list[str]] | None = None  # The user's intent, and the best tools for it.

    async def call(self, scope: Scope, step: str, tool: str, args: JsonObject) -> ToolResult:
        """Call one of `refs` or `built_in`, for the model or its script."""
        if tool in self.agents or tool in self.workflows:
            return await self._delegate(scope.within(step), tool, args)
        return await self._gate.call(scope, step, self.built_in.get(tool) or self.refs[tool], args)

    async def offer(self, scope: Scope, intent: str, in_use: InUse, tokens: int) -> list[ToolDefinition]:
        """Return definitions that fit in `tokens`, in a fixed order, without tools that are down or forbidden."""
        return [*await self._route(scope, intent, in_use, tokens - self._always_tokens), *self._always]

    async def _route(self, scope: Scope, intent: str, in_use: InUse, tokens: int) -> list[ToolDefinition]:
        withheld = await self._withheld(scope)
        usable = [tool for name, tool in self.tools.items() if name not in withheld]
        if usable != self._usable:
            self._usable = usable
            self._definitions = {tool.name: _frozen(self._definition(tool)) for tool in usable}
            self._definition_tokens = estimate_tools([*self._definitions.values()])
        definitions = self._definitions
        is_too_long = bool(definitions) and self._definition_tokens > tokens
        self.is_routed = len(definitions) > self._settings.route_above or is_too_long
        if not self.is_routed:
            return list(definitions.values())
        if self._ranking is None or self._ranking[0] != intent:
            step = Step("route", {}, lambda attempt: self.rank(attempt, intent, 2 * self._settings.offer))
            self._ranking = intent, await scope.step(":route", step)
        chosen: set[str] = set()
        for name in dict.fromkeys([*self._found[:FOUND_PER_SEARCH], *in_use()[:KEPT_IN_USE], *self._ranking[1]]):
            if (
                name in definitions
                and len(chosen) < self._settings.offer
                and estimate_tool(definitions[name]) <= tokens
            ):
                chosen.add(name)
                tokens -= estimate_tool(definitions[name])
        return [each for name, each in definitions.items() if name in chosen]

    async def rank(self, attempt: Attempt, text: str, limit: int) -> list[str]:
        """Call this inside a step, because its result can vary."""
        retrieval, use_vectors = self._retrieval, self._settings.vectors
        ranked, attempt.detail["search"] = await routing.rank(retrieval, self._usable, text, use_vectors=use_vectors)
        return [tool.name for tool in ranked[:limit]]

    def keep_offering(self, names: Sequence[str]) -> None:
        self._found = [*names, *self._found]

    def _keep_results(self, outputs: JsonObject) -> None:
        self.script_results |= {name: output for name, output in outputs.items() if self.keeps_result(name)}

    def keeps_result(self, name: str) -> bool:
        """Whether templates and guards see this tool's output in `results`."""
        return name in self.tools or name in ("search_knowledge", "remember", "forget")

    def _definition(self, tool: ToolInfo) -> ToolDefinition:
        """A script uses a tool's output unseen, so its author is told the shape."""
        is_program = tool.name in self.agents or tool.name in self.workflows
        if not self._has_code or is_program or not (schema := self._gate.find(self.refs[tool.name]).output_schema):
            return definition(tool)
        return definition(tool) | {"description": f"{tool.description} Returns: {json_text(schema)}".strip()}

    async def _delegate(self, place: Scope, name: str, args: JsonObject) -> ToolResult:
        """A workflow's own steps may do anything, so after untrusted input its call is approved as an effect is."""
        is_agent, schema, consent = name in self.agents, self.tools[name].input_schema, Consent()
        if not (is_agent or violations(schema, args)):
            consent = await require_approval_if_exposed(place, args, tool=name, schema=schema)
        given = args if consent.args is None else consent.args

        async def invoke(scope: Scope) -> Json:
            if scope.path.count("/tool#") > MAX_AGENT_DEPTH:
                raise ToolError(f"agents may call agents {MAX_AGENT_DEPTH} deep; do this yourself", code="too_deep")
            require_valid(name, given, schema)
            request = {"params": given.get("params"), "message": given["message"]} if is_agent else {"params": given}
            finish = await self._services.invoke(scope, self.refs[name], request)
            if finish.error:
                raise finish.error
            return finish.output

        finished = await place.child("", invoke, type="agent" if is_agent else "workflow")
        return ToolResult(finished.value, remark=consent.remark())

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


def require_valid(tool: str, args: JsonObject, schema: JsonObject) -> None:
    if found := violations(schema, args):
        raise ToolError(f"bad arguments for {tool}: {explain(found)}", code="bad_arguments")


def definition(tool: ToolInfo) -> ToolDefinition:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}


def _frozen(definition: ToolDefinition) -> ToolDefinition:
    return Frozen(to_json(definition, f"the definition of {definition['name']}"))


def _is_agent(services: Services, name: str) -> bool:
    return name in services.agents and name not in services.tools.names()


def _describe(services: Services, ref: str) -> ToolInfo | None:
    """Return None for a tool of an optional server that is down."""
    if _is_agent(services, ref.partition("@")[0]) and (agent := services.agent(ref)):
        return _agent_as_tool(agent)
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
