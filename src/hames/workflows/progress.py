"""Which tasks are ready, and which are skipped. There is no I/O here, and each edge is visited once.

- A task is ready when all its dependencies have ended.
- It is skipped if a task that it needs was skipped or, with `join = "any"`, if all its dependencies were.
- An option is skipped unless a decision chose it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hames.definitions.workflows_graph import Graph, Node
from hames.definitions.workflows_tasks import DecisionTask
from hames.journal.values import Json, JsonObject


class Ended(NamedTuple):
    node: Node
    value: Json
    status: str


class Progress:
    def __init__(self, graph: Graph, params: JsonObject) -> None:
        self.values: JsonObject = {"params": params}
        self._graph = graph
        self._unmet = {name: len(node.dependencies) for name, node in graph.nodes.items() if name not in graph.handlers}
        self._skipped: set[str] = set()
        self._chosen: set[str] = set(graph.handlers)

    def first(self) -> list[Node]:
        return [self._graph.nodes[name] for name, unmet in self._unmet.items() if not unmet]

    def record(self, ended: Ended) -> list[Node]:
        """Returns the tasks that this makes ready."""
        task = ended.node.task
        self.values[task.name] = ended.value
        if ended.status == "skipped":
            self._skipped.add(task.name)
        elif isinstance(task, DecisionTask):
            self._chosen |= set(_choices(ended.value)).intersection(task.options or ())
        for name in ended.node.dependents:
            self._unmet[name] -= 1
        return [self._graph.nodes[name] for name in ended.node.dependents if not self._unmet[name]]

    def skips(self, node: Node) -> bool:
        if (node.decisions or node.task.on_demand) and node.task.name not in self._chosen:
            return True
        if node.task.join == "any":
            return bool(node.needs) and self._skipped.issuperset(node.dependencies)
        return not self._skipped.isdisjoint(node.needs)

    def names(self, node: Node) -> JsonObject:
        return {name: self.values.get(source) for name, source in node.bindings.items()}


def _choices(value: Json) -> Iterator[str]:
    """A decision's value is a list under `for_each`, and may be anything when it is a `fallback`."""
    for decided in value if isinstance(value, list) else [value]:
        steps = decided.get("next_steps") if isinstance(decided, dict) else None
        if isinstance(steps, list):
            yield from (step for step in steps if isinstance(step, str))
