"""Parses a template once, and renders it in the cheapest safe way: by lookup, in process, or in the sandbox.

MiniJinja lets an undefined name pass through a list or a filter, and it orders null and text against numbers. Hames
forbids both, so templates are rewritten to check each read. Each printed value goes through `_show`, which knows JSON.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

from hames.definitions.templates import engine
from hames.definitions.templates.engine import OutOfFuel, TemplateError, Undefined, as_text
from hames.definitions.templates.sandbox import MAX_RESULT_BYTES, sandbox
from hames.definitions.templates.tokens import (
    MAX_TAG_TOKENS,
    ORDERINGS,
    Chain,
    Operand,
    Tag,
    drop_leading_dots,
    functions_used,
    neighbours,
    operands,
    spell,
    split,
)
from hames.definitions.wording import suggest

MAX_TAGS = 10_000
# A template that needs more fuel than this moves to the sandbox, where the limits grow with its data.
INLINE_FUEL = 50_000
_FILE_STATEMENTS = ("include", "import", "from", "extends")
# Without loops or these multipliers, each expression runs once, so a template's cost is bounded by its data.
_MULTIPLIERS = frozenset({"*", "range", "batch", "slice"})
_STRAIGHT_STATEMENTS = (None, "if", "elif", "else", "endif")


class Parsed:
    def __init__(self, source: str) -> None:
        if source.count("{{") + source.count("{%") > MAX_TAGS:
            raise TemplateError(f"it has too many tags; the limit is {MAX_TAGS:,}")
        source = drop_leading_dots(source)
        parts = [part for part in split(source) if part]
        tags = [part for part in parts if isinstance(part, Tag)]
        _refuse_unsupported(tags)
        self.operands = [operands(tag) for tag in tags]
        variables = {str(operand.chain[0]) for found in self.operands for operand in found if operand.chain}
        self.names = engine.free_names(source, variables) - {"null"}
        _refuse_unknown_functions(tags)
        # A YAML block or a prompt file adds a final line break that the author did not intend.
        self.is_expression = bool(tags) and not tags[0].statement and parts in ([tags[0]], [tags[0], "\n"])
        parts = parts[:1] if self.is_expression else parts
        self.reads = [operand for found in self.operands for operand in found if self.is_free(operand)]
        self._program = "".join(part if isinstance(part, str) else _rewrite_tag(part) for part in parts)
        self._is_bounded = all(map(_is_bounded, tags))
        self._pieces = self._text_and_chains(parts)

    def is_free(self, operand: Operand) -> bool:
        return bool(operand.chain) and operand.chain[0] in self.names

    def render(self, names: Mapping[str, Any]) -> Any:
        try:
            return self._look_up(names, self._pieces) if self._pieces else self._evaluate(names)
        except Undefined as undefined:
            raise TemplateError(self._explain(str(undefined), names)) from None

    def _text_and_chains(self, parts: list[str | Tag]) -> list[str | Operand] | None:
        """Split a template that only inserts values, and so needs no engine. Return None for any other template."""
        reads = {id(read.tag): read for read in self.reads if (read.start, read.end) == (0, len(read.tag.tokens))}
        pieces: list[str | Operand] = []
        for part in parts:
            if isinstance(part, str) and "{#" not in part and "{%" not in part:
                pieces.append(part)
            elif isinstance(part, Tag) and id(part) in reads and part.opener + part.closer.strip() == "{{}}":
                pieces.append(reads[id(part)])
            else:
                return None
        return pieces

    def _look_up(self, names: Mapping[str, Any], pieces: list[str | Operand]) -> Any:
        values = []
        for piece in pieces:
            value, depth = (piece, 0) if isinstance(piece, str) else _follow(piece.chain, names)
            if isinstance(piece, Operand) and depth < len(piece.chain):
                raise Undefined(str(piece))
            values.append(value)
        if self.is_expression:
            return values[0]
        texts, room = [], MAX_RESULT_BYTES
        for text in map(as_text, values):
            texts.append(text)
            if (room := room - len(text)) < 0:
                raise TemplateError(f"its result is longer than the limit of {MAX_RESULT_BYTES:,} bytes")
        return "".join(texts)

    def _evaluate(self, names: Mapping[str, Any]) -> Any:
        needed = {name: names[name] for name in self.names if name in names}
        if self._is_bounded:
            with contextlib.suppress(OutOfFuel):
                return engine.evaluate(self._program, needed, self.is_expression, INLINE_FUEL)
        return sandbox().evaluate(self._program, needed, self.is_expression)

    def _explain(self, spelling: str, names: Mapping[str, Any]) -> str:
        tolerated = {read.chain for read in self.reads if read.may_be_undefined}
        for read in self.reads:
            holder, depth = _follow(read.chain, names)
            to_blame = str(read) == spelling if spelling else read.chain[: depth + 1] not in tolerated
            if to_blame and depth < len(read.chain):
                return _describe_absence(read.chain, holder, depth)
        return f"{spelling or 'a value that it reads'} is undefined"


@functools.lru_cache(maxsize=8192)
def parse(source: str) -> Parsed:
    return Parsed(source)


def _refuse_unsupported(tags: list[Tag]) -> None:
    for tag in tags:
        if len(tag.tokens) > MAX_TAG_TOKENS:
            raise TemplateError(f"one tag has too many words and signs; the limit is {MAX_TAG_TOKENS:,}")
        if tag.statement in _FILE_STATEMENTS:
            raise TemplateError(f"a template cannot read other files, so it has no '{tag.statement}'")


def _refuse_unknown_functions(tags: list[Tag]) -> None:
    for kind, name in (use for tag in tags for use in functions_used(tag)):
        if not engine.has_function(kind, name):
            raise TemplateError(f"unknown {kind} '{name}'")


def _is_bounded(tag: Tag) -> bool:
    return tag.statement in _STRAIGHT_STATEMENTS and not any(token.text in _MULTIPLIERS for token in tag.tokens)


def _follow(chain: Chain, value: Any) -> tuple[Any, int]:
    """Follow `chain` as far as it exists. Return the value reached and the number of links followed."""
    for depth, link in enumerate(chain):
        try:
            value = value[link]
        except (LookupError, TypeError):
            return value, depth
    return value, len(chain)


def _describe_absence(chain: Chain, holder: Any, depth: int) -> str:
    absent = f"{spell(chain[: depth + 1])} is undefined"
    if isinstance(holder, Mapping):
        return absent + suggest(str(chain[depth]), holder)
    found = f"a list of {len(holder)}" if isinstance(holder, list) else as_text([holder])[1:-1][:80]
    return f"{absent}: {spell(chain[:depth])} is {found}"


def _rewrite_tag(tag: Tag) -> str:
    body = _with_checked_reads(tag)
    if tag.statement:
        return f"{tag.opener}{body}{tag.closer}"
    # An undefined value bypasses `_show`. Printing it fails, unless it is the missing `else` of an inline `if`.
    return f"{{%{tag.opener[2:]} set _v = ({body}) %}}{{{{ _show(_v) if _v is defined else _v {tag.closer}"


def _with_checked_reads(tag: Tag) -> str:
    texts = [str(token) for token in tag.tokens]
    found = operands(tag)
    compared_with = {operand.start: other for operand, other in neighbours(found, ORDERINGS)}
    for operand in reversed(found):
        if operand.chain and not operand.may_be_undefined:
            texts[operand.start : operand.end] = [tag.tokens[operand.start].space, _checked(operand, compared_with)]
    return "".join(texts)


def _checked(operand: Operand, compared_with: dict[int, Operand]) -> str:
    if not (operand.stands_alone and {*operand.before(), *operand.after()} & {*ORDERINGS}):
        return _defined(operand)
    other = compared_with.get(operand.start, operand)
    return f" _ordered({_defined(operand)}, {_defined(other)}, {_quoted(operand)})"


def _defined(operand: Operand) -> str:
    return f"({operand} if {operand} is defined else _missing({_quoted(operand)}))" if operand.chain else str(operand)


def _quoted(operand: Operand) -> str:
    return json.dumps(str(operand), ensure_ascii=False)
