"""Workflows, agents, tools and hooks that are defined in Python, sorted by kind."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hames.definitions.agents import AgentSpec
from hames.runtime.python_workflow import PythonWorkflow
from hames.tools.hooks import Hook
from hames.tools.python import PythonTool


class PythonAgent:
    """What the runtime needs of a `hames.Agent`, which lives a layer above."""

    spec: AgentSpec
    tools: Sequence[object]
    model: Any


@dataclass(slots=True)
class PythonObjects:
    """Of two with one name and version, the later one counts."""

    workflows: dict[str, PythonWorkflow] = field(default_factory=dict)
    agents: dict[str, PythonAgent] = field(default_factory=dict)
    tools: dict[tuple[str, str | None], PythonTool] = field(default_factory=dict)
    hooks: list[Hook] = field(default_factory=list)

    def add(self, values: Iterable[object]) -> None:
        """Values of any other kind are passed over."""
        for value in values:
            if isinstance(value, PythonWorkflow):
                _ = value.signature  # so that a bad one is reported with its file
                self.workflows[value.name] = value
            elif isinstance(value, PythonTool):
                self.tools[value.spec.name, value.spec.version] = value
            elif isinstance(value, Hook) and not any(map(value.repeats, self.hooks)):
                self.hooks.append(value)
            elif isinstance(value, PythonAgent) and self.agents.get(value.spec.name) is not value:
                self.agents[value.spec.name] = value
                # What it holds itself comes last, and so wins over what its agents hold under the same names.
                self.add(each for each in value.tools if isinstance(each, PythonAgent))
                self.add(each for each in value.tools if not isinstance(each, PythonAgent))
                self.agents |= {each.spec.name: each for each in (*value.tools, value) if isinstance(each, PythonAgent)}

    def including(self, values: Iterable[object]) -> "PythonObjects":
        more = PythonObjects(dict(self.workflows), dict(self.agents), dict(self.tools), list(self.hooks))
        more.add(values)
        return more
