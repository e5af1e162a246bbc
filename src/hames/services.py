"""What a running program may call. The runtime builds one for each snapshot of the definitions."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from hames.definitions.agents import AgentSpec
from hames.definitions.project import Project
from hames.journal.values import JsonObject
from hames.kernel.run import Finish
from hames.kernel.scope import Scope
from hames.models.layer import ModelLayer
from hames.tools.gate import Gate


@dataclass(frozen=True, slots=True)
class Services:
    project: Project
    models: ModelLayer
    tools: Gate
    agents: Mapping[str, AgentSpec]  # those of files and of Python code
    # Runs a workflow or an agent by name in this scope, given {params, message}. It checks the params first.
    invoke: Callable[[Scope, str, JsonObject], Awaitable[Finish]]
    # These services, with one more Python tool or agent.
    including: Callable[[object], "Services"]
