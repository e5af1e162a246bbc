"""A made-up shop. The runtime sets `customer` to the run's user, so no model can ask for someone else's order."""

from typing import Any

import hames

ORDERS: dict[str, dict[str, Any]] = {
    "A17": {"customer": "customer-1", "item": "kettle", "total": 40},
    "A18": {"customer": "customer-1", "item": "bicycle", "total": 450},
    "B52": {"customer": "customer-2", "item": "lamp", "total": 25},
}
OWN_ORDERS = {"customer": "{{ run.user }}"}


@hames.tool(effect="read", bind=OWN_ORDERS, permission="orders:read", display="Found order {{ args.order_id }}")
def find_order(order_id: str, customer: str) -> dict[str, object]:
    """Look up an order."""
    order = _own_order(order_id, customer)
    return {"order_id": order_id, "item": order["item"], "total": order["total"]}


@hames.tool(
    effect="once",
    key="{{ args.customer }}:{{ args.order_id }}",  # one refund an order, whichever conversation asks
    bind=OWN_ORDERS,
    permission="orders:refund",
    approval={"when": "{{ args.amount > 100 }}", "permission": "refunds:approve"},
    display="Refunded {{ args.amount }} for order {{ args.order_id }}",
)
def refund(order_id: str, amount: float, customer: str) -> dict[str, object]:
    """Refund an order."""
    total = _own_order(order_id, customer)["total"]
    if not 0 < amount <= total:
        raise hames.ToolError(f"the amount must be above 0 and at most {total}")
    return {"order_id": order_id, "refunded": amount}


def _own_order(order_id: str, customer: str) -> dict[str, Any]:
    order = ORDERS.get(order_id)
    if order is None or order["customer"] != customer:
        raise hames.ToolError(f"you have no order {order_id}")
    return order
