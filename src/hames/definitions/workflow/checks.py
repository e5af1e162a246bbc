"""Checks a workflow as a whole, for unknown names, cycles, and tasks that can never run."""

import graphlib
from collections.abc import Collection, Sequence

from hames.definitions.base import Known
from hames.definitions.loading.locations import Findings, Location
from hames.definitions.wording import arrows, suggest, unknown
from hames.definitions.workflow.graph import Graph, Node, Read
from hames.definitions.workflow.tasks import (
    AgentTask,
    AudioTask,
    DecisionTask,
    ModelTask,
    Task,
    ToolTask,
    WaitTask,
    WorkflowTask,
    is_computed,
)
from hames.journal.values import JsonObject

MAX_CYCLES = 20
RUN_FIELDS = ("id", "user", "tenant", "started_at", "previous", "tasks")
_MISPLACED = {
    "item": "is defined only in a task with for_each",
    "index": "is defined only in a task with for_each",
    "input": "is defined only in a task",
    "output": "is defined only in assert, assert_message, repeat_until and undo",
}


class Checks:
    def __init__(self, tasks: Sequence[Task], graph: Graph) -> None:
        self._tasks = tasks
        self._graph = graph
        self._nodes = graph.nodes
        self._positions = {task.name: position for position, task in enumerate(tasks)}
        self._reminded_per_item = {
            task.remind.task for task in tasks if isinstance(task, WaitTask) and task.remind and task.for_each
        }

    def problems(self, known: Known) -> Findings:
        for position, task in enumerate(self._tasks):
            if self._positions[task.name] != position:
                yield (*self._place(task.name), "name"), f"duplicate name: an earlier task is named {task.name!r} too"
            yield from _under(("tasks", position), task.mistakes())
            yield from _under(("tasks", position), _unknown_definitions(task, known))
        for name, node in self._nodes.items():
            yield from _under(self._place(name), self._node_problems(node))
        for read in self._graph.output_reads:
            if problem := self._read_problem(read, None):
                yield ("dag", "output"), problem
        for name, role in self._graph.handlers.items():
            if role == "on_failure":
                yield from self._unknown_task(("dag", "on_failure"), name)
        yield from self._cycles()

    def warnings(self, params: JsonObject | None) -> Findings:
        declared = (params or {}).get("properties", {})
        reads: list[tuple[Location, Read]] = [(("dag",), read) for read in self._graph.output_reads]
        for name, node in self._nodes.items():
            reads += ((self._place(name), read) for read in node.reads)
            if node.task.on_demand and not node.decisions and name not in self._graph.handlers:
                yield (*self._place(name), "on_demand"), f"no decision can choose {name!r}, so it never runs"
        for place, (slot, chain, _) in reads if declared else ():
            if chain[0] == "params" and chain[1:] and chain[1] not in declared:
                yield (*place, *slot.location), f"the params have no {chain[1]!r}{suggest(chain[1], declared)}"

    def _place(self, name: str) -> Location:
        return "tasks", self._positions[name]

    def _unknown_task(self, location: Location, name: str) -> Findings:
        return _unknown(location, "task", name, self._nodes)

    def _node_problems(self, node: Node) -> Findings:
        task = node.task
        for name in task.depends_on:
            yield from self._unknown_task(("depends_on",), name)
        yield from {
            (read.slot.location, problem): None for read in node.reads if (problem := self._read_problem(read, node))
        }
        if isinstance(task, WaitTask) and task.remind:
            yield from self._unknown_task(("remind", "task"), task.remind.task)
            if self._graph.handlers.get(task.remind.task) == "on_failure":
                yield ("remind", "task"), f"{task.remind.task!r} runs on failure, so it cannot be a reminder too"
            if task.name in self._graph.handlers:
                yield ("remind",), "a task that is a reminder, or runs on failure, cannot have reminders"
        if task.undo and task.name in self._graph.handlers:
            yield ("undo",), "a task that is a reminder, or runs on failure, cannot have an undo"
        if isinstance(task, DecisionTask):
            yield from self._decision_problems(task)
        for name in node.dependencies if self._graph.handlers.get(task.name) != "on_failure" else ():
            if role := self._graph.handlers.get(name):
                when = "as a reminder" if role == "reminder" else "when the run fails"
                yield (), f"{task.name!r} depends on {name!r}, which runs only {when}"

    def _decision_problems(self, task: DecisionTask) -> Findings:
        options = task.options or []
        if not options:
            yield (), "a decision needs `options`, or tasks with on_demand = true"
        for name in options:
            yield from self._unknown_task(("options",), name)
            if name in self._graph.handlers:
                yield ("options",), f"{name!r} is a reminder or runs on failure, so it cannot be an option"
        if options and task.min > (most := min(task.max or len(options), len(set(options)))):
            yield ("min",), f"min is {task.min}, and at most {most} can be chosen"
        for name in task.next_steps if isinstance(task.next_steps, list) else [task.next_steps]:
            if isinstance(name, str) and not is_computed(name):
                yield from _unknown(("next_steps",), "option", name, options)

    def _read_problem(self, read: Read, node: Node | None) -> str | None:
        name = read.chain[0]
        if name in read.slot.locals or name in self._nodes or name == "params":
            return None
        if name == "run":
            return self._run_problem(read, node)
        if name == "input" and node:
            if len(set(node.task.depends_on)) > 1:
                return "`input` is ambiguous, as the task has several depends_on; name the one you mean"
            return None
        if name in ("item", "index") and node and node.task.name in self._reminded_per_item:
            return None
        if name in _MISPLACED:
            return f"`{name}` {_MISPLACED[name]}"
        if hyphenated := next((other for other in self._nodes if other.startswith(f"{name}-")), None):
            return f"unknown name {name!r}; a template reads the - in {hyphenated!r} as a minus, so rename it with _"
        return unknown("name", name, [*self._nodes, *read.slot.locals, "params", "input", "run"])

    def _run_problem(self, read: Read, node: Node | None) -> str | None:
        is_on_failure = node and self._graph.handlers.get(node.task.name) == "on_failure"
        fields = (*RUN_FIELDS, "error") if is_on_failure else RUN_FIELDS
        levels: list[tuple[str, Collection[str]]] = [("field of run", fields)]
        if read.chain[1:2] == ("tasks",):
            levels += [("task", self._nodes), ("field of a task", ("status", "error"))]
        for name, (what, known) in zip(read.chain[1:], levels, strict=False):
            if name not in known:
                return f"{'.'.join(read.chain)}: {unknown(what, name, known)}"
        return None

    def _cycles(self) -> Findings:
        edges = {name: node.dependencies for name, node in self._nodes.items() if name not in self._graph.handlers}
        for _ in range(MAX_CYCLES):
            try:
                graphlib.TopologicalSorter(edges).prepare()
            except graphlib.CycleError as error:
                cycle: list[str] = error.args[1]
            else:
                return
            yield self._place(cycle[0]), f"a cycle, in which each task waits for the one before: {arrows(cycle)}"
            edges |= {name: {} for name in cycle}


def _under(place: Location, findings: Findings) -> Findings:
    return (((*place, *location), message) for location, message in findings)


def _unknown(location: Location, what: str, name: str, known: Collection[str]) -> Findings:
    if name not in known:
        yield location, unknown(what, name, known)


def _unknown_definitions(task: Task, known: Known) -> Findings:
    if task.undo and not known.has_tool(task.undo.tool):
        yield ("undo", "tool"), unknown("tool", task.undo.tool, known.tools)
    if isinstance(task, ToolTask):
        if not known.has_tool(task.tool):
            yield ("tool",), unknown("tool", task.tool, known.tools)
    elif isinstance(task, AgentTask):
        yield from _unknown(("agent",), "agent", task.agent, known.agents)
    elif isinstance(task, WorkflowTask):
        yield from _unknown(("workflow",), "workflow", task.workflow, known.workflows)
    elif isinstance(task, ModelTask) and task.model is not None:
        yield from _unknown(("model",), "model", task.model, known.models)
    if isinstance(task, AudioTask) and task.tone_model is not None:
        yield from _unknown(("tone_model",), "model", task.tone_model, known.models)
