"""Renders, checks and inspects templates. A template may be a whole value, or any string inside a list or table."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from hames.definitions.loading.environment import Expanded
from hames.definitions.loading.locations import Findings, Location
from hames.definitions.templates.engine import TemplateError, as_text
from hames.definitions.templates.parsed import Parsed, parse
from hames.definitions.templates.sandbox import off_loop as off_loop
from hames.definitions.templates.tokens import (
    ORDERINGS,
    Chain,
    Operand,
    Tag,
    drop_leading_dots,
    listed_after,
    neighbours,
    split,
)
from hames.definitions.wording import lookalike
from hames.errors import StepError
from hames.journal.values import Json

_QUOTED_CHARS = 80
_ANCHOR = re.compile(r"\{#[^\s#{}\"\\][^\n#{}\"\\]{0,60}\}")
_RAW = re.compile(r"\{%[-+]?\s*raw\b.*?endraw", re.DOTALL)
_SEARCHED_CHARS = 20_000


def render(value: Json, names: Mapping[str, Json]) -> Json:
    """`names` must hold plain JSON. The result may share objects with `names`, and is never rendered again."""
    if isinstance(value, str):
        try:
            return parse(value).render(names) if is_template(value) else value
        except TemplateError as failure:
            raise StepError(f"in {_quote(value)}: {failure}", code="template") from None
    if isinstance(value, dict):
        return {key: render(item, names) for key, item in value.items()}
    return [render(item, names) for item in value] if isinstance(value, list) else value


def render_text(value: Json, names: Mapping[str, Json]) -> str:
    """Render a prompt or a message. A result that is not text is encoded as JSON."""
    return as_text(render(value, names))


def guard(value: Json, names: Mapping[str, Json]) -> bool:
    verdict = render(value.strip() if isinstance(value, str) else value, names)
    if not isinstance(verdict, bool):
        raise StepError(f"{_quote(value)} must yield true or false (a boolean), not {_quote(verdict)}", code="template")
    return verdict


def is_template(text: str) -> bool:
    return "{" in text and ("{{" in text or "{%" in text or "{#" in text)


def mistake(value: Json) -> str | None:
    """Return why a template in `value` cannot be parsed, or None if all of them can."""
    for source in _sources(value):
        try:
            parse(source)
        except TemplateError as failure:
            return f"bad template {_quote(source)}: {dropped_text(source) or failure}{lookalike(_tags_of(source))}"
    return None


def dropped_text(source: str) -> str | None:
    """Say so if text such as Markdown's `{#intro}` opens a comment, which hides all up to the next `#}`."""
    for part in split(source) if "{#" in source else ():
        if isinstance(part, str) and (anchor := _ANCHOR.search(_RAW.sub("", part))):
            return f'{anchor[0]} opens a comment; to keep it as text, write {{{{ "{anchor[0]}" }}}}'
    return None


def comment_warnings(value: Json, place: Location = ()) -> Findings:
    """Find the `dropped_text` in every string of a definition."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from comment_warnings(item, (*place, key))
    elif isinstance(value, str) and (advice := dropped_text(value)):
        yield place, advice


def references(value: Json) -> set[tuple[str, ...]]:
    """Each name that `value` reads, with the fields that follow it, up to the first list index."""
    found: set[tuple[str, ...]] = set()
    for parsed in _parsed(value):
        chains = {_fields(read.chain) for read in parsed.reads}
        found |= chains | {(name,) for name in parsed.names - {chain[0] for chain in chains}}
    return found


def compared_literals(value: Json) -> dict[tuple[str, ...], set[Any]]:
    """The literals that each chain of fields is compared with. For `<` and other orderings, only numbers count."""
    found: dict[tuple[str, ...], set[Any]] = defaultdict(set)
    for parsed in _parsed(value):
        for read, literal in _comparisons(parsed):
            if parsed.is_free(read) and (fields := _fields(read.chain)) == read.chain:
                found[fields].add(literal)
    return dict(found)


def truth_values(value: Json) -> set[tuple[str, ...]]:
    """The chains of fields that a guard takes as true or false, alone or under `not`, `and` and `or`."""
    reads = [read for parsed in _parsed(value) for read in parsed.reads if read.is_truth_value]
    return {fields for read in reads if (fields := _fields(read.chain)) == read.chain}


def checked(value: Json) -> Json:
    """Validate a template field: escape the environment's values, check the syntax, and drop leading dots."""
    value = _map_text(value, lambda text: text.as_template() if isinstance(text, Expanded) else text)
    if reason := mistake(value):
        raise ValueError(reason)
    return _map_text(value, drop_leading_dots)


def _checked_guard(value: Json) -> Json:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    value = checked(value)
    if not (isinstance(value, bool) or (isinstance(value, str) and parse(value.strip()).is_expression)):
        raise ValueError(f'must be true, false or one expression such as "{{{{ total > 100 }}}}", not {_quote(value)}')
    return value


Template: TypeAlias = Annotated[Json, BeforeValidator(checked)]
TextTemplate: TypeAlias = Annotated[str, BeforeValidator(checked)]
Guard: TypeAlias = Annotated[bool | str, BeforeValidator(_checked_guard)]


def _map_text(value: Json, change: Callable[[str], str]) -> Json:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _sources(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sources(item)
    elif isinstance(value, str) and is_template(value):
        yield value


def _tags_of(source: str) -> str:
    return "".join(str(part) for part in split(source[:_SEARCHED_CHARS]) if isinstance(part, Tag))


def _parsed(value: Json) -> Iterator[Parsed]:
    return (parse(source) for source in _sources(value) if not mistake(source))


def _comparisons(parsed: Parsed) -> Iterator[tuple[Operand, Any]]:
    for operands in parsed.operands:
        yield from ((read, other.literal) for read, other in neighbours(operands, ("==", "!=")) if not other.chain)
        for read, other in neighbours(operands, ORDERINGS):
            if not other.chain and type(other.literal) in (int, float):
                yield read, other.literal
        yield from ((read, literal) for read in operands for literal in listed_after(read))


def _fields(chain: Chain) -> tuple[str, ...]:
    end = next((position for position, link in enumerate(chain) if isinstance(link, int)), len(chain))
    return tuple(map(str, chain[:end]))


def _quote(value: Json) -> str:
    text = " ".join(as_text(value)[: _QUOTED_CHARS * 4].split())
    text = text if len(text) <= _QUOTED_CHARS else f"{text[:_QUOTED_CHARS]}..."
    return f'"{text}"' if isinstance(value, str) else text
