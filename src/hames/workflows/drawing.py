"""Draws a workflow: as JSON for programs, as text for a terminal, and as a Mermaid flowchart."""

import graphlib
import re
from collections import defaultdict
from collections.abc import Iterator

from hames.definitions.templates.engine import as_text as value_as_text
from hames.definitions.workflow.graph import Graph, Node
from hames.definitions.workflow.spec import WorkflowSpec
from hames.definitions.workflow.tasks import WaitTask
from hames.journal.values import Json, JsonObject

_TARGET_KEYS = ("tool", "agent", "workflow", "model")
_SHAPES = {"decision": '{{"{}"}}', "wait": '(["{}"])', "sleep": '(["{}"])', "agent": '[["{}"]]', "workflow": '[["{}"]]'}
_MERMAID_ID = re.compile(
    r"(?!(end|(sub)?graph|flowchart|(link)?style|class(def)?|click|call|href|default|direction|interpolate)$)[a-z]\w*",
    re.ASCII | re.IGNORECASE,
)
_ARROWS = {"depends": "-->", "option": "-.->|option|", "reminder": "-.->|reminder|"}


def as_json(spec: WorkflowSpec) -> JsonObject:
    """A node's `level` is its column, which is one more than the highest level among its predecessors."""
    graph = spec.graph
    edges = [edge for node in graph.nodes.values() for edge in _edges(node, graph)]
    levels = _levels(graph, edges)
    nodes = [_describe(node, graph) | {"level": levels[name]} for name, node in graph.nodes.items()]
    return {"name": spec.name, "version": spec.version, "description": spec.description, "nodes": nodes, "edges": edges}


def as_text(spec: WorkflowSpec) -> str:
    """Draw a line for each task. Tasks with the same number can run concurrently."""
    drawn = as_json(spec)
    sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for edge in drawn["edges"]:
        verb = {"depends": "after", "option": "if chosen by", "reminder": "reminds during"}[edge["kind"]]
        sources[edge["to"]][verb].append(edge["from"])
    rows = []
    for node in sorted(drawn["nodes"], key=lambda node: node["level"]):
        links = [f"{verb} {', '.join(names)}" for verb, names in sources[node["name"]].items()]
        rows.append((str(node["level"] + 1), node["name"], _kind(node), "; ".join([*links, *_notes(node)])))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = f"{spec.name}: {_one_line(spec.description)}" if spec.description else spec.name
    return "\n".join([title, *lines])


def as_mermaid(spec: WorkflowSpec) -> str:
    drawn = as_json(spec)
    numbered = enumerate(spec.graph.nodes, 1)
    ids = {name: name if _MERMAID_ID.fullmatch(name) else f"task-{number}" for number, name in numbered}
    lines = []
    for node in drawn["nodes"]:
        label = "<br/>".join(map(_mermaid_text, (node["name"], _kind(node), *_notes(node))))
        lines.append(ids[node["name"]] + _SHAPES.get(node["type"], '["{}"]').format(label))
    lines += [f"{ids[edge['from']]} {_ARROWS[edge['kind']]} {ids[edge['to']]}" for edge in drawn["edges"]]
    return "\n    ".join(["flowchart TD", *lines])


def _edges(node: Node, graph: Graph) -> Iterator[JsonObject]:
    task = node.task
    if task.name not in graph.handlers:
        decisions = set(node.decisions)
        for name in node.dependencies:
            yield {"from": name, "to": task.name, "kind": "option" if name in decisions else "depends"}
    if isinstance(task, WaitTask) and task.remind:
        yield {"from": task.name, "to": task.remind.task, "kind": "reminder"}


def _levels(graph: Graph, edges: list[JsonObject]) -> dict[str, int]:
    sources: dict[str, list[str]] = {name: [] for name in graph.nodes}
    for edge in edges:
        sources[edge["to"]].append(edge["from"])
    levels: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(sources).static_order():
        levels[name] = 1 + max((levels[source] for source in sources[name]), default=-1)
    return levels | {name: max(levels.values()) + 1 for name, role in graph.handlers.items() if role == "on_failure"}


def _describe(node: Node, graph: Graph) -> JsonObject:
    task = node.task
    return {
        "name": task.name,
        "type": task.type,
        "target": next(filter(None, (getattr(task, key, None) for key in _TARGET_KEYS)), None),
        "description": task.description,
        "role": graph.handlers.get(task.name),
        "condition": task.condition,
        "join": task.join,
        "for_each": task.for_each,
        "repeat_until": task.repeat_until,
        "approval": bool(task.approval and task.approval.when),
        "on_error": task.on_error,
        "inferred_schema": node.inferred_schema,
    }


def _kind(node: JsonObject) -> str:
    return " ".join(filter(None, (node["type"], node["target"])))


def _notes(node: JsonObject) -> Iterator[str]:
    for key, word in (("for_each", "for each of"), ("condition", "if"), ("repeat_until", "until")):
        if node[key] is not None:
            yield f"{word} {_expression(node[key])}"
    for applies, note in (
        (node["join"] == "any", "joins any"),
        (node["approval"], "approval"),
        (node["on_error"] == "continue", "continues on error"),
        (node["role"] == "on_failure", "on failure"),
    ):
        if applies:
            yield note


def _expression(template: Json) -> str:
    text = _one_line(value_as_text(template)).removeprefix("{{").removesuffix("}}").strip()
    return text if len(text) <= 80 else f"{text[:77]}..."


def _one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _mermaid_text(text: str) -> str:
    return "".join(f"#{ord(char)};" if char in '"#&<>`%\\$' else char for char in text)
