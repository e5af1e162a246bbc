"""A slip in Python code gets an error of Hames that names it."""

import copy

import pytest

import hames
from hames.errors import DefinitionError, Problem
from hames.testing import ScriptedModel


def plain(): ...


@pytest.fixture
async def runtime(tmp_path):
    async with hames.Runtime(tmp_path) as opened:
        yield opened


@pytest.mark.parametrize(
    ("slip", "complaint"),
    [
        (lambda: hames.Model("m", base_ur="x"), "did you mean 'base_url'"),
        (lambda: hames.tool(efect="read")(plain), "tool plain: .*did you mean 'effect'"),
        (lambda: hames.tool("lookup"), "keywords such as name="),
        (lambda: hames.Agent("a", tools=plain), "tools must be a list"),
        (lambda: hames.Agent("a", stages=[{"nme": "x"}]), r"stages\.0\.name"),
        (lambda: hames.Runtime(include=[plain]), "plain.* lacks its decorator"),
        (lambda: hames.Runtime(models={"default": {"model": "m"}}), r"must be a hames\.Model"),
        (hames.idempotency_key, "only a step or tool"),
    ],
)
def test_in_a_definition(slip, complaint):
    with pytest.raises(hames.UsageError, match=complaint):
        slip()


@pytest.mark.parametrize(
    ("slip", "complaint"),
    [
        (lambda ctx: ctx.sleep("soon"), "'soon' is not a duration"),
        (lambda ctx: ctx.wait("go", timeout="7 days"), "is not a duration"),
        (lambda ctx: ctx.wait("go", schema={"type": "text"}), "not a valid JSON Schema"),
        (lambda ctx: ctx.wait("go", schema={"amount": {"type": "number"}}), "fields go under properties"),
        (lambda ctx: ctx.llm("Hi", output={"tone": "string"}), "fields go under properties"),
        (lambda ctx: ctx.tool(ScriptedModel()), "is not a name"),
        (lambda ctx: ctx.llm("Hi", on_overflow="cut"), "on_overflow must be one of"),
        (lambda ctx: ctx.llm(["Hi"]), "prompt must be text"),
        (lambda ctx: ctx.llm("Hi {{ name }}", "Ann"), "values must be a dict"),
    ],
)
async def test_in_a_workflows_body(runtime, slip, complaint):
    @hames.workflow
    async def careless(ctx):
        with pytest.raises(hames.UsageError, match=complaint):
            await slip(ctx)
        return "named"

    assert await runtime.run(careless) == "named"


async def test_a_misspelt_resolution_leaves_the_effect_in_doubt(runtime):
    @hames.workflow
    async def pay(ctx):
        return await ctx.step("pay", lambda: 1 / 0, effect="once")

    handle = await runtime.start(pay)
    await handle.settled()
    with pytest.raises(hames.UsageError, match="done, retry or fail"):
        await handle.resolve("Done", "paid")
    await handle.resolve("done", "paid")
    assert await handle.result() == "paid"
    with pytest.raises(hames.UsageError, match="takes a file's value"):
        await handle.read_file("paid")


async def test_a_handle_that_outlives_its_runtime(tmp_path):
    @hames.workflow
    async def patient(ctx):
        await ctx.wait("go")

    async with hames.Runtime(tmp_path) as runtime:
        handle = await runtime.start(patient)
    for call in (handle.result, handle.show, handle.cancel):
        with pytest.raises(hames.UsageError, match="not open"):
            await call()


@pytest.mark.parametrize(
    "error",
    [
        hames.RunError({"id": "a", "status": "failed", "error": {"code": "timeout", "message": "late"}}),
        hames.ToolError("busy", code="tool_busy", retryable=True),
        DefinitionError([Problem("a.toml", "name", "missing")]),
    ],
)
def test_an_error_can_be_rebuilt_as_a_process_pool_does(error):
    rebuilt = copy.deepcopy(error)
    assert (type(rebuilt), str(rebuilt), vars(rebuilt)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("instead", ["ctx.tool", "ctx.llm", "ctx.agent"])
async def test_a_call_that_would_escape_the_journal_is_refused(runtime, instead):
    model, paid = ScriptedModel("Hello."), []

    @hames.tool(effect="once", approval=True)
    async def pay() -> None:
        paid.append(1)

    calls = {"ctx.tool": pay, "ctx.llm": lambda: model.ask("Hi"), "ctx.agent": hames.Agent("a", model=model).run}

    @hames.workflow
    async def careless(ctx):
        await calls[instead]()

    with pytest.raises(hames.RunError, match=f"would escape its journal.*use {instead}"):
        await runtime.run(careless)
    assert (paid, model.requests) == ([], [])
