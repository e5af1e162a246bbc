"""A made-up warehouse, bank and courier. Each writes its effect to one ledger, where `find_entry` can look it up."""

import json
from pathlib import Path
from typing import Any

import hames

LEDGER = Path(__file__).parent.parent / "ledger.jsonl"
PRICES = {"kettle": 40, "piano": 4000}
SERVED_COUNTRIES = {"DE", "GB", "SE", "US"}


@hames.tool(effect="once", reconcile="find_entry")
def reserve(order: str, item: str) -> dict[str, Any]:
    """Set an item aside."""
    return _enter("reserve", order, item=item, price=PRICES[item])


@hames.tool(effect="once", reconcile="find_entry")
def release(order: str, item: str) -> dict[str, Any]:
    """Put an item back."""
    return _enter("release", order, item=item)


@hames.tool(effect="once", reconcile="find_entry")
def charge(order: str, amount: int, currency: str) -> dict[str, Any]:
    """Charge the customer's card."""
    return _enter("charge", order, amount=amount, currency=currency)


@hames.tool(effect="once", reconcile="find_entry")
def refund(order: str, amount: int) -> dict[str, Any]:
    """Give a charge back."""
    return _enter("refund", order, amount=amount)


@hames.tool(effect="once", reconcile="find_entry")
def book_courier(order: str, country: str) -> dict[str, Any]:
    """Have an order collected."""
    if country not in SERVED_COUNTRIES:
        raise hames.ToolError(f"no courier goes to {country}")
    return _enter("ship", order, tracking=f"{country}-{order}")


@hames.tool(effect="once", reconcile="find_entry")
def recall_parcel(order: str) -> dict[str, Any]:
    """Call a collection off."""
    return _enter("recall", order)


@hames.tool(effect="read")
def find_entry(key: str, args: dict[str, Any]) -> dict[str, Any]:
    """Say whether a call that a crash interrupted reached the ledger."""
    entries = map(json.loads, LEDGER.read_text("utf-8").splitlines() if LEDGER.exists() else ())
    found = next((entry for entry in entries if entry["key"] == key), None)
    return {"happened": found is not None, "output": found}


def _enter(what: str, order: str, **fields: object) -> dict[str, Any]:
    entry = {"what": what, "order": order, **fields, "key": hames.idempotency_key()}
    with LEDGER.open("a", encoding="utf-8") as ledger:
        ledger.write(json.dumps(entry) + "\n")
    return entry
