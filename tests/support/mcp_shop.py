"""An MCP server on the official SDK. Usage: LEDGER PROTOCOL [PORT]; with no port it speaks stdio.

PROTOCOL is `current`, or `legacy` for a server that knows only the handshake.
"""

import asyncio
import os
import sys
from pathlib import Path

from mcp import MCPError
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp_types import METHOD_NOT_FOUND, ToolAnnotations

ledger, protocol, *port = sys.argv[1:]


async def refuse_discovery(context, call_next):
    if context.method == "server/discover":
        raise MCPError(METHOD_NOT_FOUND, "Method not found")
    return await call_next(context)


server = MCPServer("shop", log_level="ERROR", middleware=[refuse_discovery] if protocol == "legacy" else None)
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READ_ONLY)
def about(context: Context) -> dict[str, object]:
    """Say who is serving."""
    request = context.request_context
    return {"pid": os.getpid(), "protocol": request.protocol_version, "meta": dict(request.meta or {})}


@server.tool()
def order(item: str, crash: bool = False) -> dict[str, str]:
    if item == "unicorn":
        raise ToolError("out of unicorns")
    with Path(ledger).open("a") as file:
        print(item, file=file)
    if crash:
        os._exit(1)
    return {"ordered": item}


@server.tool(annotations=READ_ONLY)
def logo() -> Image:
    return Image(data=b"not really a picture", format="png")


async def serve_only_the_handshake():
    async with stdio_server() as streams:
        await serve_loop(server._lowlevel_server, *streams, lifespan_state={})


if port:
    server.run("streamable-http", host="127.0.0.1", port=int(port[0]))
elif protocol == "legacy":
    asyncio.run(serve_only_the_handshake())
else:
    server.run()
