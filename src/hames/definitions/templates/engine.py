"""Evaluates templates with MiniJinja, over read-only views of JSON data, and defines Hames's own filters.

The date filters take ISO 8601 text, or a number of seconds since 1970. None of them reads a clock.
"""

import calendar
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import minijinja

_EXACT_UNITS = ("weeks", "days", "hours", "minutes", "seconds")
_DATE_CHARS = len("2026-01-31")


class TemplateError(Exception):
    """A template could not be rendered."""


class Undefined(TemplateError):
    """The template read a value that does not exist. The argument is the expression that it read, if known."""


class OutOfFuel(TemplateError):
    pass


class _View:
    """Wraps a list or a dict. MiniJinja can call any public method of an object, so it never gets the data itself."""

    __slots__ = ("_data", "_missed")

    def __init__(self, data: Any) -> None:
        self._data = data
        self._missed = None

    def __getitem__(self, key: Any) -> Any:
        try:
            return _view(self._data[key])
        except KeyError:
            self._missed = key
            raise

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return map(_view, self._data)

    def __str__(self) -> str:
        return as_text(self._data)

    __repr__ = __str__


@Sequence.register
class _List(_View):
    __slots__ = ()


@Mapping.register
class _Table(_View):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        # After a missing key MiniJinja tries the attribute: `order.items` must stay undefined, unlike `order.items()`.
        missed, self._missed = self._missed, None
        if name == missed or name not in ("items", "keys", "values", "get"):
            raise AttributeError(f"a table has no method {name}")
        method = getattr(self._data, name)
        return lambda *args: _view(method(*args) if name == "get" else list(method(*args)))


def as_text(value: Any) -> str:
    """Return text unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else _to_json(value)


def evaluate(program: str, names: dict[str, Any], keeps_type: bool, fuel: int) -> Any:
    shown: list[Any] = []
    views = {name: _view(value) for name, value in names.items()}
    try:
        text = _environment(fuel).render_str(program, **views, _show=shown.append if keeps_type else as_text)
        return (_plain(shown[0]) if shown else None) if keeps_type else text
    except minijinja.TemplateError as error:
        if error.kind == "UndefinedError":
            raise Undefined("") from None
        raise (OutOfFuel if error.kind == "OutOfFuel" else TemplateError)(error.detail or error.kind) from None
    except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise TemplateError(str(error)) from None


def free_names(source: str, variables: set[str]) -> set[str]:
    """The names that a template needs from outside. A built-in such as `range` counts if it is in `variables`."""
    environment = _environment(None)
    try:
        # A task may have the same name as a built-in function.
        return environment.undeclared_variables_in_str(source) - (environment.globals.keys() - variables)
    except UnicodeEncodeError:
        raise TemplateError("it holds half of a surrogate pair") from None
    except minijinja.TemplateError as error:
        detail = f"{error.detail} (line {error.line} of the template)" if "\n" in source else error.detail
        raise TemplateError(detail) from None


@functools.lru_cache(maxsize=256)
def has_function(kind: str, name: str) -> bool:
    return bool(_environment(None).eval_expr(f"name is {kind}", name=name))


@functools.lru_cache(maxsize=4)
def _environment(fuel: int | None) -> minijinja.Environment:
    filters = {function.__name__: function for function in FILTERS}
    environment = minijinja.Environment(
        filters={**filters, "tojson": _to_json, "fromjson": lambda text: _view(json.loads(text))},
        globals={"_missing": _missing, "_ordered": _ordered, "null": None},
        undefined_behavior="strict",
        keep_trailing_newline=True,
        debug=False,
        fuel=fuel,
    )
    environment.remove_global("debug")
    return environment


def _view(value: Any) -> Any:
    if isinstance(value, dict):
        return _Table(value)
    return _List(value) if isinstance(value, list) else value


def _unwrap(value: Any) -> Any:
    if isinstance(value, _View):
        return value._data
    raise TypeError(f"a {type(value).__name__} is not a JSON value")


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_unwrap, indent=indent)


def _plain(value: Any) -> Any:
    return value if type(value) in (str, int, bool) else json.loads(_to_json(value))


def _missing(spelling: str) -> None:
    raise Undefined(spelling)


def _ordered(value: Any, other: Any, spelling: str) -> Any:
    kinds = {float if type(side) is int else type(side) for side in (value, other)}
    if kinds not in ({float}, {str}, {_List}):
        ours, theirs = _to_json(value)[:80], _to_json(other)[:80]
        raise TemplateError(f"{spelling} is {ours}, which is neither more nor less than {theirs}")
    return value


def date(value: Any, format: str = "%Y-%m-%d") -> str:
    return _parse(value).strftime(format)


def date_add(value: Any, years: int = 0, months: int = 0, **amounts: float) -> str:
    if unknown_units := sorted(amounts.keys() - _EXACT_UNITS):
        raise ValueError(f"date_add takes years, months, {', '.join(_EXACT_UNITS)}, not {unknown_units[0]!r}")
    moment = _parse(value)
    year, month = divmod((moment.year + years) * 12 + moment.month - 1 + months, 12)
    day = min(moment.day, calendar.monthrange(year, month + 1)[1])
    return _format_like(value, moment.replace(year=year, month=month + 1, day=day) + timedelta(**amounts))


def start_of(value: Any, unit: str) -> str:
    day = _parse(value).replace(hour=0, minute=0, second=0, microsecond=0)
    starts = {
        "day": day,
        "week": day - timedelta(days=day.weekday()),
        "month": day.replace(day=1),
        "quarter": day.replace(month=day.month - (day.month - 1) % 3, day=1),
        "year": day.replace(month=1, day=1),
    }
    if unit not in starts:
        raise ValueError(f"start_of takes {', '.join(starts)}, not {unit!r}")
    return _format_like(value, starts[unit])


def timezone(value: Any, name: str) -> str:
    return _parse(value).astimezone(ZoneInfo(name)).isoformat()


def timestamp(value: Any) -> float:
    return _parse(value).timestamp()


FILTERS: list[Callable[..., Any]] = [date, date_add, start_of, timezone, timestamp]


def _parse(value: Any) -> datetime:
    try:
        moment = datetime.fromtimestamp(value, UTC) if type(value) in (int, float) else datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise ValueError(f"{str(value)[:80]!r} is not a date such as 2026-01-31 or 2026-01-31T09:30:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _format_like(value: Any, moment: datetime) -> str:
    stays_a_date = isinstance(value, str) and len(value) == _DATE_CHARS and moment.time() == datetime.min.time()
    return moment.date().isoformat() if stays_a_date else moment.isoformat()
