"""How often the refund example does its job on the embedded model: it finds the order, refunds it in full and says so.

python bench/refund_agent.py [TRIES]
"""

import asyncio
import sys
import time
from importlib.resources import files

from hames.runs.caller import local_caller
from hames.runs.following import settle
from hames.runs.service import RunService
from hames.runs.views import view, whole_events
from hames.runtime.engine import Engine
from hames.store.store import IN_MEMORY

REQUESTS = [
    ("customer-1", "My kettle, order A17, arrived broken. Please refund it."),
    ("customer-1", "I want my money back for order A17."),
    ("customer-2", "Order B52 does not work. Refund, please."),
    ("customer-1", "Can you refund A17? It leaks."),
    ("customer-2", "Hello, the lamp I bought (order B52) is the wrong colour and I would like a refund."),
    ("customer-1", "refund order A17"),
    ("customer-2", "I never received order B52. Give me my money back."),
    ("customer-1", "Please cancel order A17 and return the payment."),
    ("customer-2", "B52 came damaged, so I'd like to be refunded."),
    ("customer-1", "Order number A17: it stopped working after a day. I need a refund."),
]
REFUNDS = {"customer-1": {"order_id": "A17", "refunded": 40}, "customer-2": {"order_id": "B52", "refunded": 25}}


async def succeeds(engine: Engine, tenant: str, user: str, message: str) -> bool:
    started = time.monotonic()
    record = await RunService(engine, local_caller(engine.settings, user, ["customer"], tenant)).start(
        "support", message=message
    )
    record = await settle(engine, record)
    run, events = await view(engine, record), await whole_events(engine.store, record)
    results = [event.data["output"] for event in events if event.kind == "step.done" and event.data["type"] == "tool"]
    worked = run["stop_reason"] == "goal" and results[-1] == REFUNDS[user] and bool(run["output"])
    print(f"{'ok    ' if worked else 'FAILED'} {time.monotonic() - started:4.0f} s  {message}", flush=True)
    print(f"    {results} -> {run['error'] or run['output']!r}", flush=True)
    return worked


async def main(tries: int) -> None:
    """Each try has a tenant of its own, since a tenant's order is refunded only once."""
    async with Engine(str(files("hames") / "examples" / "refund_support"), store=IN_MEMORY) as engine:
        worked = [await succeeds(engine, f"shop{number}", *each) for number, each in enumerate(REQUESTS[:tries])]
    print(f"{sum(worked)} of {len(worked)} succeeded")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else len(REQUESTS)))
