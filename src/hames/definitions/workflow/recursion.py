"""Finds workflows that call each other endlessly. A call that can be skipped, or continues on error, is allowed."""

from collections import deque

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
        for position, called in self._certain_calls(spec):
            if path := self._shortest_path(called, spec):
                message = f"the calls never end: {arrows([spec.name, *path])}; give one of them a condition"
                yield ("tasks", position, "workflow"), message

    def _shortest_path(self, start: WorkflowSpec, goal: WorkflowSpec) -> list[str] | None:
        """The shortest path from `start` to `goal`, following only calls that are always made."""
        queue, seen = deque([(start, [start.name])]), {id(start)}
        while queue:
            spec, path = queue.popleft()
            if spec is goal:
                return path
            for _, called in self._certain_calls(spec):
                if id(called) not in seen:
                    seen.add(id(called))
                    queue.append((called, [*path, called.name]))
        return None

    def _certain_calls(self, spec: WorkflowSpec) -> list[tuple[int, WorkflowSpec]]:
        """The workflows that `spec` always calls, each with the position of the calling task."""
        if id(spec) in self._certain:
            return self._certain[id(spec)]
        calls = self._certain[id(spec)] = []
        skippable = _skippable(spec.graph)
        for position, task in enumerate(spec.tasks):
            if isinstance(task, WorkflowTask) and task.name not in skippable and task.on_error == "fail":
                has_items = task.for_each is None or (isinstance(task.for_each, list) and task.for_each)
                if has_items and (called := self._workflows.get(task.workflow)):
                    calls.append((position, called))
        return calls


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
