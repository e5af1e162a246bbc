"""A program for type checkers. Each line that ends in `# mistake` must be reported, and no other."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, assert_type

from pydantic import BaseModel

import hames
from hames.testing import ScriptedModel


@dataclass
class Deps:
    token: str


class Answer(BaseModel):
    text: str


@hames.tool(effect="read")
async def inbox(folder: str, call: hames.ToolCall[Deps]) -> list[str]:
    call.progress("page 1")
    return [call.deps.tokn]  # mistake


@hames.tool(effect="once", approval=True)
def refund(order: str, amount: int = 0) -> float:
    return amount


@hames.tool
async def whoami(call: hames.ToolCall, loudly: bool) -> str:
    return call.user


@hames.tool(efect="read")  # mistake
def misspelt() -> None: ...


@hames.tool(effect="twice")  # mistake
def unknown_effect() -> None: ...


@hames.before_tool("refund")
def check(call: hames.ToolCall[Deps]) -> None:
    assert_type(call.deps, Deps)


@hames.after_tool("refund")  # mistake
def lacks_the_output(call: hames.ToolCall) -> None: ...


support = hames.Agent("support", tools=[inbox, refund], output=Answer, max_steps=5)
plain = hames.Agent("plain", instructions="Help.", model=ScriptedModel("Hi"))
hames.Agent("typo", instruction="Help.")  # mistake
hames.Agent("steps", max_steps="5")  # mistake
hames.Model("m", base_ur="http://127.0.0.1")  # mistake


@hames.workflow
async def order(ctx: hames.Context[Deps], id: str, count: int = 1) -> Answer:
    assert_type(ctx.deps.token, str)
    assert_type(await ctx.run(refund.with_args(id, amount=count)), float)
    assert_type(await ctx.run(inbox.with_args("sent")), list[str])
    assert_type(await ctx.run(inbox.with_args(folder="sent")), list[str])
    assert_type(await ctx.run(whoami.with_args(True)), str)
    assert_type(await ctx.llm("Hi"), str)
    assert_type(await ctx.llm("Hi", output=list[int], name="ask"), list[int])
    await ctx.run(refund.with_args(17))  # mistake
    await ctx.run(inbox.with_args(17))  # mistake
    await ctx.llm("Hi", temperature="hot")  # mistake
    return await ctx.llm("Hi")  # mistake


@hames.workflow(name="outer")
async def wrapper(ctx: hames.Context) -> str:
    await order(ctx, 17)  # mistake
    return (await ctx.run(support.with_args("Hi"))).text


@contextlib.asynccontextmanager
async def load_deps(run: hames.RunInfo) -> AsyncIterator[Deps]:
    yield Deps(run.tags["token"])


async def takes_no_run() -> Deps:
    return Deps("")


async def main() -> None:
    hames.Runtime(".", deps=takes_no_run)  # mistake
    async with hames.Runtime(".", deps=load_deps) as runtime:
        bob = runtime.acting_as("bob", roles=["customer"])
        handle = await bob.start(support.with_args("Where is A17?"), thread="t1", tags={"order": "A17"})
        assert_type(handle, hames.RunHandle[Answer])
        assert_type(await runtime.run(order.with_args("A17"), user="ana"), Answer)
        assert_type(await runtime.run(order, {"id": "A17"}), Any)
        assert_type(runtime.run_sync(wrapper.with_args()), str)
        assert_type(await plain.run("Hi"), hames.AgentResult[str])
        assert_type(refund("A17"), float)
        async for event in handle.events():
            assert_type(event.seq, int | None)
        print((await handle.result()).txt)  # mistake
        print(support.run_sync("Hi").output.txt)  # mistake
        await runtime.run(order.with_args())  # mistake
        await runtime.run(order.with_args("A17", cont=2))  # mistake
        await bob.start("support", user="alice")  # mistake
        await runtime.start("support", message=[{"role": "user", "content": "Hi"}])  # mistake
        refund(order=17)  # mistake
