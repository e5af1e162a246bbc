"""Parses values typed on the command line: JSON arguments, and `-p K=V` params."""

import contextlib
import json
from pathlib import Path

from hames.cli.files import read_file
from hames.definitions.schema.checks import field_schema, violations
from hames.errors import UsageError
from hames.journal.blobs import to_json_with_files
from hames.journal.values import File, Json, JsonObject


def parse_json(text: str, what: str) -> Json:
    """Parse `text` as JSON or, if it is `@FILE`, the contents of that file."""
    try:
        return _loads(_contents(read_file(Path(text[1:]).expanduser())) if text.startswith("@") else text)
    except UnicodeError:
        raise UsageError(f"{what} is not UTF-8; save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} is not JSON: {error}. Text needs its double quotes, as in '\"yes\"'") from None


def parse_params(pairs: list[str], document: str | None, schema: JsonObject | None) -> JsonObject:
    """Merge the `K=V` pairs into the JSON object in `document`. A pair overrides a key of the same name."""
    params = {} if document is None else parse_json(document, "--params")
    if not isinstance(params, dict):
        raise UsageError("--params must be a JSON object", code="bad_params")
    given: dict[str, list[str | File]] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"-p takes K=V or K=@FILE, not {pair!r}", code="bad_params")
        is_file = text.startswith("@") and not text.startswith("@@")
        given.setdefault(name, []).append(read_file(Path(text[1:]).expanduser()) if is_file else text.removeprefix("@"))
    return params | {name: _fit_to_schema(values, field_schema(schema, name)) for name, values in given.items()}


def _fit_to_schema(values: list[str | File], schema: Json) -> Json:
    """Return the simplest reading that fits the schema or, if none fits, the one whose error will be most helpful."""
    readings = [_readings(value) for value in values]
    as_lists = [[each[min(rank, len(each) - 1)] for each in readings] for rank in range(3)]
    candidates = [*readings[0], *as_lists] if len(values) == 1 else [*as_lists, *readings[-1]]
    fitting = (each for each in candidates if not violations(schema, to_json_with_files(each, "params", [])))
    return next(fitting, as_lists[-1] if len(values) > 1 else readings[0][-1 if isinstance(values[0], str) else 0])


def _readings(value: str | File) -> list[Json]:
    """List the possible readings of a value, simplest first: as a file, as text, and as the JSON in that text."""
    readings: list[Json] = [value]
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, File):
            readings.append(_contents(value))
        readings.append(_loads(readings[-1]))
    return readings


def _contents(file: File) -> str:
    return file.data.decode("utf-8-sig")


def _loads(text: str) -> Json:
    value = json.loads(text)
    json.dumps(value, allow_nan=False)  # Python parses NaN and 1e999, but they are not valid JSON values.
    return value
