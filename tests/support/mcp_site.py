"""A bare MCP server for a `Site`, which can send what the official SDK would not."""


class McpSite:
    def __init__(self, tools, result=None):
        self.tools, self.calls = tools, []
        self.result = result or {"content": [{"type": "text", "text": "done"}]}

    async def answer(self, request):
        if request.method != "POST":
            return 405
        if "id" not in (message := await request.json()):
            return 202
        head = {"jsonrpc": "2.0", "id": message["id"]}
        match message["method"]:
            case "initialize":
                about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "bare", "version": "1"}}
                return head | {"result": about | {"capabilities": {"tools": {}}}}
            case "tools/list":
                return head | {"result": {"tools": self.tools}}
            case "tools/call":
                self.calls.append(message["params"])
                return head | {"result": self.result}
        return head | {"error": {"code": -32601, "message": "Method not found"}}
