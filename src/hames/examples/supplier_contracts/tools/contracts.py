"""Made-up suppliers, and what a buyer can do about their contracts."""

from pathlib import Path
from typing import Any

import hames

REQUIRED_PAPERS = ["licence", "insurance"]
SHORTEST_PAYMENT_DAYS = 30
SUPPLIERS: dict[str, dict[str, Any]] = {
    "paper-mill": {"papers": ["licence", "insurance"], "payment_days": 45},
    "haulier": {"papers": ["licence"], "payment_days": 30},
    "foundry": {"papers": ["licence", "insurance"], "payment_days": 7},
}
OUTBOX = Path(__file__).parent.parent / "outbox"


@hames.tool(effect="read")
def check_papers(supplier: str) -> dict[str, list[str]]:
    """List the papers that a supplier has yet to send."""
    return {"missing": [paper for paper in REQUIRED_PAPERS if paper not in _find(supplier)["papers"]]}


@hames.tool(effect="read")
def review_terms(supplier: str) -> dict[str, list[str]]:
    """Check a supplier's terms against our policy."""
    days = _find(supplier)["payment_days"]
    problem = f"payment is due in {days} days, and we need {SHORTEST_PAYMENT_DAYS}"
    return {"problems": [problem] if days < SHORTEST_PAYMENT_DAYS else []}


@hames.tool(effect="idempotent", display="Reminded {{ args.supplier }}")
def remind_supplier(supplier: str, missing: list[str]) -> str:
    """Write to a supplier about missing papers."""
    letter = OUTBOX / f"reminder-{hames.idempotency_key()}.txt"  # a second attempt writes the same letter
    OUTBOX.mkdir(exist_ok=True)
    letter.write_text(f"To {supplier}: please send your {' and '.join(missing)}.\n", "utf-8")
    return letter.name


@hames.tool(
    effect="once",
    key="{{ args.supplier }}",
    permission="contracts:sign",
    approval={"permission": "contracts:approve", "message": "Sign the contract with {{ args.supplier }}?"},
    display="Signed with {{ args.supplier }}",
)
def sign_contract(supplier: str) -> dict[str, str]:
    """Sign a supplier's contract."""
    _find(supplier)
    return {"signed": supplier}


def _find(supplier: str) -> dict[str, Any]:
    if supplier not in SUPPLIERS:
        raise hames.ToolError(f"there is no supplier {supplier!r}; there are: {', '.join(SUPPLIERS)}")
    return SUPPLIERS[supplier]
