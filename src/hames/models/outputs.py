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


@dataclass(frozen=True, slots=True)
class OutputType:
    schema: JsonObject | None = None  # None: plain text
    _adapter: TypeAdapter[Any] | None = None

    def build(self, value: Json) -> Any:
        """The instance that checked JSON stands for."""
        return self._adapter.validate_json(encode(value)) if self._adapter else value

    def problems(self, value: Json) -> list[str]:
        """What the type's own validators find, beyond its schema. Pass this as a model call's `check`."""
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


# Classes only. Literal["a", "b"] equals Literal["b", "a"], so a cache would give both the schema of whichever came
# first, and a resumed run might make another request than it recorded.
_of_class = functools.lru_cache(maxsize=256)(_of_type)


MAX_CANDIDATES = 20
MAX_REPAIRED_CHARS = 100_000

_FENCE = re.compile(r"```[\w-]*+[ \t\r]*+\n?(.*?)```", re.DOTALL)
_OPENER = re.compile(r"[{\[]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)


def strict_json(text: str) -> Json:
    """Raises ValueError, also for what Python reads and a journal cannot hold, such as NaN."""
    try:
        return to_json(json.loads(text))
    except (BadValue, RecursionError) as error:
        raise ValueError(str(error)) from None


def candidates(text: str) -> Iterator[Json]:
    """The values in `text` that might be the answer, likeliest first."""
    text = text.rpartition(THINK_CLOSE)[2].removeprefix("\ufeff")
    fenced = [found[1].strip() for found in _FENCE.finditer(text)]
    # A model that corrects itself, or quotes the format first, ends on its answer.
    pieces = [text.strip(), *reversed(fenced), *reversed(list(_bracketed(text)))]
    for piece in list(dict.fromkeys(pieces))[:MAX_CANDIDATES]:
        try:
            yield strict_json(piece)
        except ValueError:
            yield from _repaired(piece)


def is_balanced(text: str) -> bool:
    return sum(map(_depth_change, _STRING_OR_BRACKET.findall(text))) == 0


def _depth_change(token: str) -> int:
    return (token in ("{", "[")) - (token in ("}", "]"))


def _bracketed(text: str) -> Iterator[str]:
    """Outermost brackets only: a whole value inside one that never closes is a fragment."""
    position = 0
    while opener := _OPENER.search(text, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opener.start()):
            depth += _depth_change(token[0])
            if depth == 0:
                position = token.end()
                yield text[opener.start() : position]
                break
        else:
            return


def _repaired(piece: str) -> Iterator[Json]:
    if len(piece) <= MAX_REPAIRED_CHARS and next(_bracketed(piece), None) == piece:
        import json_repair

        try:
            value = strict_json(json_repair.repair_json(piece, skip_json_loads=True))
        except (ValueError, RecursionError):
            return
        # Prose in braces is "repaired" to an empty object or a list of words.
        if value and isinstance(value, dict) == piece.startswith("{"):
            yield value


Check: TypeAlias = Callable[[Json], list[str]]

CUT_OFF = "the reply was cut off by the length limit, so it must be shorter"


class Reading(NamedTuple):
    value: Json
    problems: list[str]  # none: the value is good
    lenient: bool = False


def read_output(text: str, problems_of: Check, *, may_be_text: bool = False) -> Reading:
    """The first value in `text` that has no problems, or else the likeliest with its problems."""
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
    """Asked for a string, a model often leaves out the quotes."""
    return schema.get("type") == "string" or "enum" in schema


def json_text(value: Json) -> str:
    return encode(value).decode("utf-8", "surrogatepass")


def format_instructions(schema: JsonObject) -> str:
    return f"Give your answer as JSON alone, matching this JSON Schema:\n{json_text(schema)}"


def feedback(problems: list[str], instructions: str) -> str:
    return "\n".join(["That reply cannot be used:", *(f"- {problem}" for problem in problems), instructions]).strip()
