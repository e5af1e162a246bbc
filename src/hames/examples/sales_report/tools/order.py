"""Holds what the model read from a request against the request itself, and turns its period into dates."""

import calendar
import re
from datetime import date, datetime, timedelta

import hames

ADDRESS = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+", re.ASCII)
MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
MONTHS = {name.lower(): number % 13 for number, name in enumerate([*calendar.month_name, *calendar.month_abbr]) if name}
DAY = timedelta(days=1)


@hames.tool(effect="read")
def check_order(request: str, period: str, recipient: str, now: datetime) -> dict[str, str]:
    """Confirm the period and the recipient of a report, and give the period's first and last day."""
    addresses = {address.lower() for address in ADDRESS.findall(request)}
    if len(addresses) != 1:
        raise hames.ToolError("The request must name exactly one email address to send the report to.")
    if recipient.lower() not in addresses:
        raise hames.ToolError(f"The model read the recipient as {recipient!r}, which is not the request's address.")
    words = plain(period)
    try:
        days = days_of(words, now.astimezone().date()) if f" {words} " in f" {plain(request)} " else None
    except (ValueError, OverflowError) as error:
        raise hames.ToolError(f"{period!r} is not in the calendar: {error}.") from None
    if days is None:
        raise hames.ToolError(
            f"The model read the period as {period!r}. Name one such as last week, this month, yesterday, "
            "the last 10 days, March 2026 or 2026-03-01 to 2026-03-15."
        )
    first, last = days
    label = spell(first) if first == last else f"{spell(first)} to {spell(last)}"
    return {"recipient": recipient, "period": label, "first": first.isoformat(), "last": last.isoformat()}


def plain(text: str) -> str:
    """Lower-case words, without punctuation, possessives and words that add nothing to a period."""
    words = re.findall(r"[a-z0-9-]+", re.sub(r"['’]s\b", "", text.lower()))
    return " ".join(word for word in words if word not in ("the", "for", "from", "in", "of", "sales"))


def days_of(words: str, today: date) -> tuple[date, date] | None:
    """Weeks start on Monday. "The last 10 days" end yesterday."""
    match words.split():
        case ["today"]:
            return today, today
        case ["yesterday"]:
            return today - DAY, today - DAY
        case ["this" | "current", "week" | "month" | "quarter" | "year" as unit]:
            return start_of(unit, today), today
        case ["last" | "previous" | "past", "week" | "month" | "quarter" | "year" as unit]:
            last = start_of(unit, today) - DAY
            return start_of(unit, last), last
        case ["last" | "previous" | "past", count, "days" | "weeks" as unit] if count.isdigit():
            return today - timedelta(**{unit: int(count)}), today - DAY
    return named_days(words, today)


def named_days(words: str, today: date) -> tuple[date, date] | None:
    match words.split():
        case [month] if month in MONTHS:
            return whole_month(today.year - (MONTHS[month] > today.month), MONTHS[month])
        case [month, year] if month in MONTHS and re.fullmatch(r"\d{4}", year):
            return whole_month(int(year), MONTHS[month])
        case [year] if re.fullmatch(r"\d{4}", year):
            return date(int(year), 1, 1), date(int(year), 12, 31)
    if named := re.fullmatch(r"(\d{4}-\d\d-\d\d)(?: to (\d{4}-\d\d-\d\d))?", words):
        return date.fromisoformat(named[1]), date.fromisoformat(named[2] or named[1])
    return None


def start_of(unit: str, day: date) -> date:
    if unit == "week":
        return day - day.weekday() * DAY
    return date(day.year, day.month - (day.month - 1) % MONTHS_IN[unit], 1)


def whole_month(year: int, month: int) -> tuple[date, date]:
    return date(year, month, 1), date(year, month, calendar.monthrange(year, month)[1])


def spell(day: date) -> str:
    return f"{day.day} {day:%B %Y}"
