"""Finds workflows that call each other without end. Recursion that a task can skip, or get over, is allowed."""

from collections import deque
from collections.abc import Iterator

from hames.definitions.base import Registry
from hames.definitions.loading.locations import Findings
from hames.definitions.wording import arrows
from hames.definitions.workflow.graph import Graph, Node
from hames.definitions.workflow.spec import WorkflowSpec
from hames.definitions.workflow.tasks import WorkflowTask


class CallGraph:
    def __init__(self, workflows: Registry[WorkflowSpec]) -> None:
        self._workflows = workflows
        self._certain: dict[int, list[tuple[int, WorkflowSpec]]] = {}

    def endless(self, spec: WorkflowSpec) -> Findings:
        for position, called in self._always_made_by(spec):
            if way := self._way(called, spec):
                message = f"the calls never end: {arrows([spec.name, *way])}; give one of them a condition"
                yield ("tasks", position, "workflow"), message

    def _way(self, start: WorkflowSpec, goal: WorkflowSpec) -> list[str] | None:
        """The shortest, by calls that are always made."""
        ways, seen = deque([(start, [start.name])]), {id(start)}
        while ways:
            spec, way = ways.popleft()
            if spec is goal:
                return way
            for _, called in self._always_made_by(spec):
                if id(called) not in seen:
                    seen.add(id(called))
                    ways.append((called, [*way, called.name]))
        return None

    def _always_made_by(self, spec: WorkflowSpec) -> list[tuple[int, WorkflowSpec]]:
        """Each with its task's position."""
        if id(spec) not in self._certain:
            self._certain[id(spec)] = list(self._find(spec))
        return self._certain[id(spec)]

    def _find(self, spec: WorkflowSpec) -> Iterator[tuple[int, WorkflowSpec]]:
        skippable = _skippable(spec.graph)
        for position, task in enumerate(spec.tasks):
            if isinstance(task, WorkflowTask) and task.name not in skippable and task.on_error == "fail":
                has_items = task.for_each is None or (isinstance(task.for_each, list) and task.for_each)
                if has_items and (called := self._workflows.get(task.workflow)):
                    yield position, called


def _skippable(graph: Graph) -> set[str]:
    pending = [name for name, node in graph.nodes.items() if name in graph.handlers or _is_optional(node)]
    found = set(pending)
    while pending:
        name = pending.pop()
        following = {each for each in graph.nodes[name].dependents if name in graph.nodes[each].needs} - found
        found |= following
        pending += following
    return found


def _is_optional(node: Node) -> bool:
    task = node.task
    may_be_rejected = task.approval and task.approval.when
    return bool(task.condition not in (None, True) or may_be_rejected or task.on_demand or node.decisions)
