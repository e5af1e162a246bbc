"""Rewrites a template so that MiniJinja keeps Hames's rules.

By itself it lets an undefined name pass through a list or a filter, and it orders null and text against numbers.
So each read gets a check, and each printed value goes through `_show`, which knows JSON.
"""

import json

from hames.definitions.templating.reads import ORDERINGS, Operand, neighbours, operands
from hames.definitions.templating.tokens import Tag

# Without these an expression runs once and names each value once, so its cost is bounded by its data.
_MULTIPLIERS = frozenset({"*", "range", "batch", "slice"})
_STRAIGHT_STATEMENTS = (None, "if", "elif", "else", "endif")


def rewrite(parts: list[str | Tag]) -> str:
    return "".join(part if isinstance(part, str) else _rewrite_tag(part) for part in parts)


def is_bounded(tag: Tag) -> bool:
    return tag.statement in _STRAIGHT_STATEMENTS and not any(token.text in _MULTIPLIERS for token in tag.tokens)


def _rewrite_tag(tag: Tag) -> str:
    body = _with_checked_reads(tag)
    if tag.statement:
        return f"{tag.opener}{body}{tag.closer}"
    # An undefined value is printed as it is: that fails, unless it is the empty `else` of an inline `if`.
    return f"{{%{tag.opener[2:]} set _v = ({body}) %}}{{{{ _show(_v) if _v is defined else _v {tag.closer}"


def _with_checked_reads(tag: Tag) -> str:
    texts = [str(token) for token in tag.tokens]
    found = operands(tag)
    rivals = {operand.start: rival for operand, rival in neighbours(found, ORDERINGS)}
    for operand in reversed(found):
        if operand.chain and not operand.may_be_undefined:
            texts[operand.start : operand.end] = [tag.tokens[operand.start].space, _checked(operand, rivals)]
    return "".join(texts)


def _checked(operand: Operand, rivals: dict[int, Operand]) -> str:
    if not (operand.stands_alone and {*operand.before(), *operand.after()} & {*ORDERINGS}):
        return _defined(operand)
    rival = rivals.get(operand.start, operand)
    return f" _ordered({_defined(operand)}, {_defined(rival)}, {_quoted(operand)})"


def _defined(operand: Operand) -> str:
    return f"({operand} if {operand} is defined else _missing({_quoted(operand)}))" if operand.chain else str(operand)


def _quoted(operand: Operand) -> str:
    return json.dumps(str(operand), ensure_ascii=False)
