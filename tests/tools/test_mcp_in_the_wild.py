"""MCP servers with flaws, and the reference server `@modelcontextprotocol/server-everything`."""

import asyncio
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from aiohttp import web

from hames.errors import UsageError
from hames.testing import ScriptedModel
from support.mcp_site import McpSite
from support.model_rig import PIXEL_BASE64

ANY = {"type": "object"}


@pytest.mark.parametrize(
    ("flawed", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^[\w-.]+$"}, "a b", 1),
        ({"type": "string", "required": True}, "a", 1),
        ({"type": "array", "items": [{"type": "number"}, {"type": "string"}]}, [1, "a"], ["a", 1]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 1, 0),
        ({"type": "text", "maxLength": 1}, "a", "ab"),
        ({"type": "object", "properties": {"a": {"$ref": "#/nowhere"}, "b": "string"}}, {"a": 1}, 1),
    ],
)
async def test_only_the_flawed_check_of_a_schema_is_dropped(desk, site, flawed, good, bad):
    schema = ANY | {"properties": {"x": flawed, "id": {"type": "integer"}}, "required": ["id"]}
    site.routes["*"] = McpSite([{"name": "t", "inputSchema": schema}]).answer
    await desk.open({"name": "s", "mcp": site.url})
    assert list(desk.gate.describe("s.t").input_schema["properties"]) == ["x", "id"]
    assert await desk.output("s.t", {"x": good, "id": 1}) == "done"
    for args in ({"x": bad, "id": 1}, {"x": good}):
        assert (await desk.error("s.t", args))["code"] == "bad_arguments"


async def test_one_invalid_tool_leaves_the_others_working(desk, site, caplog):
    odd = [{"name": "bare"}, {"name": "list", "inputSchema": {"type": "array"}}, {"inputSchema": ANY}, "text"]
    site.routes["*"] = McpSite([*odd, {"name": "good", "inputSchema": ANY, "outputSchema": {"type": "array"}}]).answer
    await desk.open({"name": "s", "mcp": site.url})
    assert (sorted(desk.gate.names()), await desk.output("s.good")) == (["s.bare", "s.good"], "done")
    assert caplog.text.count("s.list is left out") == 1


@pytest.mark.parametrize(
    ("status", "words"),
    [(401, "HTTP 401: the key has expired"), (403, "HTTP 403"), (404, "HTTP 404, and takes neither")],
)
async def test_a_refusal_names_its_cause(desk, site, status, words):
    site.routes["*"] = lambda _: web.Response(status=status, text="the key has expired")
    with pytest.raises(UsageError, match=words) as raised:
        await desk.open({"name": "s", "mcp": site.url})
    assert "cannot be reached" not in raised.value.message


async def test_an_effect_that_gets_a_401_is_not_in_doubt(desk, site):
    server = McpSite([{"name": "pay", "inputSchema": ANY}])

    async def refuse_calls(request):
        return 401 if "tools/call" in await request.text() else await server.answer(request)

    site.routes["*"] = refuse_calls
    await desk.open({"name": "s", "mcp": site.url})
    assert "HTTP 401" in (await desk.error("s.pay"))["message"]


async def test_a_model_gets_every_block_and_a_program_the_structured_result(project, site):
    closed = ANY | {"properties": {"total": {"type": "integer"}}, "additionalProperties": False}
    blocks = [{"type": "text", "text": text} for text in ('{"total": 3}', "Two rows were skipped")]
    blocks += [{"type": "image", "data": PIXEL_BASE64, "mimeType": "image/png"}]
    blocks += [{"type": "resource_link", "uri": "demo://report", "name": "report"}]
    tools = [{"name": "sum", "inputSchema": ANY, "outputSchema": closed}]
    site.routes["*"] = McpSite(tools, {"structuredContent": {"total": 3}, "content": blocks}).answer
    agent = {"name": "a", "instructions": "Help.", "tools": ["s.sum"], "context": {"images": True}}
    workflow = "{dag: {name: w}, tasks: [{name: sum, type: tool, tool: s.sum}]}"
    files = {"tools/s.yaml": json.dumps({"name": "s", "mcp": site.url}), "agents/a.yaml": json.dumps({"agent": agent})}
    project.write(files | {"workflows/w.yaml": workflow})
    project.models["default"] = model = ScriptedModel(ScriptedModel.call("s.sum"), "Three")
    assert (await project.run("w"))["output"] == {"sum": {"total": 3}}
    await project.run("a", message="Sum it")
    [result] = [each["content"] for each in model.requests[1].messages if each["role"] == "tool"]
    assert result.count("total") == 1 and "Two rows were skipped" in result and "demo://report" in result
    assert [file.content_type for file in model.requests[1].files.values()] == ["image/png"]


# The reference server listens on every interface, and has no setting for that.
ON_LOOPBACK = """data:text/javascript,import net from "node:net";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, done) { return listen.call(this, Number(port), "127.0.0.1", done); };"""


@pytest.fixture(params=["stdio", "streamableHttp", "sse"])
async def everything(request, until):
    programs = os.pathsep.join([str(Path(sys.prefix) / "node/node_modules/.bin"), os.environ["PATH"]])
    if not (program := shutil.which("mcp-server-everything", path=programs)):
        pytest.skip("mcp-server-everything is not installed; `make test-heavy` installs it")
    if request.param == "stdio":
        yield [program, "stdio"]
        return
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = free.getsockname()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    command = ["node", "--import", ON_LOOPBACK, program, request.param]
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | {"PORT": str(address[1])})
    try:
        await until(is_listening)
        yield f"http://127.0.0.1:{address[1]}/{'sse' if request.param == 'sse' else 'mcp'}"
    finally:
        process.kill()
        await process.wait()


@pytest.mark.heavy
async def test_the_reference_server(everything, desk, caplog):
    await desk.open({"name": "e", "mcp": everything, "trusted": True})
    assert len(desk.gate.names()) >= 12 and "left out" not in caplog.text
    assert await desk.output("e.echo", {"message": "你好"}) == "Echo: 你好"
    assert (await desk.error("e.get-sum", {"a": "one", "b": 2}))["code"] == "bad_arguments"
    weather = await desk.output("e.get-structured-content", {"location": "Chicago"})
    assert weather.keys() == {"temperature", "conditions", "humidity"}
    assert (await desk.output("e.get-tiny-image"))[1]["content_type"] == "image/png"
    links = await desk.output("e.get-resource-links", {"count": 2})
    assert [each["type"] for each in links[1:]] == ["resource_link"] * 2
    assert len(await desk.output("e.get-resource-reference", {"resourceType": "Blob"})) == 3
    assert "completed" in await desk.output("e.trigger-long-running-operation", {"duration": 0.2, "steps": 2})
