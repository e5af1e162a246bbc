"""Imports a project's Python files, and collects the workflows, agents, tools and hooks that they define."""

import hashlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.abc import MetaPathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from hames.definitions.agents import AgentSpec
from hames.errors import HamesError, Problem, UsageError
from hames.journal.values import JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.runtime.deps import DepsFunction
from hames.runtime.python_workflow import PythonWorkflow
from hames.services import Services
from hames.tools.hooks import Hook
from hames.tools.python import PythonTool


class PythonAgent:
    """The part of `hames.Agent` that the runtime needs. That class is in a higher layer, so it cannot be imported."""

    spec: AgentSpec
    tools: Sequence[object]
    handoffs: Sequence[object] = ()
    model: Any
    # Another framework's agent runs its own loop, and has tools that the project does not list.
    own_turn: Callable[[Services, Scope, JsonObject], Awaitable[Finish]] | None = None
    own_tools: Sequence[str] = ()


@dataclass(slots=True)
class PythonObjects:
    """Python objects by kind. A later object replaces an earlier one of the same name (and, for a tool, version)."""

    workflows: dict[str, PythonWorkflow] = field(default_factory=dict)
    agents: dict[str, PythonAgent] = field(default_factory=dict)
    tools: dict[tuple[str, str | None], PythonTool] = field(default_factory=dict)
    hooks: list[Hook] = field(default_factory=list)
    deps: DepsFunction | None = None

    def add(self, values: Iterable[object]) -> None:
        """Add the workflows, tools, hooks and agents among `values`, and ignore everything else."""
        for value in values:
            if isinstance(value, PythonWorkflow):
                _ = value.signature  # Read it now, so that a bad signature is reported with its file.
                self.workflows[value.name] = value
            elif isinstance(value, PythonTool):
                self.tools[value.spec.name, value.spec.version] = value
            elif isinstance(value, DepsFunction):
                if self.deps and self.deps.origin != value.origin:
                    raise UsageError("a project may mark only one function @hames.deps", code="bad_definition")
                self.deps = value
            elif isinstance(value, Hook) and not any(map(value.repeats, self.hooks)):
                self.hooks.append(value)
            elif isinstance(value, PythonAgent) and self.agents.get(value.spec.name) is not value:
                for target in value.handoffs:
                    if isinstance(target, PythonAgent) and target.own_turn:
                        raise UsageError(cannot_take_over(target.spec.name), code="bad_definition")
                self.agents[value.spec.name] = value
                # The agent's own tools are added last, so they replace its sub-agents' tools of the same names.
                others = [each for each in (*value.handoffs, *value.tools) if isinstance(each, PythonAgent)]
                self.add(others)
                self.add(each for each in value.tools if not isinstance(each, PythonAgent))
                self.agents |= {each.spec.name: each for each in (*others, value)}

    def including(self, values: Iterable[object]) -> "PythonObjects":
        more = PythonObjects(dict(self.workflows), dict(self.agents), dict(self.tools), list(self.hooks))
        more.add(values)
        more.deps = more.deps or self.deps
        return more


def cannot_take_over(name: str) -> str:
    return f"{name} is an adapted agent, so it cannot take over in a handoff; list it among the tools instead"


def import_files(folder: Path, files: Sequence[Path]) -> tuple[PythonObjects, list[Problem]]:
    """Return the objects at the top level of each file, and a problem for each file that cannot be imported."""
    objects, problems = PythonObjects(), []
    if files and str(folder) not in sys.path:
        sys.path.append(str(folder))
    if files and _AgentsFolder(folder / "agents") not in sys.meta_path:
        sys.meta_path.append(_AgentsFolder(folder / "agents"))
    package = _package_for(folder, files)
    for file in files:
        name = ".".join((package, *file.relative_to(folder).with_suffix("").parts))
        try:
            objects.add(list(vars(sys.modules.get(name) or _execute(name, file)).values()))
        except (Exception, SystemExit) as error:
            problems.append(_import_problem(error, file, folder))
    return objects, problems


@dataclass(frozen=True)
class _AgentsFolder(MetaPathFinder):
    """The OpenAI Agents SDK is imported as `agents` too. With it installed, `agents.x` is still a project's file."""

    folder: Path

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        is_inside = name.rpartition(".")[0] == "agents"
        return importlib.machinery.PathFinder.find_spec(name, [str(self.folder)]) if is_inside else None


def _package_for(folder: Path, files: Sequence[Path]) -> str:
    """Make the folder a package, so that relative imports work. An edit changes its name, forcing a new import."""
    digest = hashlib.sha256(bytes(folder))
    for file in files:
        digest.update(file.read_bytes())
    name = f"hames_project_{digest.hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _execute(name: str, file: Path) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), name.rpartition(".")[0]
    try:
        # Compile the source here, since cached bytecode misses an edit that keeps the length and is within one second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_problem(error: BaseException, file: Path, folder: Path) -> Problem:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    message = error.message if isinstance(error, HamesError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename == str(file):
        lines, message = [error.lineno], f"SyntaxError: {error.msg}"
    return Problem(file.relative_to(folder).as_posix(), f"line {lines[-1]}" if lines else "", message)
