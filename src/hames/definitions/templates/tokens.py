"""Splits a template into text and tags, and a tag into tokens, and finds the variables and literals in a tag.

Nothing is lost in splitting: joining the parts gives the template back.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

MAX_TAG_TOKENS = 1000
KEYWORDS = frozenset({"and", "or", "not", "in", "is", "if", "else", "recursive"})
CONSTANTS = {"true": True, "false": False, "none": None, "True": True, "False": False, "None": None}

_START = re.compile(
    r"(?P<inert>\{#.*?(?:#\}|\Z)|\{%[-+]?\s*raw\s*[-+]?%\}.*?(?:\{%[-+]?\s*endraw\s*[-+]?%\}|\Z))|\{[{%][-+]?", re.S
)
_END = {"{{": re.compile(r"\s*[-+]?\}\}"), "{%": re.compile(r"\s*[-+]?%\}")}
_TOKEN = re.compile(
    r"""(?P<space>\s*)(?:
        (?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
      | (?P<number>(?<=\.)\d+|0[xXoObB]\w+|\d[\d_]*(?:\.\d[\d_]*)?(?:[eE][-+]?\d+)?)
      | (?P<name>\w+)
      | (?P<symbol>[=!<>]=|//|\*\*|\S))""",
    re.S | re.X,
)
ORDERINGS = ("<", "<=", ">", ">=")
_BINDS_TIGHTER = frozenset({"|", "~", "+", "-", "*", "/", "//", "%", "**", ".", "is"})
_TOLERATE_UNDEFINED = [
    *(("|", name) for name in ("default", "d")),
    *(("is", *negation, name) for negation in ((), ("not",)) for name in ("defined", "undefined")),
]

Chain: TypeAlias = tuple[str | int, ...]  # A variable and the keys read from it, such as `order.items[0]`.


class Token(NamedTuple):
    kind: Literal["string", "number", "name", "symbol"]
    text: str
    space: str = ""  # The whitespace before the token.

    def __str__(self) -> str:
        return self.space + self.text

    @property
    def is_literal(self) -> bool:
        return self.kind in ("string", "number") or self.text in CONSTANTS

    @property
    def literal(self) -> Any:
        try:
            return CONSTANTS[self.text] if self.text in CONSTANTS else ast.literal_eval(self.text)
        except (SyntaxError, ValueError):
            return self.text.strip("'\"")


@dataclass(frozen=True, slots=True)
class Tag:
    """`{{ ... }}` or `{% ... %}`. `closer` is empty if the template ends first, or the tag is too long."""

    opener: str
    tokens: tuple[Token, ...]
    closer: str

    def __str__(self) -> str:
        return f"{self.opener}{''.join(map(str, self.tokens))}{self.closer}"

    @property
    def statement(self) -> str | None:
        return self.tokens[0].text if self.opener.startswith("{%") and self.tokens else None


def split(source: str) -> Iterator[str | Tag]:
    """Yield a template's text and tags in order. Comments and raw blocks count as text."""
    text_start = position = 0
    while start := _START.search(source, position):
        position = start.end()
        if not start["inert"]:
            yield source[text_start : start.start()]
            tag = _read_tag(source, start)
            yield tag
            text_start = position = start.start() + len(str(tag))
    yield source[text_start:]


def _read_tag(source: str, start: re.Match[str]) -> Tag:
    tokens: list[Token] = []
    position, depth = start.end(), 0
    while not (end := depth <= 0 and _END[start[0][:2]].match(source, position)):
        if len(tokens) > MAX_TAG_TOKENS or not (found := _TOKEN.match(source, position)):
            return Tag(start[0], tuple(tokens), "")
        kind: Any = found.lastgroup
        tokens.append(Token(kind, found[kind], found["space"]))
        depth += (found[kind] in ("(", "[", "{")) - (found[kind] in (")", "]", "}"))
        position = found.end()
    return Tag(start[0], tuple(tokens), end[0])


def drop_leading_dots(source: str) -> str:
    """`{{ .rate.tone }}` means `{{ rate.tone }}`."""
    return "".join(part if isinstance(part, str) else str(_without_leading_dots(part)) for part in split(source))


def _without_leading_dots(tag: Tag) -> Tag:
    kept: list[Token] = []
    for token in tag.tokens:
        if token.kind == "name" and kept and kept[-1].text == "." and not _ends_operand(kept[:-1][-2:], tag):
            token = token._replace(space=kept.pop().space or (" " if kept and kept[-1].kind == "name" else ""))
        kept.append(token)
    return Tag(tag.opener, tuple(kept), tag.closer)


def _ends_operand(tokens: list[Token], tag: Tag) -> bool:
    if not tokens or (tag.statement and len(tokens) == 1):
        return False
    if tokens[-1].text in KEYWORDS:
        return len(tokens) > 1 and tokens[-2].text == "."
    return tokens[-1].kind != "symbol" or tokens[-1].text in (")", "]", "}", ".")


@dataclass(frozen=True, slots=True)
class Operand:
    """Tokens `start` to `end` of a tag. They are a variable's `chain`, or a literal if `chain` is empty."""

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
        """Whether an adjacent comparison applies to this operand itself, and not to a larger expression."""
        return not (_BINDS_TIGHTER & {*self.before(), *self.after()} or self.after() in (("[",), ("(",)))

    @property
    def is_truth_value(self) -> bool:
        """Whether this operand is the whole condition of a guard, or of an `if`, `not`, `and` or `or`."""
        before, after = "".join(self.before()), "".join(self.after())
        return before in ("", "not", "and", "or", "if", "elif") and after in ("", "and", "or", "else")


def operands(tag: Tag) -> list[Operand]:
    found = []
    position = _expression_start(tag)
    while position < len(tag.tokens):
        operand = Operand(tag, position, position + 1, ())
        token = tag.tokens[position]
        if token.kind == "name" and not token.is_literal and _is_variable(operand):
            operand = _read_chain(tag, position)
        if operand.chain or (token.is_literal and operand.before() != (".",)):
            found.append(operand)
        position = operand.end
    return found


def neighbours(found: list[Operand], operators: tuple[str, ...]) -> Iterator[tuple[Operand, Operand]]:
    """Yield each pair of operands that one of `operators` compares directly, in both orders."""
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
    """The position of the first token that the tag reads, after any names that it defines."""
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


def _read_chain(tag: Tag, start: int) -> Operand:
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
