"""The defences of structured output, after the provider's own: lenient parsing, then validation and feedback."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from hames.definitions.schemas import violations
from hames.journal.values import Json, JsonObject, encode
from hames.models.lenient import candidates, strict_json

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
