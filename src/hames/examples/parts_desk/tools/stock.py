import re
import sqlite3
from contextlib import closing
from pathlib import Path

import hames

DATA = Path(__file__).parent.parent / "data"
PART_NUMBER = re.compile(r"\b([A-Z]{2})[- ]?(\d{4})\b")


@hames.tool(effect="read")
def look_up_part(label: str) -> dict[str, str | int]:
    """The stock of the part whose number is in the text of a label."""
    parts = {f"{letters}-{digits}" for letters, digits in PART_NUMBER.findall(label)}
    if len(parts) != 1:
        raise hames.ToolError(f"The label must show one part number such as BX-4417. It was read as {label.strip()!r}.")
    part = parts.pop()
    with closing(open_stock()) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("SELECT * FROM parts WHERE part = ?", [part]).fetchone()
    if row is None:
        raise hames.ToolError(f"The label was read as {part}, and there is no such part.")
    return dict(row)


def open_stock() -> sqlite3.Connection:
    """Your own data/stock.db or, while there is none, the sample."""
    if (DATA / "stock.db").exists():
        return sqlite3.connect(DATA / "stock.db")
    sample = sqlite3.connect(":memory:")
    sample.executescript((DATA / "stock.sql").read_text(encoding="utf-8-sig"))
    return sample
