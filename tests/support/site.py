"""A web server on loopback that keeps what it was sent."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Site:
    """A loopback server. A route is a JSON value, a status, or a response, or a function that gives one."""

    def __init__(self):
        self.routes, self.received = {}, []

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def at(self, path):
        return [request for request in self.received if request.target.partition("?")[0] == path]

    @staticmethod
    def drop(request):
        request.transport.close()
        return 200

    @staticmethod
    async def hang(_):
        await asyncio.Event().wait()

    @staticmethod
    def in_turn(*replies):
        """The last one repeats."""
        left = list(replies)
        return lambda _: left.pop(0) if len(left) > 1 else left[0]

    async def _handle(self, request):
        self.received.append(Received(request.method, request.raw_path, request.headers, await request.read()))
        reply = self.routes.get(request.path, self.routes.get("*", 404))
        while callable(reply) or asyncio.iscoroutine(reply):
            reply = reply(request) if callable(reply) else await reply
        if isinstance(reply, web.StreamResponse):
            return reply
        return web.Response(status=reply) if isinstance(reply, int) else web.json_response(reply)
