"""What all definitions share: the base model, common field types, versions and known names."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Generic, Literal, Protocol, TypeAlias, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from hames.definitions.schema.checks import written_schema_mistake
from hames.journal.values import JsonObject

NAME = r"^\w[\w.-]{0,127}$"
VERSION = r"^[\w.+-]{1,64}$"
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*"
MAX_DURATION_S = 100 * 365 * 86400


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def written_fields(model: type[BaseModel]) -> dict[str, Any]:
    """Map each key, as users write it, to its type."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def seconds(duration: Any) -> float:
    """Read a number of seconds, a timedelta, or text such as "500ms", "3d" or "1h30m"."""
    text = str(duration).strip()
    total = math.nan
    if isinstance(duration, timedelta):
        total = duration.total_seconds()
    elif type(duration) in (int, float) or re.fullmatch(r"\d+(\.\d+)?", text):
        total = float(text)
    elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
        total = sum(float(amount) * _UNITS_S[unit] for amount, unit in re.findall(_DURATION_PART, text))
    if not 0 <= total <= MAX_DURATION_S:
        raise ValueError(f'{duration!r} is not a duration; write seconds, or text such as "500ms", "10m" or "3d"')
    return total


def header_value(text: str) -> str:
    text = text.strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("holds a character that an HTTP header cannot carry")
    return text


def _check_schema(schema: JsonObject) -> JsonObject:
    if mistake := written_schema_mistake(schema):
        raise ValueError(f"not a valid JSON Schema: {mistake}")
    return schema


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def as_list(given: Any) -> Any:
    """Accept a single string where a list of strings is expected."""
    return [given] if isinstance(given, str) else given


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be a URL that starts with http:// or https://")
    if "{" in parts.netloc:
        raise ValueError("a {placeholder} may not stand in the host")
    if "{{" in url:
        raise ValueError("a URL takes an argument as {name}, with single braces")
    if parts.port == 0:  # Reading `port` also raises ValueError if the port is not a number.
        raise ValueError("the port may not be 0")
    return url


Text: TypeAlias = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float)]
Duration: TypeAlias = Annotated[float, BeforeValidator(seconds, json_schema_input_type=float | str)]
Schema: TypeAlias = Annotated[JsonObject, AfterValidator(_check_schema)]
HeaderName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]
HeaderValue: TypeAlias = Annotated[str, AfterValidator(header_value)]
Effect: TypeAlias = Literal["read", "idempotent", "once"]


class BudgetSpec(Spec):
    tokens: int | None = Field(None, gt=0)
    usd: float | None = Field(None, gt=0)


class Versioned(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str | None: ...


Entry = TypeVar("Entry", bound=Versioned)


def label_of(name: str, version: str | None) -> str:
    return f"{name}@{version}" if version else name


class Registry(Generic[Entry]):
    """Definitions by name and version. Iterating gives the highest version of each name."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._by_name: dict[str, list[Entry]] = {}
        for entry in sorted(entries, key=lambda entry: (entry.name, _version_key(entry.version))):
            self._by_name.setdefault(entry.name, []).append(entry)

    def __iter__(self) -> Iterator[Entry]:
        return (versions[-1] for versions in self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def get(self, ref: str) -> Entry | None:
        """Look up `name@version`, or a plain `name`, which means its highest version."""
        name, at, version = ref.partition("@")
        return next((entry for entry in reversed(self.versions(name)) if not at or entry.version == version), None)

    def all_versions(self) -> list[Entry]:
        return [each for latest in self for each in self.versions(latest.name)]

    def versions(self, name: str) -> list[Entry]:
        """All versions of a name, lowest first."""
        return self._by_name.get(name, [])


def _version_key(version: str | None) -> tuple[object, ...]:
    """The sort key for versions: no version < 1.9 < 1.10.0-rc.1 < 1.10.0."""
    release, _, prerelease = (version or "").partition("+")[0].removeprefix("v").partition("-")
    return _natural_key(release), not prerelease, _natural_key(prerelease)


def _natural_key(text: str) -> list[tuple[int, str]]:
    return [(int(digits or -1), letters) for digits, letters in re.findall(r"(\d+)|([^\d.]+)", text)]


@dataclass(frozen=True, slots=True)
class Known:
    """The names that definitions may refer to, both as `name` and as `name@version`."""

    tools: Collection[str]
    agents: Collection[str]
    workflows: Collection[str]
    models: Collection[str]

    def has_tool(self, ref: str) -> bool:
        """An entry `name.*` matches any tool of a server whose tools could not be listed."""
        families = (f"{ref[:position]}.*" for position, sign in enumerate(ref) if sign == ".")
        return ref in self.tools or any(family in self.tools for family in families)
