"""Splits a template into text and tags, and a tag into tokens. Joined again, they give the template back."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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


class Token(NamedTuple):
    kind: Literal["string", "number", "name", "symbol"]
    text: str
    space: str = ""  # what stands before it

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
    """Comments and raw blocks count as text."""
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
