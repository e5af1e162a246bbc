"""The services that a running program may call. The runtime builds a set for each snapshot of the definitions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from hames.definitions.agents import AgentSpec
from hames.definitions.flow import StartTime
from hames.definitions.loading.project import Project
from hames.journal.values import Json, JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.kernel.together.children import NewChild
from hames.kernel.view import RunView
from hames.models.media.calls import MediaModels
from hames.models.pipeline import ModelPipeline
from hames.retrieval.engine import Retrieval
from hames.tools.gate import Gate


@dataclass(frozen=True, slots=True)
class Services:
    project: Project
    models: ModelPipeline
    tools: Gate
    agents: Mapping[str, AgentSpec]  # Agents from both files and Python code.
    linker: "Linker"
    agent_objects: Mapping[str, object]  # The objects behind the Python agents in `agents`.
    workflow_objects: Mapping[str, object] = field(default_factory=dict)  # Those that were added by `including`.

    @property
    def media(self) -> MediaModels:
        return MediaModels(self.models)

    def agent(self, ref: str) -> AgentSpec | None:
        """The agent `name` or `name@version`."""
        name, _, version = ref.partition("@")
        return (version and self.project.agents.get(ref)) or self.agents.get(name)

    @property
    def retrieval(self) -> Retrieval:
        return self.linker.retrieval

    async def invoke(self, scope: Scope, ref: str, request: JsonObject) -> Finish:
        """Run a workflow or an agent by name in this scope, given {params, message}. The params are checked first."""
        return await self.linker.invoke(self, scope, ref, request)

    def including(self, value: object) -> "Services":
        """These services with one more Python tool, agent or workflow, which hides any other of the same name."""
        return self.linker.including(self, value)


@dataclass(frozen=True, slots=True)
class ChildOptions:
    id: str | None = None
    tags: Mapping[str, str] | None = None
    detach: bool = False
    priority: int | None = None  # By default, the parent's.
    start_at: StartTime | None = None


class Described(Protocol):
    @property
    def version(self) -> str | None: ...

    @property
    def description(self) -> str: ...

    @property
    def params(self) -> JsonObject | None: ...


class Linker(Protocol):
    """Finds programs by name and registers Python objects. The runtime's catalog, a layer above, implements it."""

    retrieval: Retrieval

    async def invoke(self, services: Services, scope: Scope, ref: str, request: JsonObject) -> Finish: ...

    def workflow(self, services: Services, ref: str) -> Described | None: ...

    def check_child(self, parent: RunView, target: object, request: JsonObject) -> NewChild: ...

    async def run_plan(self, services: Services, scope: Scope, params: JsonObject) -> Json: ...

    def including(self, services: Services, value: object) -> Services: ...
