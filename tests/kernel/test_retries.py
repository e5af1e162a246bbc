"""Retrying a run in which other branches went on while its failure made its way out."""

import asyncio
import contextlib

from hames.errors import StepError
from support.rig import call


class Services:
    def __init__(self, *down):
        self.down, self.calls = set(down), []

    def step(self, scope, name, service=None):
        return scope.step(name, call(self._call, service or name, effect="once"))

    def _call(self, service):
        self.calls.append(service)
        if service in self.down:
            raise StepError(f"{service} is down")


def slow_failure(services, has_failed, may_end):
    async def body(scope):
        try:
            await services.step(scope, "ship")
        except StepError:
            has_failed.set()
            await scope.step("notify", call(may_end.wait))
            raise

    return lambda scope: scope.child("shipping", body)


async def test_a_failure_that_another_branch_made_up_for_stays(rig):
    services, has_failed, has_paid = Services("ship", "card"), asyncio.Event(), asyncio.Event()

    async def pay(scope):
        await scope.step("look", call(has_failed.wait))
        try:
            await services.step(scope, "card")
        except StepError:
            await services.step(scope, "transfer")
        has_paid.set()

    bodies = [slow_failure(services, has_failed, has_paid), lambda scope: pay(scope.within("payment"))]
    run = await rig.run(lambda scope: scope.gather(bodies))
    assert run["error"]["path"] == "shipping/ship"
    services.down.clear()
    assert (await rig.retry(run))["status"] == "succeeded"
    assert services.calls == ["ship", "card", "transfer", "ship"]


async def test_a_task_that_the_workflow_went_on_past_stays_failed(rig):
    services, has_failed, has_gone_on = Services("ship", "rate"), asyncio.Event(), asyncio.Event()

    async def optional(scope):
        await scope.step("look", call(has_failed.wait))
        rate = None
        with contextlib.suppress(StepError):
            rate = await scope.child("rating", lambda scope: services.step(scope, "rate"))
        has_gone_on.set()
        return rate

    run = await rig.run(lambda scope: scope.gather([slow_failure(services, has_failed, has_gone_on), optional]))
    services.down.clear()
    assert (await rig.retry(run))["output"][1] is None
    assert services.calls == ["ship", "rate", "ship"]


async def test_one_retry_redoes_every_item_that_failed_alike_and_cleaned_up(rig):
    services, cleaning_up = Services("a", "b", "c"), [asyncio.Event() for _ in range(3)]

    def item(index):
        async def body(parent):
            scope = parent.within(f"[{index}]")
            if index:
                await cleaning_up[index - 1].wait()
            try:
                await services.step(scope, "send", "abc"[index])
            except StepError:
                await services.step(scope, "undo")
                cleaning_up[index].set()
                await (asyncio.Event() if index else cleaning_up[-1]).wait()  # the first item alone gets to raise
                raise

        return body

    run = await rig.run(lambda scope: scope.within("map").gather(map(item, range(3))))
    assert run["error"]["path"] == "map[0]/send"
    services.down.clear()
    assert (await rig.retry(run))["status"] == "succeeded"
    assert sorted(services.calls[6:]) == list("abc")
