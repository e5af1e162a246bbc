"""Infers the schema of an `llm` task that has none from the fields that templates read of it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from hames.definitions.templates import references
from hames.definitions.workflows_graph import Chain, Graph, Node, Read
from hames.definitions.workflows_tasks import LlmTask
from hames.journal.values import Json, JsonObject

_EACH = "[]"  # in a chain, stands for the items of a list
_ONE_CHAIN = re.compile(r"\{\{\s*[\w.]+\s*\}\}")


@dataclass(slots=True)
class _Shape:
    fields: dict[str, "_Shape"] = field(default_factory=dict)
    literals: list[Json] = field(default_factory=list)


def infer_schemas(graph: Graph) -> dict[str, JsonObject]:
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
    """What `item` stands for, if `for_each` is no more than a task or a field of one."""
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
        # Being compared with "" asks whether there is any text, not which.
        choices = {literal for literal in shape.literals if isinstance(literal, str)}
        return {"type": "string"} | ({"enum": [*sorted(choices - {"other"}), "other"]} if any(choices) else {})
    if kinds & {int, float}:
        return {"type": "number"}
    return {"type": "boolean"} if bool in kinds else {}
