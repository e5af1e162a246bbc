"""Loads the workflows, agents and tools in a project folder, and finds their problems."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from hames.definitions.agents import AgentSpec
from hames.definitions.base import Known, Registry
from hames.definitions.loading.documents import Document, parse_document, value_at
from hames.definitions.loading.environment import Environment
from hames.definitions.loading.locations import MAX_NESTING, Findings, Location
from hames.definitions.loading.sources import Origin, Sources, command_scripts, read_environment
from hames.definitions.loading.validation import ParsedFile, by_line, describe, validate
from hames.definitions.settings import Settings
from hames.definitions.templates.render import comment_warnings
from hames.definitions.tools import ToolSpec
from hames.definitions.wording import unknown
from hames.definitions.workflow.recursion import CallGraph
from hames.definitions.workflow.spec import MAX_TASKS, TOO_MANY_TASKS, WorkflowSpec
from hames.errors import DefinitionError, Problem

Definition: TypeAlias = WorkflowSpec | AgentSpec | ToolSpec

# For each folder: the spec class of its files, and the table that holds their name and version.
KINDS: dict[str, tuple[type[Definition], Location]] = {
    "workflows": (WorkflowSpec, ("dag",)),
    "agents": (AgentSpec, ("agent",)),
    "tools": (ToolSpec, ()),
}
DEFINITION_SUFFIXES = (".toml", ".yaml", ".yml")
_TASK_HEADER = re.compile(r"^[ \t]*+\[\[[ \t]*+tasks[ \t]*+\]\]", re.MULTILINE)


class Project:
    """The registries hold only valid definitions. Files with problems are kept only so that checks can continue."""

    def __init__(self, folder: Path, settings: Settings, snapshot: Mapping[str, str] | None = None) -> None:
        """Read the folder. Given a run's snapshot of `sources`, read that instead, and only .env from the disk."""
        self.folder = folder
        self.settings = settings
        environment, sources = read_environment(folder, for_replay=settings.for_replay), Sources(folder, snapshot)
        paths = _definition_paths(_files(folder) if snapshot is None else snapshot)
        files = [_read(path, sources, environment) for path in paths]
        # An OpenAPI document may sit beside the tool that names it, and is not a broken definition.
        self.files = [file for file in files if not (file.problems and file.document.path in sources.attached)]
        self.sources = sources.texts
        self.secrets = environment.secrets
        _report_duplicates(self.files)
        valid = [file.spec for file in self.files if not file.problems]
        self.workflows = Registry(spec for spec in valid if isinstance(spec, WorkflowSpec))
        self.agents = Registry(spec for spec in valid if isinstance(spec, AgentSpec))
        self.tools = Registry(spec for spec in valid if isinstance(spec, ToolSpec))

    @property
    def problems(self) -> list[Problem]:
        """The problems found within single files. `check_project` also checks references between files."""
        return [problem for file in self.files for problem in file.problems]

    def file_of(self, spec: object) -> str:
        return next((file.document.path for file in self.files if file.spec is spec), "")


def load_project(folder: Path, settings: Settings, sources: Mapping[str, str] | None = None) -> Project:
    """Load a project, or raise a `DefinitionError` if any file has a problem."""
    project = Project(folder, settings, sources)
    if project.problems:
        raise DefinitionError(project.problems)
    return project


def check_project(project: Project, known: Known) -> tuple[list[Problem], list[Problem]]:
    """Return all problems, both within files and between them, and the warnings."""
    broken = [file.document for file in project.files if file.problems]
    refs = {kind: {*getattr(known, kind), *_possible_refs(broken, kind)} for kind in KINDS}
    known = Known(**refs, models=known.models)
    problems, warnings, calls = [], [], CallGraph(project.workflows)
    for file in project.files:
        document, spec = file.document, file.spec
        found = [each for each in (spec.problems(known) if spec else ()) if not file.is_consequence(*each)]
        found += _unknown_knowledge(spec, project.settings)
        found += calls.endless(spec) if isinstance(spec, WorkflowSpec) else ()
        problems += by_line(file.problems + describe(document, found, project.secrets))
        if spec and not (found or file.problems):
            warnings += describe(document, spec.warnings(), project.secrets)
            if not isinstance(spec, ToolSpec):
                written = spec.model_dump(by_alias=True, exclude_unset=True, serialize_as_any=True, warnings=False)
                warnings += describe(document, comment_warnings(written), project.secrets)
    for name, base in project.settings.knowledge.items():
        if not (project.folder / Path(base.path).expanduser()).is_dir():
            warnings.append(Problem("hames.toml", f"knowledge.{name}.path", f"there is no folder {base.path}"))
    return problems, warnings


def _unknown_knowledge(spec: Definition | None, settings: Settings) -> Findings:
    named: list[tuple[Location, object]] = []
    if isinstance(spec, AgentSpec):
        named = [(("agent", "knowledge", index), name) for index, name in enumerate(spec.agent.knowledge)]
    elif isinstance(spec, WorkflowSpec):
        named = [(("tasks", at, "knowledge"), getattr(task, "knowledge", None)) for at, task in enumerate(spec.tasks)]
    for place, name in named:
        if isinstance(name, str) and name not in settings.knowledge:
            yield place, unknown("knowledge base", name, settings.knowledge)


def python_files(folder: Path) -> list[Path]:
    """The Python files to import. A script that a tool runs as its `command` is left out: it runs in the sandbox."""
    files = _files(folder)
    found = [folder / path for path in files if path.endswith(".py")]
    scripts = command_scripts(folder, _definition_paths(files)) if found else ()
    return [file for file in found if file not in scripts]


def _files(folder: Path) -> list[str]:
    """Every file under the definition folders, except files and folders whose names start with `_` or `.`."""
    found = []
    for kind in KINDS:
        for parent, folders, names in os.walk(folder / kind):
            folders[:] = [name for name in folders if name[0] not in "_."]
            found += [Path(parent, name).relative_to(folder).as_posix() for name in names if name[0] not in "_."]
    return sorted(found)


def _definition_paths(paths: Iterable[str]) -> list[str]:
    def is_definition(path: PurePosixPath) -> bool:
        is_hidden = any(part[0] in "_." for part in path.parts)
        return path.parts[0] in KINDS and path.suffix.lower() in DEFINITION_SUFFIXES and not is_hidden

    return sorted(path for path in paths if is_definition(PurePosixPath(path)))


def _read(path: str, sources: Sources, environment: Environment) -> ParsedFile[Any]:
    try:
        if path.startswith("workflows/"):
            _refuse_too_many_tasks(path, sources.read(path))
        document = sources.parse(path)
    except DefinitionError as error:
        return ParsedFile(Document(path, None), problems=error.problems)
    return validate(KINDS[_kind(document)][0], document, environment, Origin(path, sources))


def _report_duplicates(files: list[ParsedFile[Any]]) -> None:
    """Workflows and agents are started by name alone, so they share one namespace."""
    first_of_version: dict[tuple[bool, str, str | None], Document] = {}
    first_of_name: dict[tuple[bool, str], Document] = {}
    for file in files:
        document, spec = file.document, file.spec
        if spec is None:
            continue
        is_tool = isinstance(spec, ToolSpec)
        other = first_of_version.setdefault((is_tool, spec.name, spec.version), document)
        namesake = first_of_name.setdefault((is_tool, spec.name), document)
        if other is document and _kind(namesake) != _kind(document):
            other = namesake
        if other is not document:
            message = f"duplicate name: {other.path} defines {spec.name!r} too"
            file.problems.append(document.problem((*KINDS[_kind(document)][1], "name"), message))


def _possible_refs(documents: list[Document], kind: str) -> Iterator[str]:
    """The names that broken files may define, so that references to them are not reported as problems too."""
    for document in documents:
        if _kind(document) == kind:
            table = value_at(document.content, KINDS[kind][1])
            table = table if isinstance(table, dict) else {}
            name = str(table.get("name", PurePosixPath(document.path).stem))
            yield from (name, f"{name}.*", *([f"{name}@{table['version']}"] if "version" in table else []))


def _kind(document: Document) -> str:
    return document.path.partition("/")[0]


def _refuse_too_many_tasks(path: str, text: str) -> None:
    """Stop at the first task over the limit, because parsing the whole of a large file takes many seconds.

    Unclear cases, such as a syntax error or an inline array in TOML, are left to the parser and the spec.
    """
    if line := _excess_in_toml(path, text) if path.lower().endswith(".toml") else _excess_in_yaml(text):
        raise DefinitionError([Problem(path, f"line {line}, tasks", TOO_MANY_TASKS)])


def _excess_in_toml(path: str, text: str) -> int | None:
    if header := next(itertools.islice(_TASK_HEADER.finditer(text), MAX_TASKS, None), None):
        start = text[: header.end()]
        with suppress(DefinitionError):  # Some of the matched headers may be inside a string.
            if value_at(parse_document(path, start).content, ("tasks", MAX_TASKS)) is not None:
                return start.count("\n") + 1
    return None


def _excess_in_yaml(text: str) -> int | None:
    if text.count("-") + text.count(",") < MAX_TASKS:  # Every list entry needs a dash or a comma.
        return None
    from ruamel.yaml import YAML, events
    from ruamel.yaml.error import YAMLError

    depth, count, previous, in_tasks = 0, 0, None, False
    with suppress(YAMLError, AssertionError, ValueError, OverflowError):
        for event in YAML(typ="safe").parse(text):
            if depth == 1:
                in_tasks = previous == "tasks" and isinstance(event, events.SequenceStartEvent)
                previous = getattr(event, "value", None)
            count += in_tasks and depth == 2 and isinstance(event, events.NodeEvent)
            if count > MAX_TASKS:
                return int(event.start_mark.line) + 1
            depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
            if depth > MAX_NESTING:
                break
    return None
