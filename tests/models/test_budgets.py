import asyncio

import pytest

from hames.errors import ModelError, StepError
from support.chat_server import delta, events, raw, says
from support.model_rig import hurried

PRICE = {"input": 1000, "output": 4000, "cached_input": 100}


def greedy(hidden_tokens=0):
    """Uses all that it may, with a template that adds to each prompt."""

    async def reply(body):
        await asyncio.sleep(0)
        return says("ok", usage=(len(body["messages"][0]["content"]) // 4 + hidden_tokens, min(body["max_tokens"], 70)))

    return reply


async def spend(models, limits, branches, **options):
    async def branch(scope, number):
        try:
            return await models.layer.ask(scope.within(f"[{number}]"), "ask", "word " * 40, **options)
        except StepError as error:
            return error.code

    async def body(scope):
        scope.limit_budget(**limits)
        return await scope.gather(lambda inner, number=number: branch(inner, number) for number in range(branches))

    return await models.run(body)


@pytest.mark.parametrize("max_tokens", [None, 50])
@pytest.mark.parametrize("hidden_tokens", [0, 300])
async def test_100_branches_never_exceed_one_budget_and_use_most_of_it(models, server, max_tokens, hidden_tokens):
    server.script(greedy(hidden_tokens))
    results = await spend(models, {"tokens": 6000}, 100, max_tokens=max_tokens)
    usage = models.last_run["usage"]
    assert 5500 <= usage["input_tokens"] + usage["output_tokens"] <= 6000
    assert set(results) == {"ok", "budget_exceeded"}
    assert results.count("ok") == len(server.requests)


async def test_a_budget_in_dollars_holds_too(models, server):
    models.configure(price=PRICE)
    server.script(greedy())
    await spend(models, {"usd": 5}, 30)
    assert 4.5 <= models.last_run["usage"]["usd"] <= 5


async def test_a_wide_budget_lets_calls_run_together(models, server):
    everyone = asyncio.Barrier(10)

    async def reply(_):
        await everyone.wait()
        return "ok"

    server.script(reply)
    assert await spend(models, {"tokens": 100_000}, 10) == ["ok"] * 10


async def test_sub_scopes_with_budgets_of_their_own_draw_on_the_parents(models, server):
    server.script(greedy())

    async def helper(scope, number):
        scope = scope.within(f"helper[{number}]")
        scope.limit_budget(tokens=10_000)
        try:
            while True:
                await models.layer.ask(scope, "ask", "word " * 40, max_tokens=70)
        except StepError as error:
            return error.details

    async def body(scope):
        scope.limit_budget(tokens=500)
        return await scope.gather(lambda inner, number=number: helper(inner, number) for number in range(5))

    assert await models.run(body) == [{"unit": "tokens", "scope": ""}] * 5
    assert len(server.requests) == 4


async def test_a_reply_that_the_budget_cut_short_does_not_pass_for_whole(models, server):
    server.script(lambda body: says("Half a", finish="length", usage=(50, body["max_tokens"])))
    assert await spend(models, {"tokens": 300}, 1) == ["budget_exceeded"]


async def test_a_budget_in_dollars_needs_a_price(models, server):
    async def body(scope):
        scope.limit_budget(usd=1)
        await models.layer.ask(scope, "ask", "Hello")

    with pytest.raises(ModelError, match="set price") as raised:
        await models.run(body)
    assert (raised.value.code, server.requests) == ("no_price", [])


@pytest.mark.parametrize(
    ("entry", "cost", "usd"),
    [({"price": PRICE}, 9, 0.68), ({}, 0.25, 0.25), ({}, None, None), ({"model": "gpt-4o"}, None, 0.0012)],
)
async def test_the_price_is_the_entrys_or_the_providers_or_the_listed_one(models, server, entry, cost, usd):
    models.configure(**entry)
    usage = {"prompt_tokens": 640, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 0}, "cost": cost}
    if entry.get("model"):
        usage["prompt_tokens_details"]["cached_tokens"] = 400
    server.script(raw({"choices": [{"message": {"content": "ok"}}], "usage": usage}))
    assert (await models.chat()).usage.usd == pytest.approx(usd)


async def test_a_reply_that_a_small_window_cut_short_is_not_blamed_on_the_budget(models, server):
    models.configure(context_window=2048)
    server.script(lambda body: says("Half a", finish="length", usage=(50, body["max_tokens"])))
    assert await spend(models, {"tokens": 100_000}, 1) == ["cut_off"]


@pytest.mark.parametrize(
    "failed",
    [
        says("Half", finish="error", usage=(50, 3000)),
        events(delta(content="word " * 3000)),
        events(
            delta(content="Half"), {"error": {"code": 502}, "usage": {"prompt_tokens": 50, "completion_tokens": 3000}}
        ),
    ],
    ids=["gave up", "broken stream", "error event"],
)
async def test_a_failed_attempt_is_charged(models, server, rig, failed):
    server.script(lambda _: failed)
    assert await hurried(rig.clock, spend(models, {"tokens": 5000}, 1, max_tokens=3000)) == ["budget_exceeded"]
    assert (len(server.requests), models.last_run["usage"]["output_tokens"]) == (1, 3000)
    assert (await models.detail())["attempts"][0]["usage"]["output_tokens"] == 3000


@pytest.mark.parametrize("field", ["max_completion_tokens", "max_tokens", "max_output_tokens"])
async def test_a_limit_in_extra_body_is_the_entrys_max_tokens(models, server, field):
    models.configure(extra_body={field: 30_000, "seed": 1})
    server.script("ok")
    assert await spend(models, {"tokens": 5000}, 1) == ["budget_exceeded"]
    assert await spend(models, {"tokens": 5000}, 1, max_tokens=70) == ["ok"]
    [sent] = server.requests
    assert ([value for name, value in sent.items() if "max" in name], sent["seed"]) == ([70], 1)


def billed(model, **usage):
    choices = [{"message": {"content": "ok"}, "finish_reason": "stop"}]
    return raw({"model": model, "choices": choices, "usage": {"prompt_tokens": 1000, "completion_tokens": 100} | usage})


async def test_a_call_is_priced_as_the_model_that_its_reply_names(models, server):
    models.configure({"real": {"model": "gpt-5"}}, model="gpt-4o-mini")
    server.script(lambda _: billed("gpt-5"))
    assert (await models.chat()).usage.usd == (await models.chat(model="real")).usage.usd > 0


async def test_with_ones_own_key_openrouters_fee_and_the_vendors_bill_add_up(models, server):
    server.script(billed("m", cost=0.025, is_byok=True, cost_details={"upstream_inference_cost": 0.5}))
    assert (await models.chat()).usage.usd == pytest.approx(0.525)


async def test_the_priority_tier_has_no_listed_price(models, server):
    models.configure(model="gpt-5", extra_body={"service_tier": "priority"})
    server.script(lambda _: billed("gpt-5-2025-08-07"))
    assert (await models.chat()).usage.usd is None
    assert await spend(models, {"usd": 1}, 1) == ["no_price"]
