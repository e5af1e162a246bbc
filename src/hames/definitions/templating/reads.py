"""Finds where a tag reads a name or a chain of fields, such as `order.lines[0].price`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from hames.definitions.templating.tokens import KEYWORDS, Tag, Token

Chain: TypeAlias = tuple[str | int, ...]

ORDERINGS = ("<", "<=", ">", ">=")
_BINDS_TIGHTER = frozenset({"|", "~", "+", "-", "*", "/", "//", "%", "**", ".", "is"})
_TOLERATE_UNDEFINED = [
    *(("|", name) for name in ("default", "d")),
    *(("is", *negation, name) for negation in ((), ("not",)) for name in ("defined", "undefined")),
]


@dataclass(frozen=True, slots=True)
class Operand:
    """Tokens `start` to `end` of a tag: a chain or, if that is empty, a literal."""

    tag: Tag
    start: int
    end: int
    chain: Chain

    def __str__(self) -> str:
        return "".join(token.text for token in self.tag.tokens[self.start : self.end])

    def before(self, count: int = 1) -> tuple[str, ...]:
        return tuple(token.text for token in self.tag.tokens[max(self.start - count, 0) : self.start])

    def after(self, count: int = 1) -> tuple[str, ...]:
        return tuple(token.text for token in self.tag.tokens[self.end : self.end + count])

    @property
    def literal(self) -> Any:
        return self.tag.tokens[self.start].literal

    @property
    def may_be_undefined(self) -> bool:
        return any(self.after(len(words)) == words for words in _TOLERATE_UNDEFINED)

    @property
    def stands_alone(self) -> bool:
        """Whether a comparison beside it sees this very value."""
        return not (_BINDS_TIGHTER & {*self.before(), *self.after()} or self.after() in (("[",), ("(",)))

    @property
    def is_truth_value(self) -> bool:
        """Whether it is all that a guard, an `if`, a `not`, an `and` or an `or` looks at."""
        before, after = "".join(self.before()), "".join(self.after())
        return before in ("", "not", "and", "or", "if", "elif") and after in ("", "and", "or", "else")


def operands(tag: Tag) -> list[Operand]:
    found = []
    position = _expression_start(tag)
    while position < len(tag.tokens):
        operand = Operand(tag, position, position + 1, ())
        token = tag.tokens[position]
        if token.kind == "name" and not token.is_literal and _is_variable(operand):
            operand = _extend(tag, position)
        if operand.chain or (token.is_literal and operand.before() != (".",)):
            found.append(operand)
        position = operand.end
    return found


def neighbours(found: list[Operand], operators: tuple[str, ...]) -> Iterator[tuple[Operand, Operand]]:
    """Both orders of each two operands that one of `operators` compares directly."""
    for left, right in itertools.pairwise(found):
        adjacent = right.start == left.end + 1 and left.after()[0] in operators
        if adjacent and left.stands_alone and right.stands_alone:
            yield left, right
            yield right, left


def listed_after(operand: Operand) -> list[Any]:
    """The literals of `operand in [...]` or `operand not in [...]`."""
    rest = operand.tag.tokens[operand.end + (operand.after() == ("not",)) :]
    if [token.text for token in rest[:2]] not in (["in", "["], ["in", "("]) or not operand.stands_alone:
        return []
    literals = []
    for token in rest[2:]:
        if token.is_literal:
            literals.append(token.literal)
        elif token.text != ",":
            return literals if token.text in ("]", ")") else []
    return []


def functions_used(tag: Tag) -> Iterator[tuple[str, str]]:
    """Each filter and test, as ("filter" or "test", its name)."""
    for position, token in enumerate(tag.tokens):
        if token.kind == "name" and (kind := _function_kind(Operand(tag, position, position + 1, ()))):
            yield kind, token.text


def spell(chain: Chain) -> str:
    return "".join(f".{part}" if str(part).isidentifier() else f"[{part!r}]" for part in chain).removeprefix(".")


def _expression_start(tag: Tag) -> int:
    """Where a tag has done naming things and starts to read them."""
    texts = [token.text for token in tag.tokens]
    if tag.statement in (None, "if", "elif", "with"):
        return 1 if tag.statement else 0
    divider = {"for": "in", "set": "="}.get(tag.statement or "")
    return texts.index(divider) + 1 if divider in texts else len(texts)


def _function_kind(word: Operand) -> str | None:
    if word.before() == ("|",):
        return "filter"
    follows_is = word.before(2) == ("is", "not") or (word.before() == ("is",) and word.before(2) != (".", "is"))
    return "test" if follows_is and str(word) != "not" else None


def _is_variable(word: Operand) -> bool:
    return not (
        str(word) in KEYWORDS or word.before() == (".",) or word.after() in (("=",), ("(",)) or _function_kind(word)
    )


def _extend(tag: Tag, start: int) -> Operand:
    chain: list[str | int] = [tag.tokens[start].text]
    end = start + 1
    while True:
        match tag.tokens[end : end + 3]:
            case (Token(text="."), Token(), Token(text="(")):
                break
            case (Token(text="."), Token(kind="name" | "number") as field, *_):
                chain.append(int(field.text) if field.text.isdecimal() else field.text)
                end += 2
            case (Token(text="["), Token(kind="string" | "number") as key, Token(text="]")) if (
                type(key.literal) is not float
            ):
                chain.append(key.literal)
                end += 3
            case _:
                break
    return Operand(tag, start, end, tuple(chain))
