"""An agent's file: its instructions, tools and limits, its context budget and its stages."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from hames.definitions.base import NAME, VERSION, BudgetSpec, Duration, Known, Schema, Spec, Text
from hames.definitions.flow import FlowKeys
from hames.definitions.loading.locations import Findings, Location
from hames.definitions.loading.sources import FileTemplate
from hames.definitions.skills import SkillFolder
from hames.definitions.templates.render import Guard, Template, TextTemplate, references
from hames.definitions.wording import unknown
from hames.journal.values import Json, JsonObject

TEMPLATE_NAMES = ("params", "results", "run")
# A signal with this name carries a person's new message to an agent that is already running.
REDIRECT_SIGNAL = "message"

Builtin: TypeAlias = Literal["ask_user", "todos", "files", "shell", "code"]
BUILTIN_TOOLS = (
    *("ask_user", "write_todos", "load_skill", "run_code", "search_knowledge", "remember", "forget"),
    *("write_file", "read_file", "edit_file", "list_files", "search_files", "shell"),
)


class ContextSpec(Spec):
    share: float = Field(0.6, gt=0, le=0.95, description="The part of the model's window that a request may fill")
    result_tokens: int = Field(4000, ge=50, description="A longer result becomes a preview and a handle")
    summary_model: str | None = Field(None, description="By default, the agent's own model")
    recall: int | None = Field(None, ge=0, le=50, description="The most archived passages that a message brings back")
    prefetch: int = Field(0, ge=0, le=5, description="Passages of its knowledge that each turn begins with")
    vectors: bool = Field(True, description="Search by meaning too, if the memory extra is installed")
    images: bool = Field(True, description="Show the model the images among the params and the results")
    route_above: int = Field(20, ge=1, description="With more tools than this, only some are offered")
    offer: int = Field(10, ge=1, description="How many tools are offered above route_above")


class WorkspaceSpec(Spec):
    max_mb: int = Field(32, ge=1, le=1024, description="The size of all files together")
    max_files: int = Field(2000, ge=1, le=50_000)
    timeout: Duration = Field(120, gt=0, description="For each shell command")
    memory_mb: int = Field(1024, ge=16, description="For each process of a shell command")


class CodeSpec(Spec):
    timeout: Duration = Field(10, gt=0, description="A script's own working time; its tool calls do not count")
    memory_mb: int = Field(256, ge=1)
    max_calls: int = Field(200, ge=1, le=10_000, description="Tool calls in one script")


class Reminder(Spec):
    after: Duration = Field(gt=0)
    every: Duration | None = Field(None, gt=0)
    tool: str
    args: dict[str, Template] = Field({})


class StageWait(Spec):
    signal: str = Field(min_length=1, max_length=200)
    data_schema: Schema | None = Field(None, alias="schema")
    timeout: Duration | None = None
    remind: Reminder | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"signal": value} if isinstance(value, str) else value


class Transition(Spec):
    to: str
    when: Guard = Field(True, description="By default, taken once the stage has nothing more to do")


class Stage(Spec):
    name: str = Field(pattern=NAME)
    instructions: TextTemplate = ""
    tools: list[str] = Field([])
    next: list[Transition] = Field([])
    wait: StageWait | None = None
    final: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.final and self.next:
            raise ValueError("a final stage has no next")
        return self


class AgentTable(FlowKeys):
    name: str = Field(pattern=NAME)
    version: Text | None = Field(None, pattern=VERSION)
    description: str = ""
    instructions: TextTemplate = ""
    instructions_file: FileTemplate | None = None
    model: str = "default"
    temperature: float | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, gt=0, description="For each reply")
    tools: list[str] = Field([], description="Names or globs of tools, and names of workflows and other agents")
    handoffs: list[str] = Field([], description="Agents that may take over the conversation")
    builtins: list[Builtin] = Field([], description="Tools that Hames itself provides")
    skills: SkillFolder | None = Field(None, description="A folder of skills, each a folder with a SKILL.md")
    knowledge: list[str] = Field([], description="The entries of [knowledge] in hames.toml that it may search")
    memory: Literal["user"] | None = Field(None, description="Remember facts about each user across their threads")
    params: Schema | None = None
    output_schema: Schema | None = None
    goal: Guard | None = None
    max_steps: int = Field(20, ge=1, description="Model turns")
    budget: BudgetSpec = Field(default_factory=BudgetSpec)
    timeout: Duration | None = Field(None, gt=0, description="Working time; waiting does not count")
    on_limit: Literal["stop", "ask"] = "stop"
    context: ContextSpec = Field(default_factory=ContextSpec)
    workspace: WorkspaceSpec = Field(default_factory=WorkspaceSpec)
    code: CodeSpec = Field(default_factory=CodeSpec)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.instructions and self.instructions_file is not None:
            raise ValueError("give instructions or instructions_file, not both")
        return self

    @property
    def has_workspace(self) -> bool:
        return "files" in self.builtins or "shell" in self.builtins


class AgentSpec(Spec):
    agent: AgentTable
    stages: list[Stage] = Field([])

    @property
    def name(self) -> str:
        return self.agent.name

    @property
    def version(self) -> str | None:
        return self.agent.version

    @property
    def description(self) -> str:
        return self.agent.description

    @property
    def params(self) -> JsonObject | None:
        return self.agent.params

    @property
    def model(self) -> str:
        return self.agent.model

    @property
    def instructions(self) -> str:
        return self.agent.instructions_file or self.agent.instructions

    def stage(self, name: str | None) -> Stage:
        """The stage with this name, or else the first. An agent without stages gets one that holds all its tools."""
        stages = self.stages or [Stage(name="main", tools=self.agent.tools)]
        return next((stage for stage in stages if stage.name == name), stages[0])

    def refs(self, stage: Stage, tools: Iterable[str]) -> dict[str, str]:
        """The tools that a stage may call, mapping the name that the model sees to `name` or `name@version`."""
        tools = list(tools)
        own = expand(self.agent.tools, tools)
        chosen = expand(stage.tools, own or tools)
        return {name: ref if "@" in ref else own.get(name, ref) for name, ref in chosen.items()}

    def problems(self, known: Known) -> Findings:
        agent = self.agent
        for place, model in ((("model",), agent.model), (("context", "summary_model"), agent.context.summary_model)):
            if model and model not in known.models:
                yield ("agent", *place), unknown("model", model, known.models)
        yield from _tool_problems(("agent", "tools"), agent.tools, known)
        for index, ref in enumerate(agent.handoffs):
            if ref.partition("@")[0] == agent.name:
                yield ("agent", "handoffs", index), "an agent cannot hand off to itself"
            elif ref not in known.agents:
                yield ("agent", "handoffs", index), unknown("agent", ref, known.agents)
        results = {name for stage in self.stages or [self.stage(None)] for name in self.refs(stage, known.tools)}
        results |= {stage.wait.signal for stage in self.stages if stage.wait}
        results |= {"search_knowledge"} if agent.knowledge else set()
        results |= {"remember", "forget"} if agent.memory else set()
        for where, template in self._templates():
            yield from _name_problems(where, template, results, known)
        for index, stage in enumerate(self.stages):
            yield from self._stage_problems(("stages", index), stage, known)

    def warnings(self) -> Findings:
        entered = {move.to for stage in self.stages for move in stage.next if move.to != stage.name}
        for index, stage in enumerate(self.stages):
            if index and stage.name not in entered:
                yield ("stages", index), f"no transition leads to the stage '{stage.name}'"
        if self.agent.tools and self.stages and not any(stage.tools for stage in self.stages):
            yield ("agent", "tools"), "no stage lists a tool, so none can be called"

    def _templates(self) -> Iterable[tuple[Location, Json]]:
        yield ("agent", "instructions_file" if self.agent.instructions_file else "instructions"), self.instructions
        yield ("agent", "goal"), self.agent.goal
        for index, stage in enumerate(self.stages):
            yield ("stages", index, "instructions"), stage.instructions
            yield from ((("stages", index, "next", n, "when"), move.when) for n, move in enumerate(stage.next))
            if stage.wait and stage.wait.remind:
                yield ("stages", index, "wait", "remind", "args"), stage.wait.remind.args

    def _stage_problems(self, place: Location, stage: Stage, known: Known) -> Findings:
        names = [each.name for each in self.stages]
        if self.stage(stage.name) is not stage:
            yield (*place, "name"), f"two stages are named '{stage.name}'"
        for index, move in enumerate(stage.next):
            if move.to not in names:
                yield (*place, "next", index, "to"), unknown("stage", move.to, names)
        own = expand(self.agent.tools, known.tools)
        for index, ref in enumerate(stage.tools):
            if own and (not (found := expand([ref], own)) or found.keys() - own.keys()):
                yield (*place, "tools", index), unknown("tool", ref, own) + "; a stage picks among the agent's tools"
        if not own:
            yield from _tool_problems((*place, "tools"), stage.tools, known)
        if stage.wait and stage.wait.remind and not known.has_tool(stage.wait.remind.tool):
            yield (*place, "wait", "remind", "tool"), unknown("tool", stage.wait.remind.tool, known.tools)


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def expand(patterns: Sequence[str], names: Iterable[str]) -> dict[str, str]:
    """Expand names and globs, in order, into a mapping from plain name to `name` or `name@version`."""
    listed = sorted(names)
    refs: dict[str, str] = {}
    for pattern in patterns:
        if is_glob(pattern):
            refs |= {name: name for name in listed if name not in refs and fnmatchcase(name, pattern)}
        else:
            refs[pattern.partition("@")[0]] = pattern
    return refs


def _tool_problems(place: Location, patterns: Sequence[str], known: Known) -> Findings:
    for index, ref in enumerate(patterns):
        matches = is_glob(ref) and expand([ref], known.tools)
        if not (matches or known.has_tool(ref) or ref in known.agents or ref in known.workflows):
            yield (*place, index), unknown("tool", ref, [*known.tools, *known.agents, *known.workflows])


def _name_problems(place: Location, template: Json, results: set[str], known: Known) -> Findings:
    """Report unknown names. Under `is defined`, a misspelt result would otherwise be silently false for ever."""
    for name, *fields in sorted(references(template)):
        if name not in TEMPLATE_NAMES:
            yield place, unknown("name", name, TEMPLATE_NAMES)
        elif name == "results" and fields and fields[0] not in results and not hasattr(dict, fields[0]):
            unreachable = f"results.{fields[0]} can never come, since no stage or list of tools here offers that tool"
            yield place, unreachable if known.has_tool(fields[0]) else unknown("result", fields[0], results)
