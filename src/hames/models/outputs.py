"""Structured output: the type that a caller asks for, lenient parsing, validation, and feedback to the model."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from hames.definitions.keywords import list_invalid
from hames.definitions.schema.checks import violations, written_schema_mistake
from hames.errors import UsageError
from hames.journal.values import BadValue, Json, JsonObject, encode, to_json
from hames.models.live import THINK_CLOSE

Check: TypeAlias = Callable[[Json], list[str]]


MAX_CANDIDATES = 20
MAX_REPAIRED_CHARS = 100_000
CUT_OFF = "the reply was cut off by the length limit, so it must be shorter"

_FENCE = re.compile(r"```[\w-]*+[ \t\r]*+\n?(.*?)```", re.DOTALL)
_OPENER = re.compile(r"[{\[]")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ELLIPSIS = re.compile(r"\.\.|…")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)


@dataclass(frozen=True, slots=True)
class OutputType:
    schema: JsonObject | None = None  # None means plain text.
    adapter: TypeAdapter[Any] | None = None

    def build(self, value: Json) -> Any:
        """Convert validated JSON to an instance of the type."""
        return self.adapter.validate_json(encode(value)) if self.adapter else value

    def problems(self, value: Json) -> list[str]:
        """Return the errors of the type's own validators. Pass this method as a model call's `check`."""
        try:
            self.build(value)
        except ValidationError as error:
            return list_invalid(error)
        return []


def output_type(output: Any) -> OutputType:
    if output is None or output is str:
        return OutputType()
    if isinstance(output, type):
        return _of_class(output)
    if not isinstance(output, dict):
        return _of_type(output)
    if mistake := written_schema_mistake(output):
        raise UsageError(f"output is not a valid JSON Schema: {mistake}")
    return OutputType(output)


def _of_type(output: Any) -> OutputType:
    try:
        adapter = TypeAdapter(output)
        return OutputType(adapter.json_schema(), adapter)
    except PydanticUserError as error:
        raise UsageError(f"output must be a JSON Schema or a type that has one, and {output!r} is neither") from error


# Only classes are cached. Literal["a", "b"] equals Literal["b", "a"], so a cache would give both the schema of the
# first one used, and a resumed run could then make a different request from the one it recorded.
_of_class = functools.lru_cache(maxsize=256)(_of_type)


def strict_json(text: str) -> Json:
    """Parse JSON. Values that Python accepts but a journal cannot hold, such as NaN, also raise ValueError."""
    try:
        return to_json(json.loads(text))
    except (BadValue, RecursionError) as error:
        raise ValueError(str(error)) from None


def candidates(text: str) -> Iterator[Json]:
    """Yield the JSON values in `text` that could be the answer, most likely first."""
    text = text.rpartition(THINK_CLOSE)[2].removeprefix("\ufeff")
    fenced = [found[1].strip() for found in _FENCE.finditer(text)]
    # Later pieces come first, because a model that corrects itself or quotes the format ends with its answer.
    spans = [text[span] for span in bracketed(text) if not _is_aside(text, span)]
    pieces = [text.strip(), *reversed(fenced), *reversed(spans)]
    for piece in list(dict.fromkeys(pieces))[:MAX_CANDIDATES]:
        try:
            yield strict_json(piece)
        except ValueError:
            yield from _repaired(piece)


def is_balanced(text: str) -> bool:
    return sum(map(_depth_change, _STRING_OR_BRACKET.findall(text))) == 0


def _depth_change(token: str) -> int:
    return (token in ("{", "[")) - (token in ("}", "]"))


def _is_aside(text: str, span: slice) -> bool:
    """Prose has square brackets of its own, as in "see [1]". A bare list needs a colon before it, or its own line."""
    if text[span.start] == "{" or any(mark in text[span] for mark in "\"'{"):
        return False
    before = text[max(span.start - 80, 0) : span.start].rstrip(" \t*")
    after = text[span.stop : span.stop + 80].lstrip(" \t*.")
    is_alone = before[-1:] in ("", "\n") and after[:1] in ("", "\r", "\n")
    return not (is_alone or before.endswith((":", "：", "`", "=")))


def bracketed(text: str) -> Iterator[slice]:
    """Yield the outermost bracketed spans. A value inside a bracket that never closes is only a fragment."""
    position = 0
    while opener := _OPENER.search(text, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opener.start()):
            depth += _depth_change(token[0])
            if depth == 0:
                position = token.end()
                yield slice(opener.start(), position)
                break
        else:
            return


def _repaired(piece: str) -> Iterator[Json]:
    if len(piece) <= MAX_REPAIRED_CHARS and next(bracketed(piece), None) == slice(0, len(piece)):
        if _ELLIPSIS.search(_QUOTED.sub("", piece)):  # It stands for items that the model left out.
            return
        import json_repair

        try:
            value = strict_json(json_repair.repair_json(piece, skip_json_loads=True))
        except (ValueError, RecursionError):
            return
        # json_repair turns prose in braces into an empty object or a list of words, which is not an answer.
        if value and isinstance(value, dict) == piece.startswith("{"):
            yield value


class Reading(NamedTuple):
    value: Json
    problems: list[str]  # Empty if the value is valid.
    lenient: bool = False


def read_output(text: str, problems_of: Check, *, may_be_text: bool = False) -> Reading:
    """Return the first valid value in `text`, or else the most likely value with its problems."""
    first: Reading | None = None
    try:
        value = strict_json(text)
    except ValueError:
        for value in candidates(text):
            reading = Reading(value, problems_of(value), lenient=True)
            if not reading.problems:
                return reading
            first = first or reading
    else:
        first = Reading(value, problems_of(value))
    if may_be_text and (first is None or first.problems) and text.strip() and not problems_of(text.strip()):
        return Reading(text.strip(), [], lenient=True)
    return first or Reading(None, ["the reply holds no complete JSON value"])


def checker(schema: JsonObject, check: Check | None) -> Check:
    return lambda value: [str(each) for each in violations(schema, value)] or (check(value) if check else [])


def takes_text(schema: JsonObject) -> bool:
    """Whether bare text can be the answer. A model that is asked for a string often leaves out the quotes."""
    return schema.get("type") == "string" or "enum" in schema


def json_text(value: Json) -> str:
    return encode(value).decode("utf-8", "surrogatepass")


def format_instructions(schema: JsonObject) -> str:
    return f"Give your answer as JSON alone, matching this JSON Schema:\n{json_text(schema)}"
