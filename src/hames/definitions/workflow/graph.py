"""A workflow's graph, with all defaults, names and edges resolved, and the output schemas inferred for `llm` tasks.

The graph can be built even from invalid tasks. An unknown task name makes no edge, and `checks` reports it.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hames.definitions.templates.render import compared_literals, references, truth_values
from hames.definitions.workflow.tasks import DecisionTask, EmailTask, LlmTask, Slot, Task, WaitTask
from hames.journal.values import Json, JsonObject

Chain = tuple[str, ...]

_EACH = "[]"  # In a chain, this stands for the items of a list.
_ONE_CHAIN = re.compile(r"\{\{\s*[\w.]+\s*\}\}")


class Read(NamedTuple):
    """A name that a template reads, with the fields after it."""

    slot: Slot
    chain: Chain
    literals: Collection[Json]  # The literals that it is compared with, or True if a guard uses it as a boolean.


@dataclass(slots=True)
class Node:
    """A task and its edges. The dicts with None values are ordered sets of task names."""

    task: Task
    reads: list[Read] = field(default_factory=list)
    bindings: dict[str, str] = field(default_factory=dict)  # Maps each name in its templates to the task behind it.
    needs: dict[str, None] = field(default_factory=dict)  # The dependencies whose skipping also skips this task.
    dependencies: dict[str, None] = field(default_factory=dict)  # Every task that must end before this one starts.
    dependents: list[str] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)  # The decisions that may choose this task.
    reads_run: bool = False
    inferred_schema: JsonObject | None = None


@dataclass(frozen=True, slots=True)
class Graph:
    nodes: dict[str, Node]  # In the file's order.
    handlers: dict[str, str]  # The tasks that run only in a role, which is "on_failure" or "reminder".
    output: Json  # The template for the workflow's output.
    output_reads: list[Read]


def build_graph(tasks: Sequence[Task], output: Json, on_failure: str | None) -> Graph:
    nodes = {task.name: Node(task) for task in tasks}
    waits = [(nodes[task.name], task.remind.task) for task in tasks if isinstance(task, WaitTask) and task.remind]
    handlers = {reminder: "reminder" for _, reminder in waits} | ({on_failure: "on_failure"} if on_failure else {})
    graph = Graph(nodes, handlers, output, list(_reads([Slot(("output",), output)])))
    previous = "params"
    for node in nodes.values():
        _bind(node, nodes, previous)
        previous = node.task.name
    for wait, reminder in waits:
        if reminder in nodes:
            wait.dependencies |= {name: None for name in nodes[reminder].dependencies if name != wait.task.name}
    for node in nodes.values():
        _fill_defaults(node, graph)
    for name, node in nodes.items():
        if name not in handlers:
            for dependency in node.dependencies:
                nodes[dependency].dependents.append(name)
    return graph


def _reads(slots: Iterable[Slot]) -> Iterator[Read]:
    for slot in slots:
        compared = {chain: {True} for chain in truth_values(slot.template)} if slot.is_guard else {}
        compared |= compared_literals(slot.template)
        for chain in sorted(references(slot.template)):
            yield Read(slot, chain, compared.get(chain, ()))


def _bind(node: Node, nodes: dict[str, Node], previous: str) -> None:
    task = node.task
    node.reads = list(_reads(task.slots()))
    watched: list[str] = []
    for slot, chain, _ in node.reads:
        name = chain[0]
        if name in slot.locals:
            continue
        if name == "input":
            node.bindings[name] = task.depends_on[0] if task.depends_on else previous
        elif name == "run":
            node.reads_run = True
            watched += chain[2:3] if chain[1:2] == ("tasks",) else ()
        elif name in nodes or name == "params":
            node.bindings[name] = name
    node.needs = {name: None for name in (*task.depends_on, *node.bindings.values()) if name in nodes}
    # Reading `run.tasks.NAME` waits for that task, but does not skip this one if that task was skipped.
    node.dependencies = node.needs | {name: None for name in watched if name in nodes}


def _fill_defaults(node: Node, graph: Graph) -> None:
    task = node.task
    defaults: dict[str, Json] = {}
    if isinstance(task, WaitTask):
        defaults = {"signal": task.name}
    elif isinstance(task, EmailTask):
        defaults = {"subject": task.name, "body": _default_body(node, graph) if task.body is None else None}
    elif isinstance(task, DecisionTask):
        defaults = {"options": task.options or _default_options(node, graph)}
        for option in filter(None, map(graph.nodes.get, defaults["options"])):
            option.decisions.append(task.name)
            option.dependencies[task.name] = None
    if missing := {key: value for key, value in defaults.items() if getattr(task, key) is None}:
        node.task = task.model_copy(update=missing)


def _default_body(node: Node, graph: Graph) -> str:
    # Bind each dependency to an alias, because a task's name may not be a valid name in a template.
    sources = {f"_dependency{number}": name for number, name in enumerate(node.needs)}
    node.bindings |= sources
    parts = [("" if len(sources) == 1 else f"{name}:\n") + "{{ " + alias + " }}" for alias, name in sources.items()]
    if graph.handlers.get(node.task.name) == "on_failure":
        node.reads_run = True
        parts.insert(0, "Run {{ run.id }} failed: {{ run.error.message }}")
    return "\n\n".join(parts)


def _default_options(decision: Node, graph: Graph) -> list[str]:
    """The on-demand tasks, except those that must end before this decision can start."""
    earlier, unvisited = {decision.task.name}, [decision]
    while unvisited:
        found = unvisited.pop().dependencies.keys() - earlier
        earlier |= found
        unvisited += (graph.nodes[name] for name in found)
    on_demand = (name for name, node in graph.nodes.items() if node.task.on_demand)
    return [name for name in on_demand if name not in earlier and name not in graph.handlers]


@dataclass(slots=True)
class _Shape:
    fields: dict[str, "_Shape"] = field(default_factory=dict)
    literals: list[Json] = field(default_factory=list)


def infer_schemas(graph: Graph) -> dict[str, JsonObject]:
    """For `llm` tasks that declare no output schema, infer one from the fields that templates read."""
    shapes = {
        name: _Shape()
        for name, node in graph.nodes.items()
        if isinstance(node.task, LlmTask) and node.task.output_schema is None
    }
    for (name, *fields), literals in _uses(graph) if shapes else ():
        if shape := shapes.get(name):
            for key in fields:
                shape = shape.fields.setdefault(key, _Shape())
            shape.literals += literals
    replies = {
        name: shape if graph.nodes[name].task.for_each is None else shape.fields.get(_EACH, _Shape())
        for name, shape in shapes.items()
    }
    return {name: _schema(reply) for name, reply in replies.items() if reply.fields.keys() - {_EACH}}


def _uses(graph: Graph) -> Iterator[tuple[Chain, Collection[Json]]]:
    """Each chain that is read, starting from a task's name, with what it is compared to."""
    for read in graph.output_reads:
        yield read.chain, read.literals
    for node in graph.nodes.values():
        items = _items_chain(node)
        if items:
            yield items, []
        for read in node.reads:
            if start := _start_of(read, node, items):
                yield (*start, *read.chain[1:]), read.literals


def _start_of(read: Read, node: Node, items: Chain) -> Chain:
    name, task = read.chain[0], node.task
    if name not in read.slot.locals:
        return (node.bindings[name],) if name in node.bindings else ()
    if name in ("output", task.name):
        return (task.name,) if task.for_each is None else (task.name, _EACH)
    return items if name == "item" else ()


def _items_chain(node: Node) -> Chain:
    """The chain that `item` stands for, if `for_each` is just a task's name or one of its fields."""
    template = node.task.for_each
    if isinstance(template, str) and _ONE_CHAIN.fullmatch(template):
        for name, *fields in references(template):
            return (node.bindings[name], *fields, _EACH) if name in node.bindings else ()
    return ()


def _schema(shape: _Shape) -> JsonObject:
    if properties := {key: _schema(inner) for key, inner in shape.fields.items() if key != _EACH}:
        return {"type": "object", "properties": properties, "required": list(properties)}
    if _EACH in shape.fields:
        return {"type": "array", "items": _schema(shape.fields[_EACH])}
    kinds = {type(literal) for literal in shape.literals}
    if str in kinds:
        # A comparison with "" only tests for empty text, so by itself it does not make an enum.
        choices = {literal for literal in shape.literals if isinstance(literal, str)}
        return {"type": "string"} | ({"enum": [*sorted(choices - {"other"}), "other"]} if any(choices) else {})
    if kinds & {int, float}:
        return {"type": "number"}
    return {"type": "boolean"} if bool in kinds else {}
