"""The values in a journal: converting Python objects to JSON, encoding and checking it, files, and token usage."""

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, TypeAlias
from uuid import UUID

import pydantic_core
from pydantic_core import core_schema

from hames.errors import StepError, UsageError
from hames.journal.frozen import Frozen, once_if_frozen

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]

MAX_TAGS = 20
MAX_VALUE_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 200  # The nesting limit for a value that comes from outside Hames.
_MAX_STORED_DEPTH = 250  # Higher, because Hames nests such a value a few levels deep in its own records.
MAX_DIGITS = 4300  # Python refuses to parse a longer integer.
_TOO_MANY_DIGITS = 10**MAX_DIGITS
_SURELY_SMALL_CHARS = MAX_VALUE_BYTES // 8
_USAGE_PARTS = ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_LABEL = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}")


def _copier(*, shares_frozen: bool) -> Callable[[object], Json]:
    """It copies a value that is already plain JSON. It raises for anything else, whereas the encoder would guess."""
    part = core_schema.definition_reference_schema("json")
    fields = core_schema.dict_schema(core_schema.str_schema(strict=True), part)
    parts: dict[Any, core_schema.CoreSchema] = {
        **dict.fromkeys((str, bool, type(None)), core_schema.any_schema()),
        int: core_schema.int_schema(gt=-(2**63), lt=2**63 - 1),
        float: core_schema.float_schema(allow_inf_nan=False),
        list: core_schema.list_schema(part),
        dict: fields,
        Frozen: core_schema.any_schema() if shares_frozen else fields,
    }
    schema = core_schema.definitions_schema(part, [core_schema.tagged_union_schema(parts, type, ref="json")])
    return pydantic_core.SchemaValidator(schema).validate_python


_copy_plain = _copier(shares_frozen=False)
_copy_all_but_frozen = _copier(shares_frozen=True)


@dataclass(frozen=True, slots=True)
class File:
    """Bytes with a name and a type. A step that returns one yields the value `{file, name, content_type, size}`."""

    data: bytes = dataclasses.field(repr=False)
    name: str = "file"
    content_type: str = "application/octet-stream"


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens and the money that model calls have used. Two of them can be added."""

    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None means that some call had no known price, which differs from a price of 0.
    cache_read_tokens: int = 0  # These two are parts of `input_tokens`.
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0  # This is a part of `output_tokens`.

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [part.usd for part in (self, other) if part.tokens or part.usd is not None]
        usd = None if not costs or None in costs else sum(cost or 0.0 for cost in costs)
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            usd,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    def to_json(self) -> JsonObject:
        """A part that is 0 is left out."""
        totals = {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens, "usd": self.usd}
        return totals | {name: count for name in _USAGE_PARTS if (count := getattr(self, name))}


NO_USAGE = Usage()


class BadValue(StepError):
    code = "bad_value"


def is_file(value: Json) -> bool:
    return isinstance(value, dict) and value.keys() == {"file", "name", "content_type", "size"}


def encode(value: Json) -> bytes:
    """Encode a plain JSON value. Models do produce lone surrogates, which only the slower encoder accepts."""
    try:
        return pydantic_core.to_json(value)
    except pydantic_core.PydanticSerializationError:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")


def encode_items(items: Iterable[Json]) -> bytes:
    """Encode a list. A frozen item is encoded only once."""
    return b"[%b]" % b",".join(map(encode_item, items))


@once_if_frozen
def encode_item(item: Json) -> bytes:
    return encode(dict(item) if type(item) is Frozen else item)  # The encoder is much slower with a subclass.


def decode(body: bytes) -> Json:
    try:
        return pydantic_core.from_json(body)
    except ValueError:
        return json.loads(body.decode("utf-8", "surrogatepass"), parse_int=_integer)


def _integer(digits: str) -> int | str:
    """Format 1 stored integers too long for Python to parse. They are returned as text."""
    return digits if len(digits.lstrip("-")) > MAX_DIGITS else int(digits)


def copy(value: Json) -> Json:
    """Deep-copy a value that is already JSON."""
    return decode(encode(value)) if isinstance(value, dict | list) else value


def refuse(value: object, field: str) -> Json:
    raise BadValue(f"{field} is a {type(value).__name__}, which cannot be stored as JSON")


def is_plain_scalar(value: object) -> bool:
    """Whether the value is its own JSON form, and needs no copy or check. Most steps' arguments and outputs are."""
    if type(value) is int:
        return value.bit_length() < 64
    return value is None or type(value) is bool or (type(value) is str and len(value) < _SURELY_SMALL_CHARS)


def to_json(
    value: object,
    field: str = "value",
    otherwise: Callable[[object, str], Json] = refuse,
    *,
    shares_frozen: bool = False,
) -> Json:
    """Copy `value` as it would read back from a journal. `otherwise` converts each part that has no JSON form.

    A copy that is to be recorded in pages can share the value's frozen parts. It has no limit on its size as a whole.
    """
    if is_plain_scalar(value):
        return value
    try:
        plain = _copy_all_but_frozen(value) if shares_frozen else _copy_plain(value)
    except pydantic_core.ValidationError:
        plain = decode(encode(_convert(value, field, otherwise, _MAX_STORED_DEPTH)))
    if not shares_frozen and (size := len(encode(plain))) > MAX_VALUE_BYTES:
        raise BadValue(f"{field} is {size:,} bytes of JSON; the limit is {MAX_VALUE_BYTES:,}")
    return plain


def require_shallow(value: Json, field: str) -> None:
    """Refuse a value from outside that is nested too deeply to fit inside Hames's own records."""
    if type(value) is not dict and type(value) is not list:
        return
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [each for each in level if type(each) in (dict, list)]):
            return
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    raise BadValue(f"{field} is nested more than {MAX_DEPTH} deep, which is the limit")


def files_in(value: Json) -> Iterator[JsonObject]:
    """Yield every file value inside `value`."""
    unseen = [value]
    while unseen:
        item = unseen.pop()
        if is_file(item):
            if isinstance(item["file"], str) and _DIGEST.fullmatch(item["file"]):
                yield item
        elif isinstance(item, dict | list):
            unseen += reversed(item.values() if isinstance(item, dict) else item)


def is_label(text: object) -> bool:
    return isinstance(text, str) and bool(_LABEL.fullmatch(text))


def checked_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    """Keys hold no `:` or `=`, since URLs and command lines put those between a key and its value."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise UsageError(f"tags must be a mapping of at most {MAX_TAGS} keys to text")
    for key, value in tags.items():
        if not {":", "="}.isdisjoint(require_label(key, "a tag's key")):
            raise UsageError(f"a tag's key may hold neither : nor =, and {key!r} does")
        require_label(value, f"the tag {key}")
    return dict(tags)


def parse_tags(pairs: Sequence[str] | None, separator: str) -> dict[str, str]:
    """Tags as a command line or a URL gives them."""
    tags: dict[str, str] = {}
    for key, found, value in (pair.partition(separator) for pair in pairs or ()):
        if not found:
            raise UsageError(f"a tag is written KEY{separator}VALUE, and {key[:100]!r} is not")
        if tags.setdefault(key, value) != value:
            raise UsageError(f"the tag {key[:100]} is given twice, and a run has only one value for it")
    return checked_tags(tags)


def require_label(text: str, what: str) -> str:
    if not is_label(text):
        raise UsageError(f"{what} must be text of 1 to 200 characters, with no control characters")
    return text


def checked_json(value: object, field: str) -> Json:
    try:
        require_shallow(plain := to_json(value, field), field)
        return plain
    except BadValue as error:
        raise UsageError(error.message, code=error.code) from error


def _convert(value: Any, field: str, otherwise: Callable[[object, str], Json], depth: int) -> Json:
    if depth == 0:
        raise BadValue(f"{field[:80]}... contains itself, or is nested more than {MAX_DEPTH} deep")
    value = _simplify(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise BadValue(f"{field} is {value}, which JSON cannot hold")
    if isinstance(value, int) and abs(value) >= _TOO_MANY_DIGITS:
        raise BadValue(f"{field} is an integer of more than {MAX_DIGITS:,} digits, which is the limit")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        made = {_key(key, field): _convert(item, f"{field}.{key}", otherwise, depth - 1) for key, item in value.items()}
        if len(made) < len(value) and len(keys := {*value}) > len(made):
            [(twice, _)] = Counter(_key(key, field) for key in keys).most_common(1)
            raise BadValue(f"{field} has two keys that are both {twice[:80]!r} in JSON, whose keys are text")
        return made
    if isinstance(value, list | tuple | set | frozenset):
        items = [_convert(item, f"{field}[{index}]", otherwise, depth - 1) for index, item in enumerate(value)]
        # A set's order differs between processes, and a resumed run must make the same request.
        return items if isinstance(value, list | tuple) else sorted(items, key=encode)
    return otherwise(value, field)


def _simplify(value: Any) -> Any:
    if isinstance(value, Enum):
        return _simplify(value.value)
    if isinstance(value, date | time):
        return value.isoformat() if value == value else None  # pandas' missing time, NaT, is unequal to itself.
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal | PurePath | UUID):
        return str(value)
    if isinstance(value, File | type):
        return value
    if type(value).__module__.partition(".")[0] in ("numpy", "pandas"):
        return _from_numpy(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump(by_alias=True) if hasattr(value, "model_dump") else value


def _from_numpy(value: Any) -> Any:
    """NumPy's scalars and arrays, and the columns and missing values of pandas. Neither library is imported."""
    if type(value).__name__ == "NAType":
        return None
    if (kind := getattr(getattr(value, "dtype", None), "kind", None)) in ("M", "m") and not hasattr(value, "index"):
        value = value.astype("datetime64[us]" if kind == "M" else "timedelta64[us]")  # Nanoseconds give an integer.
    plain = value.tolist() if hasattr(value, "tolist") else value
    return plain if type(plain) is type(value) else _simplify(plain)


def _key(key: object, field: str) -> Json:
    simple = _convert(key, f"a key of {field}", refuse, 1) if isinstance(key, int) else _simplify(key)
    if simple is None or isinstance(simple, int | float):
        return json.dumps(simple)
    return simple if isinstance(simple, str) else refuse(key, f"a key of {field}")
