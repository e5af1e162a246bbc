"""Reads the sales and adds them up. Money is Decimal throughout."""

import csv
import re
import unicodedata
from collections import defaultdict
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

import hames

SALES_FILE = Path(__file__).parent.parent / "data" / "sales.csv"
COLUMNS = ("date", "region", "amount")


class Sale(BaseModel):
    day: date
    region: str
    amount: Decimal


@hames.tool(effect="read")
def read_sales(first: date, last: date) -> list[Sale]:
    """The sales from the first day to the last, both included."""
    try:
        lines = SALES_FILE.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except (OSError, UnicodeDecodeError) as error:
        raise hames.ToolError(f"data/sales.csv cannot be read as UTF-8 text: {error}") from None
    separator = max(",;\t", key="".join(lines[:1]).count)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    header = [name.lower() for name in next(rows, [])]
    if not set(COLUMNS) <= set(header):
        raise hames.ToolError(f"data/sales.csv must start with the line {','.join(COLUMNS)}; it starts with {header}")
    try:
        sales = [read_sale(header, row) for row in rows]
    except (ValueError, csv.Error) as error:
        raise hames.ToolError(f"data/sales.csv, line {reader.line_num}: {error}") from None
    return [sale for sale in sales if first <= sale.day <= last]


def read_sale(header: list[str], row: list[str]) -> Sale:
    if len(row) != len(header):
        raise ValueError(f"it has {len(row)} cells, and the first line has {len(header)}")
    day, region, amount = (row[header.index(column)] for column in COLUMNS)
    if not region:
        raise ValueError("the region is empty")
    if not re.fullmatch(r"-?\d+(\.\d\d?)?", amount):
        raise ValueError(f"write the amount {amount!r} as in 1234.50")
    return Sale(day=read_day(day), region=region, amount=Decimal(amount))


def read_day(text: str) -> date:
    # The sample's dates are relative, so that it has a last week on whatever day you try it.
    if ago := re.fullmatch(r"(\d{1,4}) days? ago", text):
        return date.today() - timedelta(days=int(ago[1]))
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ValueError(f"write the date {text!r} as in 2026-03-14") from None


@hames.tool(effect="read")
def add_up(sales: list[Sale]) -> dict[str, object]:
    """The total, and each region's part of it, largest first."""
    amounts: dict[str, Decimal] = defaultdict(Decimal)
    spellings: dict[str, str] = {}  # "West", "WEST" and "west." are one region, shown as it was first written
    for sale in sales:
        key = " ".join(unicodedata.normalize("NFKC", sale.region).casefold().split()).rstrip(".")
        amounts[spellings.setdefault(key, sale.region)] += sale.amount
    total = sum(amounts.values(), Decimal())
    regions = [
        {"region": region, "amount": amount, "sales": money(amount), "share": f"{amount / total:.1%}" if total else "-"}
        for region, amount in sorted(amounts.items(), key=lambda entry: (-entry[1], entry[0]))
    ]
    return {"total": money(total), "regions": regions}


def money(amount: Decimal) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):,.2f}"
