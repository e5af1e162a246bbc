"""Every call leaves a line in ledger.txt. The words in an order's name say what befalls it."""

import asyncio
from pathlib import Path

import hames

LEDGER = Path(__file__).parents[1] / "ledger.txt"


def note(action: str, order: str, key: str = "-") -> bool:
    """True the first time."""
    is_new = not LEDGER.exists() or f"{action} {order} " not in LEDGER.read_text()
    with LEDGER.open("a") as ledger:
        print(action, order, key, file=ledger)
    return is_new


@hames.tool(effect="read")
def invoice(order: str) -> dict[str, object]:
    """A file, and text that is too long to stay in its event."""
    note("invoice", order)
    return {"scan": hames.File(b"\x00\xff scan", "scan.bin"), "terms": "货到付款 \x00" * 200}


@hames.tool(effect="idempotent")
async def reserve(order: str) -> str:
    """Set the goods aside."""
    if note("reserve", order, hames.idempotency_key()) and "resent" in order:
        await asyncio.Event().wait()
    return "reserved"


@hames.tool(effect="once", key="{{ args.order }}", permission="orders:charge")
async def charge(order: str) -> str:
    """Take the money."""
    if "lost" in order and note("lose", order):
        raise ConnectionResetError("the request was lost")
    note("charge", order, hames.idempotency_key())
    if "doubt" in order:
        raise ConnectionResetError("the reply was lost")
    if "killed" in order:
        await asyncio.Event().wait()
    return "charged"


@hames.tool(effect="once", approval="{{ 'approval' in args.order }}")
def ship(order: str) -> str:
    """Send the goods."""
    if "failed" in order and note("refuse", order):
        raise hames.ToolError("no van")
    note("ship", order, hames.idempotency_key())
    return "shipped"


@hames.tool(effect="once")
def remind(order: str) -> str:
    """Ask for the papers again."""
    note("remind", order, hames.idempotency_key())
    return "reminded"
