"""A scriptable Chat Completions server on loopback.

Replies are given in order. One is text, a value to send as JSON, `call(...)` or a list of calls, `says(...)`,
`fails(...)`, `raw(...)`, or a function (sync or async) of the request's body that returns one of these. A function that
comes last answers all further requests. It streams when it is asked to.
"""

import asyncio
import inspect
import json
import threading
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Call:
    name: str
    args: dict


@dataclass
class Says:
    text: str | None
    calls: list
    finish: str | None
    usage: tuple | None
    fields: dict


@dataclass
class Raw:
    chunks: tuple
    status: int = 200
    headers: dict = field(default_factory=dict)


DROP = object()  # as a chunk: close the connection
HANG = object()  # as a chunk or a reply: send nothing more


def call(name, /, **args):
    return Call(name, args)


def says(text=None, *, calls=(), finish=None, usage=(10, 5), **fields):
    """`fields` are further fields of the message, such as reasoning_content."""
    return Says(text, list(calls), finish, usage, fields)


def fails(status, message="it failed", *, code=None, headers=None):
    return raw({"error": {"message": message, "code": code}}, status=status, headers=headers)


def raw(*chunks, status=200, headers=None):
    """Each chunk is bytes, text, a value to send as JSON, an `asyncio.Event` to wait for, DROP or HANG."""
    return Raw(chunks, status, {"Content-Type": "application/json"} | (headers or {}))


def events(*chunks):
    """A stream. Each value becomes one event."""
    framed = [f"data: {json.dumps(chunk)}\n\n" if isinstance(chunk, dict) else chunk for chunk in chunks]
    return raw(*framed, headers={"Content-Type": "text/event-stream"})


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


DONE = "data: [DONE]\n\n"


class ChatServer:
    """`async with` serves on the test's loop. Plain `with` serves on a thread, for tests that block."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.requests = []
        self.headers = []
        self.urls = []
        self._calls = 0

    def script(self, *replies):
        self.replies += replies

    async def __aenter__(self):
        server = web.Server(self._answer, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.origin = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.origin}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop).result()

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.__aexit__(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _answer(self, request):
        body = json.loads(await request.content.read())
        self.requests.append(body)
        self.headers.append(request.headers)
        self.urls.append(str(request.url))
        reply = await self._next_reply(body)
        if reply is HANG:
            await asyncio.Event().wait()
        return await _send(request, reply if isinstance(reply, Raw) else self._render(_as_says(reply), body))

    async def _next_reply(self, body):
        if not self.replies:
            return fails(400, f"the script has no reply for request {len(self.requests)}")
        reply = self.replies[0] if len(self.replies) == 1 and callable(self.replies[0]) else self.replies.pop(0)
        reply = reply(body) if callable(reply) else reply
        return await reply if inspect.isawaitable(reply) else reply

    def _render(self, said, body):
        calls = [self._wire_call(each) for each in said.calls]
        finish = said.finish or ("tool_calls" if calls else "stop")
        usage = said.usage and {"prompt_tokens": said.usage[0], "completion_tokens": said.usage[1]}
        if not body.get("stream"):
            message = {"role": "assistant", "content": said.text, "tool_calls": calls or None, **said.fields}
            return raw({"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage})
        text = said.text or ""
        return events(
            delta(role="assistant", **said.fields),
            *(delta(content=text[start : start + 4]) for start in range(0, len(text), 4)),
            *(delta(tool_calls=[{"index": index, **each}]) for index, each in enumerate(calls)),
            delta(finish),
            {"choices": [], "usage": usage},
            DONE,
        )

    def _wire_call(self, each):
        if not isinstance(each, Call):
            return each
        self._calls += 1
        function = {"name": each.name, "arguments": json.dumps(each.args)}
        return {"id": f"call_{self._calls}", "type": "function", "function": function}


def _as_says(reply):
    if isinstance(reply, Says):
        return reply
    calls = reply if isinstance(reply, list) and reply else [reply]
    if all(isinstance(each, Call) for each in calls):
        return says(calls=calls)
    return says(reply if isinstance(reply, str) else json.dumps(reply))


async def _send(request, reply):
    if len(reply.chunks) == 1 and reply.chunks[0] not in (DROP, HANG):
        return web.Response(body=_as_bytes(reply.chunks[0]), status=reply.status, headers=reply.headers)
    response = web.StreamResponse(status=reply.status, headers=reply.headers)
    await response.prepare(request)
    for chunk in reply.chunks:
        if chunk is HANG:
            await asyncio.Event().wait()
        elif isinstance(chunk, asyncio.Event):
            await chunk.wait()
        elif chunk is DROP:
            request.transport.close()
            break
        else:
            await response.write(_as_bytes(chunk))
    return response


def _as_bytes(chunk):
    return chunk if isinstance(chunk, bytes) else (chunk if isinstance(chunk, str) else json.dumps(chunk)).encode()
