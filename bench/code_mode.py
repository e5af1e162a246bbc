"""Model calls and tokens for a task of 50 tool calls, with `code` and without: add up the late ones of 49 orders.

The model is scripted and never errs, so this measures what each way costs and not how well a model uses it. Tokens are
Hames's own estimates of the requests and replies.

python bench/code_mode.py
"""

import asyncio
import json
import time

import hames
from hames.testing import ScriptedModel

call = ScriptedModel.call

ORDERS = {
    f"A{number}": {
        "id": f"A{number}",
        "customer": {"name": f"Customer {number}", "city": "Eastmoor", "since": "2019-04-02"},
        "lines": [{"sku": f"KT-{number}{line}", "title": "Steel kettle, 1.7 litres", "count": 1} for line in range(3)],
        "total": 10 + number,
        "late": number % 3 == 0,
    }
    for number in range(49)
}
SCRIPT = """
orders = await asyncio.gather(*[find_order(order_id=id) for id in await list_orders()])
sum(order["total"] for order in orders if order["late"])
"""
tool_calls = []


@hames.tool(effect="read")
async def list_orders() -> list[str]:
    """The ids of all orders."""
    tool_calls.append("list_orders")
    return list(ORDERS)


@hames.tool(effect="read")
async def find_order(order_id: str) -> dict:
    """One order, with its `total` and whether it is `late`."""
    tool_calls.append(order_id)
    return ORDERS[order_id]


def results_in(request):
    return [json.loads(message["content"]) for message in request.messages if message["role"] == "tool"]


def calling(per_reply):
    def reply(request):
        if not (results := results_in(request)):
            return call("list_orders")
        ids, *orders = results
        wanted = [call("find_order", order_id=id) for id in ids[len(orders) :][:per_reply]]
        return wanted or str(sum(order["total"] for order in orders if order["late"]))

    return reply


def scripting(request):
    results = results_in(request)
    return str(results[0]["value"]) if results else call("run_code", code=SCRIPT)


async def measure(name, reply, builtins):
    model = ScriptedModel(reply, context_window=200_000)
    agent = hames.Agent("orders", model=model, tools=[list_orders, find_order], builtins=builtins, max_steps=60)
    for _ in range(2):  # The first run also imports and opens things.
        tool_calls.clear()
        model.requests.clear()
        started = time.perf_counter()
        result = await agent.run("What is the total of the late orders?")
    took_ms, usage = 1000 * (time.perf_counter() - started), result.usage
    assert result.output == str(sum(order["total"] for order in ORDERS.values() if order["late"]))
    figures = len(tool_calls), len(model.requests), usage.input_tokens, usage.output_tokens, round(took_ms)
    print(f"| {name} | {' | '.join(f'{figure:,}' for figure in figures)} |")


async def main():
    print("| Way | Tool calls | Model calls | Tokens in | Tokens out | Hames's own ms |\n|---|---|---|---|---|---|")
    await measure("One call a reply", calling(1), [])
    await measure("All 49 look-ups in one reply", calling(49), [])
    await measure("`code`", scripting, ["code"])


if __name__ == "__main__":
    asyncio.run(main())
