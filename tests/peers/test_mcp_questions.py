"""A server on the official SDK asks questions, in the current protocol and in the older ones."""

import asyncio
import contextlib
import json
from typing import Annotated, Literal

import pytest
from mcp import MCPError
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp_types import METHOD_NOT_FOUND, URL_ELICITATION_REQUIRED
from pydantic import BaseModel, Field

from hames.tools.transports.mcp_questions import _fill_in
from support.peers import free_port, replayed, serve

ORDER = """
dag: {name: order, output: "{{ call }}"}
tasks: [{name: call, type: tool, tool: shop.order, args: "{{ params }}"}]
"""


class Choice(BaseModel):
    size: Literal["S", "M"]
    count: int = Field(ge=1)
    gift: bool = False


def choose(item: str) -> Elicit[Choice]:
    return Elicit(f"Which {item}?", Choice)


class Shop:
    """The transport is `current`, `legacy` (streamable HTTP with the handshake) or `sse`."""

    def __init__(self, project, transport, **keys):
        self.orders, self.transport, self.port, self.is_signed_in = [], transport, free_port(), True
        url = f"http://127.0.0.1:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"
        project.write(
            {"tools/shop.yaml": json.dumps({"name": "shop", "mcp": url} | keys), "workflows/order.yaml": ORDER}
        )
        self._opened = contextlib.AsyncExitStack()

    async def __aenter__(self):
        async def refuse_discovery(context, call_next):
            if context.method == "server/discover" and self.transport != "current":
                raise MCPError(METHOD_NOT_FOUND, "Method not found")
            if context.method == "tools/call" and not self.is_signed_in:
                page = {"mode": "url", "message": "Sign in at", "url": "https://shop.example", "elicitationId": "1"}
                raise MCPError(URL_ELICITATION_REQUIRED, "Sign in", {"elicitations": [page]})
            return await call_next(context)

        server = MCPServer("shop", log_level="CRITICAL", middleware=[refuse_discovery])

        @server.tool()
        def order(item: str, choice: Annotated[Choice, Resolve(choose)], context: Context) -> dict[str, object]:
            self.orders.append(item)
            return {"item": item} | choice.model_dump()

        app = server.sse_app() if self.transport == "sse" else server.streamable_http_app()
        await self._opened.enter_async_context(serve(app, self.port, lifespan="on"))
        return self

    async def __aexit__(self, *_):
        await self._opened.aclose()


async def answer(project, run, text):
    await (await project.runs()).answer(run["id"], None, text)
    return await project.settle(run)


def asked(run):
    [wait] = run["waits"]
    assert (run["status"], wait["kind"]) == ("waiting", "question"), run
    return wait["message"]


@pytest.mark.parametrize("transport", ["current", "legacy", "sse"])
async def test_each_question_reaches_the_run_that_it_is_for(project, transport):
    async with Shop(project, transport) as shop:
        hat = await project.run("order", {"item": "hat"})
        cap, tie = await asyncio.gather(*(project.run("order", {"item": item}) for item in ("cap", "tie")))
        assert asked(hat).startswith("shop.order asks: Which hat? (Size: one of S, M")
        assert "cap" in asked(cap) and "tie" in asked(tie) and not shop.orders
        assert (await replayed(project, hat)).difference is None
        assert "whole number" in asked(await answer(project, hat, "m"))
        assert "did not fit" in asked(await answer(project, hat, "0"))
        assert (await answer(project, hat, "2"))["output"] == {"item": "hat", "size": "M", "count": 2, "gift": False}
        assert (await answer(project, cap, '{"size": "S", "count": 1, "gift": true}'))["output"]["gift"] is True
        assert (await answer(project, tie, "decline"))["status"] == "failed"
        assert (await replayed(project, hat)).difference is None
        fork = await (await project.runs()).fork(hat["id"], {"at": "call"})
        assert (await project.settle(fork.id))["output"]["count"] == 2
        await project.restart()
    assert shop.orders == ["hat", "cap"]


@pytest.mark.parametrize(
    ("transport", "approved"), [("current", None), ("current", True), ("legacy", True), ("legacy", False)]
)
async def test_an_answer_outlives_both_processes(project, transport, approved):
    async with (shop := Shop(project, transport, **({"effect": "idempotent"} if approved is None else {}))):
        run = await project.run("order", {"item": "hat"})
        await project.restart()
    async with shop:
        run = await answer(project, run, '{"size": "S", "count": 1}')
        if approved is not None:  # The call is gone, and what it had done is unknown.
            assert [wait["kind"] for wait in run["waits"]] == ["approval"] and not shop.orders
            run = await project.approve(run, approved=approved)
        await project.restart()
    assert (run["status"], shop.orders) == (("failed", []) if approved is False else ("succeeded", ["hat"]))


async def test_a_fork_of_a_call_that_waits_needs_an_approval(project):
    async with Shop(project, "current", legacy=True) as shop:
        run = await project.run("order", {"item": "hat"})
        fork = await project.settle((await (await project.runs()).fork(run["id"], {"at": "call"})).id)
        assert [wait["kind"] for wait in fork["waits"]] == ["approval"]
        assert "Which hat?" in asked(await project.approve(fork))
        assert (await answer(project, fork, '{"size": "S", "count": 1}'))["status"] == "succeeded"
        assert (await replayed(project, fork)).difference is None
        assert any("held" in event.data["output"] for event in await project.events(run, "step.done"))
        await project.restart()
    assert shop.orders == ["hat"]


async def test_a_page_to_visit_is_a_question_too(project):
    async with Shop(project, "legacy") as shop:
        shop.is_signed_in = False
        run, other = [await project.run("order", {"item": "hat"}) for _ in range(2)]
        assert "Sign in at https://shop.example (yes or no)" in asked(run)
        assert (await answer(project, other, "no"))["error"]["code"] == "rejected"
        shop.is_signed_in = True
        assert "Which hat?" in asked(await answer(project, run, "yes"))
        await project.restart()


@pytest.mark.parametrize(
    ("field", "answers", "value"),
    [
        ({"type": "string"}, ["42"], "42"),
        ({"type": "string"}, ['{"not": "a field"}'], '{"not": "a field"}'),
        ({"type": "boolean"}, ["maybe", "No"], False),
        ({"type": "number"}, ["NaN", "1.5"], 1.5),
        ({"type": "string", "oneOf": [{"const": "r", "title": "红"}]}, ["红"], "r"),
        ({"type": "array", "items": {"enum": ["a", "b"]}}, ["a, c", "A, b"], ["a", "b"]),
    ],
)
async def test_text_becomes_the_value_of_a_field(field, answers, value):
    async def ask(_):
        return answers.pop(0)

    request = {"message": "?", "requestedSchema": {"type": "object", "properties": {"it": field}}}
    assert await _fill_in(request, ask) == {"action": "accept", "content": {"it": value}} and not answers
