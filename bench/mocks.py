"""A model that answers at once and a tool that takes 200 ms. Bare protocol code, so that they leave the CPU free."""

import asyncio
import json
import re

import uvloop

TOOL_DELAY_S = 0.2
MODEL_REPLY = {
    "id": "reply",
    "object": "chat.completion",
    "model": "mock",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": '{"order": "A17"}'}}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 6, "total_tokens": 26},
}


def response(value):
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


MODEL, TOOL = response(MODEL_REPLY), response({"order": "A17", "late": True})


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
                self.transport.write(MODEL)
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
