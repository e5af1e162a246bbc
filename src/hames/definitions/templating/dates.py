"""Date filters. Dates are ISO 8601 text, as everywhere in JSON; a number is seconds since 1970. None reads a clock."""

import calendar
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

_EXACT_UNITS = ("weeks", "days", "hours", "minutes", "seconds")
_DATE_CHARS = len("2026-01-31")


def date(value: Any, format: str = "%Y-%m-%d") -> str:
    return _parse(value).strftime(format)


def date_add(value: Any, years: int = 0, months: int = 0, **amounts: float) -> str:
    if strange := sorted(amounts.keys() - _EXACT_UNITS):
        raise ValueError(f"date_add takes years, months, {', '.join(_EXACT_UNITS)}, not {strange[0]!r}")
    moment = _parse(value)
    year, month = divmod((moment.year + years) * 12 + moment.month - 1 + months, 12)
    day = min(moment.day, calendar.monthrange(year, month + 1)[1])
    return _spell_like(value, moment.replace(year=year, month=month + 1, day=day) + timedelta(**amounts))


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
    return _spell_like(value, starts[unit])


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


def _spell_like(value: Any, moment: datetime) -> str:
    stays_a_date = isinstance(value, str) and len(value) == _DATE_CHARS and moment.time() == datetime.min.time()
    return moment.date().isoformat() if stays_a_date else moment.isoformat()
