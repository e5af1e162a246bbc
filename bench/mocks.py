"""A model that answers at once and a tool that takes 200 ms. Bare protocol code, so that they leave the CPU free."""

import asyncio
import json
import re
import secrets
import time

import uvloop

TOOL_DELAY_S = 0.2
PAGES_ASKED = re.compile(rb"Read (\d+) pages")
TOOL_RESULT = b'"tool_call_id"'


def response(value):
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def completion(message, finish_reason="stop", prompt_tokens=20):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", **message}}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 6, "total_tokens": prompt_tokens + 6}
    named = {"id": f"chatcmpl-{secrets.token_urlsafe(21)}", "object": "chat.completion", "created": int(time.time())}
    return response(named | {"model": "mock", "choices": [choice], "usage": usage})


ORDER, TOOL = completion({"content": '{"order": "A17"}'}), response({"order": "A17", "late": True})


def model_reply(request):
    """An agent's model calls its tool as often as the task says, and then answers."""
    if not (asked := PAGES_ASKED.search(request)):
        return ORDER
    read, tokens = request.count(TOOL_RESULT), len(request) // 4
    if read == int(asked[1]):
        return completion({"content": f"I have read {read} pages."}, prompt_tokens=tokens)
    function = {"name": "read_page", "arguments": json.dumps({"number": read + 1})}
    call = {"id": f"call_{secrets.token_urlsafe(18)}", "type": "function", "function": function}
    return completion({"content": None, "tool_calls": [call]}, "tool_calls", tokens)


class Mocks(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if complete and len(body) >= (int(length[1]) if length else 0):
            self.received = b""
            if head.startswith(b"POST /v1/chat/completions"):
                self.transport.write(model_reply(body))
            else:
                asyncio.get_running_loop().call_later(TOOL_DELAY_S, self.answer_tool)

    def answer_tool(self):
        if not self.transport.is_closing():
            self.transport.write(TOOL)


async def serve():
    server = await asyncio.get_running_loop().create_server(Mocks, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve())
