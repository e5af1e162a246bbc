"""A `Catalog` joins one version of a project's definitions with its Python objects, and finds a `Runnable` by name."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from hames.definitions.agents import AgentSpec
from hames.definitions.base import Known, Registry, label_of
from hames.definitions.flow import FlowKeys, flow_of
from hames.definitions.loading.project import Project, check_project
from hames.definitions.schema.checks import check_params
from hames.definitions.wording import unknown
from hames.definitions.workflow.spec import WorkflowSpec
from hames.errors import DefinitionError, NotFound, Problem, UsageError
from hames.evals.rollouts import TOOL_PREFIX
from hames.evals.trials import run_trial
from hames.journal import blobs
from hames.journal.blobs import Blob
from hames.journal.secrets import Secrets
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.kernel.together.children import NewChild
from hames.kernel.view import RunView
from hames.models.media.calls import MediaModels
from hames.models.pipeline import ModelPipeline, OneModel
from hames.retrieval.engine import Retrieval
from hames.runtime.objects import PythonAgent, PythonObjects, cannot_take_over
from hames.runtime.python_workflow import PythonWorkflow
from hames.services import Services
from hames.tools.embed import embed_tool
from hames.tools.gate import Gate
from hames.tools.hub import ToolHub
from hames.tools.python import PythonTool
from hames.workflows.program import run_workflow


@dataclass(frozen=True, slots=True)
class Runnable:
    name: str
    kind: str  # One of workflow, agent, python, tool, plan and trial.
    run: Callable[[Services, Scope, JsonObject], Awaitable[Finish]]  # The last argument is {params, message}.
    version: str | None = None
    description: str = ""
    params: JsonObject | None = None  # A JSON Schema.
    tasks: list[str] = field(default_factory=list)
    spec: WorkflowSpec | AgentSpec | None = None
    source: object = None  # The Python workflow or agent that this was made from, if any.
    flow: FlowKeys | None = None


class Catalog:
    def __init__(
        self,
        project: Project,
        objects: PythonObjects,
        discovered: JsonObject,
        models: ModelPipeline,
        hub: ToolHub,
        retrieval: Retrieval,
        versions: Mapping[str, str] | None = None,
    ) -> None:
        """`versions` maps a name to the version that a rollout has chosen for it."""
        self.project = project
        self.objects = objects
        self.discovered = discovered
        self.secrets = Secrets(project.settings.secrets | project.secrets, project.settings.public)
        self.retrieval = retrieval
        self._hub = hub
        self._found: dict[str, Runnable] = {}
        self._versions = versions or {}
        self._variants: dict[bytes, Catalog] = {}
        agents = {spec.name: spec for spec in (*project.agents, *(agent.spec for agent in objects.agents.values()))}
        for name in self._versions:
            if name in agents and (chosen := project.agents.get(self._with_chosen_version(name))):
                agents[name] = chosen
        gate = Gate.of(hub, project, list(objects.tools.values()), objects.hooks, discovered)
        gate.built_in["embed"] = embed_tool(MediaModels(models))
        gate.adapted_tools = [tool for agent in objects.agents.values() for tool in agent.own_tools]
        gate.versions = {
            key.removeprefix(TOOL_PREFIX): version
            for key, version in self._versions.items()
            if key.startswith(TOOL_PREFIX)
        }
        self.services = Services(project, _with_models_of(objects, models), gate, agents, self, objects.agents)

    @functools.cached_property
    def snapshot(self) -> Blob:
        """What a run needs to finish on these definitions. Python code and hames.toml are always today's."""
        return Blob.of(encode({"sources": dict(self.project.sources), "discovered": self.discovered}))

    def find(self, ref: str) -> Runnable:
        """Find a workflow or an agent by `name` or `name@version`."""
        if ref not in self._found:
            self._found[ref] = self._look_up(self._with_chosen_version(ref))
        return self._found[ref]

    def versions(self, name: str, *, tool: bool = False) -> list[str]:
        """List the versions that a rollout can choose between, lowest first."""
        if tool:
            return [each.version for each in Registry(self.services.tools.tools).versions(name) if each.version]
        specs = self.project.workflows.versions(name) or self.project.agents.versions(name)
        return [spec.version for spec in specs if spec.version]

    def for_run(self, started: JsonObject) -> "Catalog":
        """Return this catalog with the `versions` and the single `model` that the run's start event names, if any."""
        versions, model = started.get("versions"), started.get("model")
        if not (versions or model):
            return self
        if (key := encode([versions, model])) not in self._variants:
            models = self.services.models.with_hook(OneModel(model)) if model else self.services.models
            self._variants[key] = Catalog(
                self.project, self.objects, self.discovered, models, self._hub, self.retrieval, versions
            )
        return self._variants[key]

    def find_to_resume(self, ref: str) -> Runnable:
        """Like `find`, but raise if the definition names a Python tool or a model that no longer exists."""
        runnable = self.find(ref)
        if self.problems and runnable.spec and runnable.name not in self.objects.agents:
            file = self.project.file_of(runnable.spec)
            if own := [problem for problem in self.problems if problem.file == file]:
                raise DefinitionError(own)
        return runnable

    def entries(self) -> list[Runnable]:
        return [self.find(name) for name in self._names()]

    @property
    def problems(self) -> list[Problem]:
        """The errors that involve several definitions, such as a reference to a missing tool."""
        return self._findings[0]

    @property
    def warnings(self) -> list[Problem]:
        return self._findings[1]

    @functools.cached_property
    def _findings(self) -> tuple[list[Problem], list[Problem]]:
        services, project = self.services, self.project
        gate = services.tools
        tools = [
            *gate.names(),
            *gate.built_in,
            *(tool.label for tool in gate.tools),
            *(f"{server}.*" for server in gate.absent),
        ]
        agents = [*services.agents, *_labels(project.agents)]
        workflows = [*self.objects.workflows, *_labels(project.workflows)]
        problems, warnings = check_project(project, Known(tools, agents, workflows, services.models.names()))
        tool_warnings = [Problem("", "", message) for message in (*gate.warnings(), *gate.idle_hooks(services.agents))]
        problems += self._handoffs_to_adapted_agents()
        return [*problems, *gate.problems(), *self._name_clashes()], [*warnings, *tool_warnings]

    def _names(self) -> list[str]:
        return sorted({*self.objects.workflows, *self.services.agents, *(spec.name for spec in self.project.workflows)})

    def _name_clashes(self) -> Iterator[Problem]:
        for spec in (*self.project.workflows, *self.project.agents):
            if spec.name in self.objects.workflows or spec.name in self.objects.agents:
                yield Problem(self.project.file_of(spec), "name", f"a Python file defines {spec.name!r} too")

    def _handoffs_to_adapted_agents(self) -> Iterator[Problem]:
        for spec in self.services.agents.values():
            for ref in spec.agent.handoffs:
                if (target := self.objects.agents.get(ref.partition("@")[0])) and target.own_turn:
                    file = f"agent {spec.name}" if spec.name in self.objects.agents else self.project.file_of(spec)
                    yield Problem(file, "agent.handoffs", cannot_take_over(ref))

    def _with_chosen_version(self, ref: str) -> str:
        version = self._versions.get(ref)
        return label_of(ref, version) if version and version in self.versions(ref) else ref

    def _look_up(self, ref: str) -> Runnable:
        name, _, version = ref.partition("@")
        if (function := self.objects.workflows.get(name)) and version in ("", function.version):
            return from_function(function)
        if (agent := self.objects.agents.get(name)) and version in ("", agent.spec.version):
            return from_agent_object(agent)
        if workflow := self.project.workflows.get(ref):
            return _from_workflow(workflow)
        if spec := self.project.agents.get(ref):
            return _from_agent(spec)
        raise NotFound(unknown("workflow or agent", ref, self._names()))

    async def invoke(self, services: Services, scope: Scope, ref: str, request: JsonObject) -> Finish:
        if isinstance(agent := services.agent_objects.get(ref.partition("@")[0]), PythonAgent):
            runnable = self.find(ref) if agent is self.objects.agents.get(agent.spec.name) else from_agent_object(agent)
        elif isinstance(workflow := services.workflow_objects.get(ref.partition("@")[0]), PythonWorkflow):
            runnable = from_function(workflow)
        else:  # A definition file uses the project's tools and agents, whatever Python objects its caller has.
            runnable, services = self.find(ref), self.services
        if ref in self._versions:
            scope.note({"type": "version", "name": ref, "version": runnable.version})
        params = check_params(runnable.params, request.get("params") or {})
        if runnable.kind == "agent" and scope.path and not scope.has_history():
            given = {"message": request.get("message"), "params": params}
            scope.note({"type": "agent", "name": runnable.name, "data": given})
        return await runnable.run(services, scope, request | {"params": params})

    def workflow(self, services: Services, ref: str) -> Runnable | None:
        name = ref.partition("@")[0]
        if isinstance(workflow := services.workflow_objects.get(name), PythonWorkflow):
            return from_function(workflow)
        return self.find(ref) if name in self.objects.workflows or self.project.workflows.get(ref) else None

    def check_child(self, parent: RunView, target: object, request: JsonObject) -> NewChild:
        """A child runs on its parent's definitions. A Python object that is not the project's is bound to it."""
        objects, record = self.objects, parent.record
        is_known = isinstance(target, str) or any(
            target is each for known in (objects.workflows, objects.agents, objects.tools) for each in known.values()
        )
        if isinstance(target, PythonTool):
            runnable = from_tool(target.spec.name, target.spec.version) if is_known else from_tool_object(target)
        elif isinstance(target, PythonWorkflow | PythonAgent) and not is_known:
            runnable = from_function(target) if isinstance(target, PythonWorkflow) else from_agent_object(target)
        else:
            runnable = self.find(request["name"])
        if "message" in request and runnable.kind != "agent":
            raise UsageError(f"{runnable.name} is not an agent, so it takes params and no message")
        asked = blobs.only(request, "message") | {"params": check_params(runnable.params, request["params"])}
        names = {"params": asked["params"], "run": {"user": record.username, "tenant": record.tenant, "thread": None}}
        new = NewChild(runnable.name, runnable.kind if is_known else "python", runnable.version, asked)
        new.flow, new.bound = (
            flow_of(
                None if "eval" in parent.state.started.data else runnable.flow, runnable.name, names, debounces=False
            ),
            None if is_known else runnable,
        )
        new.context = {"tasks": runnable.tasks} | ({"agent": True} if new.bound and runnable.kind == "agent" else {})
        return new

    async def run_plan(self, services: Services, scope: Scope, params: JsonObject) -> Json:
        from hames.workflows.planner import run_plan  # Imported late, since most processes never plan.

        return await run_plan(services, scope, **params)

    def including(self, services: Services, value: object) -> Services:
        added = PythonObjects().including([value])
        return replace(
            services,
            models=_with_models_of(added, services.models),
            tools=services.tools.including(added.tools.values()),
            agents={**services.agents, **{name: agent.spec for name, agent in added.agents.items()}},
            agent_objects={**services.agent_objects, **added.agents},
            workflow_objects={**services.workflow_objects, **added.workflows},
        )


def _with_models_of(objects: PythonObjects, models: ModelPipeline) -> ModelPipeline:
    for agent in objects.agents.values():
        if not (agent.model is None or isinstance(agent.model, str)):
            models = models.with_model(agent.spec.model, agent.model)
    return models


def from_agent_object(agent: PythonAgent) -> Runnable:
    """The agent runs with its own tools, model and sub-agents, even if the project has others of the same names."""
    runnable = _from_agent(agent.spec)

    def run(services: Services, scope: Scope, request: JsonObject) -> Awaitable[Finish]:
        return (agent.own_turn or runnable.run)(services.including(agent), scope, request)

    return replace(runnable, run=run, source=agent)


def from_function(workflow: PythonWorkflow) -> Runnable:
    params = workflow.signature.input_schema
    return Runnable(
        workflow.name,
        "python",
        workflow.run,
        workflow.version,
        workflow.description,
        params,
        source=workflow,
        flow=workflow.flow,
    )


def from_tool(name: str, version: str | None) -> Runnable:
    """Make a run that consists of one direct call of a tool."""

    async def run(services: Services, scope: Scope, request: JsonObject) -> Finish:
        async def call(task: Scope) -> Json:
            return (await services.tools.call(task, ":call", label_of(name, version), request["params"])).output

        return Finish((await scope.child("call", call, type="tool")).value)

    return Runnable(name, "tool", run, version)


def from_tool_object(tool: PythonTool) -> Runnable:
    """A direct call of a tool that the project does not have."""
    runnable = from_tool(tool.spec.name, tool.spec.version)

    def run(services: Services, scope: Scope, request: JsonObject) -> Awaitable[Finish]:
        return runnable.run(services.including(tool), scope, request)

    return replace(runnable, run=run, source=tool)


async def _plan(services: Services, scope: Scope, request: JsonObject) -> Finish:
    return Finish(await services.linker.run_plan(services, scope, request["params"]))


PLAN = Runnable("plan", "plan", _plan)
TRIAL = Runnable("trial", "trial", run_trial)


def _from_workflow(spec: WorkflowSpec) -> Runnable:
    def run(services: Services, scope: Scope, request: JsonObject) -> Awaitable[Finish]:
        return run_workflow(services, scope, spec, request["params"])

    tasks = [task.name for task in spec.tasks]
    return Runnable(spec.name, "workflow", run, spec.version, spec.description, spec.params, tasks, spec, flow=spec.dag)


def _from_agent(spec: AgentSpec) -> Runnable:
    def run(services: Services, scope: Scope, request: JsonObject) -> Awaitable[Finish]:
        from hames.agents.loop import run_agent  # Imported late, since most processes run no agent.

        return run_agent(
            services, scope, spec, request["params"], request.get("message"), remember="remember" in request
        )

    return Runnable(spec.name, "agent", run, spec.version, spec.description, spec.params, spec=spec, flow=spec.agent)


def _labels(registry: Registry[WorkflowSpec] | Registry[AgentSpec]) -> list[str]:
    return [ref for spec in registry.all_versions() for ref in {spec.name, label_of(spec.name, spec.version)}]
