"""A refund that always fails, and that the bank always denies. Each attempt leaves a line in refunds.txt."""

from pathlib import Path

import hames


@hames.tool(effect="read")
def find_refund(key: str, args: dict) -> dict:
    """Ask the bank."""
    return {"happened": False}


@hames.tool(effect="once", reconcile="find_refund", retries=1, timeout=3600)
def refund() -> str:
    """Give the money back."""
    with (Path(__file__).parents[1] / "refunds.txt").open("a") as attempts:
        print(hames.idempotency_key(), file=attempts)
    raise ConnectionResetError("the request was lost")
