"""A payment service that keeps its own record, and a project that uses it, for killing a server in mid-flight."""

import asyncio
from collections import Counter, defaultdict

from aiohttp import web

WORKFLOW = """
dag: {name: order}
tasks:
  - {name: charge, type: tool, tool: charge, args: {order: "{{ run.id }}"}}
  - {name: pack, type: tool, tool: pack, args: {order: "{{ charge.order }}"}, condition: "{{ params.safe }}"}
  - {name: wrap, type: tool, tool: wrap, args: {order: "{{ charge.order }}"}, condition: "{{ not params.safe }}"}
  - {name: ship, type: tool, tool: ship, args: {order: "{{ run.id }}"}, depends_on: [pack, wrap], join: any}
"""
_TOOLS = {
    "charge": "effect: once",
    "pack": "effect: idempotent",
    "wrap": "effect: once, reconcile: look",
    "ship": "effect: once",
    "look": "effect: read",
}


class Ledger:
    """`pack` and `wrap` take effect at once, and hold their replies until `let_go` is set."""

    def __init__(self):
        self.effects = Counter()  # by (tool, order)
        self.requests = 0
        self.held = 0
        self.let_go = asyncio.Event()
        self._keys = defaultdict(set)
        self._changed = asyncio.Condition()

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/{tool}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.files = {"workflows/order.yaml": WORKFLOW} | {
            f"tools/{name}.yaml": f"{{name: {name}, endpoint: '{url}/{name}', timeout: 100, {policy}}}"
            for name, policy in _TOOLS.items()
        }
        return self

    async def __aexit__(self, *_):
        self.let_go.set()
        await self._runner.cleanup()

    async def until(self, condition):
        async with self._changed:
            await self._changed.wait_for(condition)

    async def _handle(self, request):
        tool, body = request.match_info["tool"], await request.json()
        key = request.headers.get("Idempotency-Key")
        if tool != "look" and not (tool == "pack" and key in self._keys[tool]):
            self._keys[tool].add(key)
            self.effects[tool, body["order"]] += 1
        self.requests += 1
        self.held += tool in ("pack", "wrap")
        async with self._changed:
            self._changed.notify_all()
        if tool == "look":
            return web.json_response({"happened": body["key"] in self._keys["wrap"], "output": body["args"]})
        if tool in ("pack", "wrap"):
            await self.let_go.wait()
        return web.json_response(body)
