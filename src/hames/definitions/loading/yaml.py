"""Parses YAML 1.2 into plain JSON. Keys and dates stay text, and the expansion of aliases is limited."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import ruamel.yaml
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from hames.definitions.loading.locations import MAX_NESTING, Location, Malformed, is_version
from hames.journal.values import Json

MAX_ALIASED_VALUES = 50_000
_CHARS_PER_VALUE = 100
_LARGE_CHARS = 20_000
_STANDARD = "tag:yaml.org,2002:"
_TEXT_KINDS = ("str", "timestamp", "value")
_SCALAR_KINDS = (*_TEXT_KINDS, "int", "float", "bool", "null")
_QUOTE_TEMPLATES = 'put a template in quotes, as in "{{ name }}"'


def parse_yaml(text: str) -> tuple[Json, Callable[[], dict[Location, int]]]:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_NESTING + 1
    yaml.composer.warn_double_anchors = False
    try:
        root = _compose_quickly(text) or yaml.compose(text)
        reader = _Reader(yaml.constructor.construct_object)
        return (reader.read(root, ()) if root else None), lambda: reader.lines
    except MaxDepthExceededError:
        raise RecursionError from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        reason = ", ".join(filter(None, (error.context, error.problem)))
        hint = f"; {_QUOTE_TEMPLATES}" if "{{" in text.split("\n")[min(mark.line, text.count("\n"))] else ""
        raise Malformed(f"not valid YAML: {reason}{hint}", mark.line + 1, mark.column + 1) from None
    # ruamel.yaml raises AssertionError for a %YAML directive that it does not know.
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        raise Malformed(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _compose_quickly(text: str) -> Any:
    """Try the C parser of the `openapi` extra. It has no depth limit and poor errors, so return None if in doubt."""
    if len(text) >= _LARGE_CHARS and ruamel.yaml.__with_libyaml__:
        with contextlib.suppress(YAMLError, ValueError):
            events = YAML(typ="safe").parse(text)
            steps = (isinstance(each, CollectionStartEvent) - isinstance(each, CollectionEndEvent) for each in events)
            if all(depth <= MAX_NESTING for depth in itertools.accumulate(steps)):
                return YAML(typ="safe").compose(text)
    return None


class _Reader:
    def __init__(self, construct: Callable[[Node], Any]) -> None:
        self.lines: dict[Location, int] = {}
        self._construct = construct
        self._seen: set[int] = set()
        self._aliased = 0

    def read(self, node: Node, location: Location) -> Json:
        self._count(node, len(location))
        kind = str(node.tag).removeprefix(_STANDARD)
        if isinstance(node, MappingNode) and kind == "map":
            return {key: self._at(name, item, (*location, key)) for key, (name, item) in self._entries(node, 0).items()}
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self._at(item, item, (*location, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, ScalarNode) or kind not in _SCALAR_KINDS:
            raise _malformed(node, f"the tag {node.tag} has no meaning here")
        if kind in _TEXT_KINDS or (kind != "null" and is_version(location)):
            return node.value
        try:
            return self._construct(node)
        except (LookupError, ValueError):
            raise _malformed(node, f"{node.value[:80]!r} is no {kind}; put text in quotes") from None

    def _at(self, start: Node, node: Node, location: Location) -> Json:
        self.lines[location] = start.start_mark.line + 1
        return self.read(node, location)

    def _count(self, node: Node, depth: int) -> None:
        if id(node) in self._seen:
            self._aliased += 1 + len(node.value) // (_CHARS_PER_VALUE if isinstance(node, ScalarNode) else 1)
        self._seen.add(id(node))
        if self._aliased > MAX_ALIASED_VALUES:
            raise _malformed(node, f"aliases repeat more than the limit of {MAX_ALIASED_VALUES:,} values")
        if depth > MAX_NESTING:
            raise RecursionError

    def _entries(self, table: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """A table's entries. Its own keys override the keys that it merges in with `<<`."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, item in table.value:
            if not isinstance(key, ScalarNode):
                raise _malformed(key, f"a key must be text; {_QUOTE_TEMPLATES}")
            if key.tag == f"{_STANDARD}merge":
                for other in item.value if isinstance(item, SequenceNode) else [item]:
                    if not isinstance(other, MappingNode):
                        raise _malformed(other, "<< merges tables only")
                    self._count(other, depth)
                    merged = self._entries(other, depth + 1) | merged
            elif key.value in own:
                raise _malformed(key, f"the key {key.value!r} is given twice")
            else:
                own[key.value] = key, item
        return merged | own


def _malformed(node: Node, message: str) -> Malformed:
    return Malformed(message, node.start_mark.line + 1, node.start_mark.column + 1)
