import asyncio
import json

import hames
from hames.runs.caller import local_caller
from hames.runs.following import settle
from hames.runs.service import RunService
from hames.testing import ScriptedModel

call = ScriptedModel.call


def said(request):
    return [message["content"] for message in request.messages[1:]]


async def test_a_thread_remembers_over_a_restart_and_other_threads_do_not(shop):
    shop.define("Hi", "Again", "New")
    await shop.say("One", thread="t")
    await shop.project.restart()
    await shop.say("Two", thread="t")
    await shop.say("Three", thread="other")
    assert list(map(said, shop.model.requests[1:])) == [["One", "Hi", "Two"], ["Three"]]


async def test_a_cancel_between_a_call_and_its_result_closes_the_call(shop):
    shop.define([call("refund", amount=500), call("refund", amount=5)], "Where were we?")
    cancelled = await shop.project.cancel(await shop.say(thread="t"))
    run = await shop.say("Never mind", thread="t")
    assert (cancelled["stop_reason"], run["output"]) == ("user", "Where were we?")
    interrupted, finished = map(json.loads, shop.results())
    assert (interrupted["error"]["code"], finished) == ("interrupted", {"refunded": 5})


async def test_a_failed_turn_keeps_what_it_did(shop):
    shop.define(call("refund", amount=5), hames.ModelError("no", code="bad_request"), "It went through")
    assert (await shop.say(thread="t"))["status"] == "failed"
    assert (await shop.say("Well?", thread="t"))["status"] == "succeeded"
    assert shop.results() == ['{"refunded": 5}']


async def test_a_turn_cancelled_in_the_queue_is_passed_over(shop):
    shop.define(call("refund", amount=500), "Refunded", "Yes")
    first = await shop.say("One", thread="t")
    await shop.project.cancel(await shop.project.start("support", message="Two", thread="t"))
    await shop.project.approve(first)
    await shop.say("Three", thread="t")
    assert said(shop.model.requests[-1]) == ["One", "", '{"refunded": 500}', "Refunded", "Three"]


async def test_messages_that_reach_two_engines_at_once_never_interleave(shop):
    shop.define(lambda request: f"Re {request.prompt}")
    other = type(shop.project)(shop.project.folder)
    other.models, other.objects = shop.project.models, shop.project.objects
    await shop.project.engine(), await other.engine()
    try:
        turns = [
            (shop.project, other)[number % 2].run("support", message=f"m{number}", thread="t") for number in range(6)
        ]
        await asyncio.gather(*turns)
    finally:
        await other.restart()
    history = said(shop.model.requests[-1])
    assert sorted(history[::2]) == [f"m{number}" for number in range(6)]
    assert history[1::2] == [f"Re {message}" for message in history[:-1:2]]


async def test_threads_of_one_name_in_two_tenants_share_nothing(shop):
    shop.define(lambda request: "Noted")
    engine = await shop.project.engine()
    for tenant in ("a", "a", "b", "b"):
        await settle(
            engine,
            await RunService(engine, local_caller(engine.settings, tenant=tenant)).start(
                "support", message=tenant, thread="t"
            ),
        )
    assert said(shop.model.requests[-1]) == ["b", "Noted", "b"]
