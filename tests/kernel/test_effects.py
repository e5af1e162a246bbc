import asyncio
import threading

import pytest

from hames.errors import OutcomeUnknown, StepError
from hames.kernel.steps import Step
from hames.runs.following import follow_until
from support.rig import call
from support.stores import eventually


class Target:
    """Plays one script entry for each request: an exception to raise, or anything else to return."""

    def __init__(self, *script):
        self.script, self.keys = list(script), []

    async def __call__(self, attempt):
        self.keys.append(attempt.key)
        entry = self.script.pop(0)
        if isinstance(entry, Exception):
            raise entry
        return entry

    def program(self, effect, **fields):
        async def program(scope):
            try:
                return await scope.step("charge", Step("tool", {"args": {"amount": 5}}, self, effect, **fields))
            except StepError as error:
                return f"handled {error.code}"

        return program


LOST = OutcomeUnknown("the reply was lost")


@pytest.mark.parametrize(
    ("resolution", "output", "requests"),
    [("done", "seen", 1), ("retry", "ok", 2), ("fail", "handled resolved_failed", 1)],
)
async def test_a_once_effect_in_doubt_waits_for_a_person(rig, resolution, output, requests):
    target = Target(LOST, "ok")
    run = await rig.run(target.program("once", retries=3))
    [wait] = run["waits"]
    assert (run["status"], wait["kind"], wait["args"]) == ("blocked", "in_doubt", {"amount": 5})
    assert (await rig.resolve(run, resolution, "seen"))["output"] == output
    assert target.keys == [wait["key"]] * requests


async def test_a_resolution_that_arrives_while_the_run_resumes_is_acted_on(rig):
    target, resuming, go_on = Target(LOST, "ok"), asyncio.Event(), asyncio.Event()

    async def program(scope):
        if target.keys:
            resuming.set()
            await go_on.wait()
        return await target.program("once")(scope)

    run = await rig.run(program)
    woken = asyncio.create_task(rig.signal(run, "anything"))
    await resuming.wait()
    await rig.runs.resolve((await rig.record(run)).id, None, "retry")
    await eventually(lambda: rig.events(run, "step.withdrawn"))
    go_on.set()
    assert (await woken)["output"] == "ok"


async def test_an_idempotent_effect_is_sent_again_with_its_key(rig):
    target = Target(LOST, "ok")
    assert (await rig.run(target.program("idempotent", retries=1)))["output"] == "ok"
    assert len(target.keys) == 2
    assert len(set(target.keys)) == 1


async def test_a_refusal_never_clears_earlier_doubt(rig):
    run = await rig.run(Target(LOST, StepError("400")).program("idempotent", retries=3))
    assert run["status"] == "blocked"


async def test_a_connection_that_is_refused_inside_a_function_proves_nothing(rig):
    target = Target(ConnectionRefusedError(), ConnectionRefusedError())
    run = await rig.run(target.program("once", retries=1))
    assert ([wait["kind"] for wait in run["waits"]], len(target.keys)) == (["in_doubt"], 1)


async def test_reconcile_finds_a_payment_whose_reply_was_lost(rig):
    target, finder = Target(LOST), Target({"happened": True, "output": "found"})
    run = await rig.run(target.program("once", reconcile=finder, timeout_s=10))
    assert (run["output"], finder.keys) == ("found", target.keys)


async def test_not_happened_counts_only_after_the_intents_timeout(rig):
    target, finder = Target(LOST, "ok"), Target(*[{"happened": False}] * 2)
    run = await rig.run(target.program("once", reconcile=finder, timeout_s=60, retries=1))
    assert (run["status"], len(target.keys)) == ("waiting", 1)
    rig.clock.advance(70)
    assert (await rig.settle(run))["output"] == "ok"
    assert len(finder.keys) == 2


@pytest.mark.parametrize(("effect", "retries"), [("once", 0), ("once", 2), ("idempotent", 1)])
async def test_an_effect_that_keeps_failing_uses_up_its_retries_across_parks(rig, effect, retries):
    target, finder = Target(*[KeyError("a plain bug")] * 9), Target(*[{"happened": False}] * 9)
    run = await rig.run(target.program(effect, reconcile=finder, timeout_s=60, retries=retries))
    while run["status"] == "waiting":
        assert run["waits"][0]["error"] == "KeyError: 'a plain bug'"
        await rig.restart()
        rig.clock.advance(70)
        run = await rig.settle(run)
    assert (run["output"], len(target.keys)) == ("handled exception", retries + 1)
    [failed] = await rig.events(run, "step.failed")
    assert "raise entry" in failed.data["detail"]["traceback"]


async def test_a_cancel_keeps_the_error_of_an_effect_that_awaits_its_deadline(rig):
    run = await rig.run(Target(KeyError("bug")).program("once", reconcile=Target({"happened": False}), timeout_s=60))
    [wait] = (await rig.cancel(run))["waits"]
    assert (wait["kind"], "KeyError" in wait["message"], "raise entry" in wait["traceback"]) == ("in_doubt", True, True)


async def test_an_effect_that_a_sibling_stops_before_its_deadline_says_why_it_is_in_doubt(rig):
    async def fail(scope):
        await scope.wait_for_signal("go", "go")
        raise StepError("sold out")

    paying = Target(KeyError("bug")).program("once", reconcile=Target(*[{"happened": False}] * 2), timeout_s=60)
    run = await rig.run(lambda scope: scope.gather_without_doubt([paying, fail]))
    [wait] = (await rig.signal(run, "go"))["waits"]
    assert wait["message"].endswith("KeyError: 'bug', and it was stopped before reconcile could tell")


async def test_a_shared_key_makes_an_effect_happen_once_across_runs(rig):
    target = Target("paid")
    runs = await asyncio.gather(*(rig.run(target.program("once", key="order-1"), name="pay") for _ in range(5)))
    assert [run["output"] for run in runs] == ["paid"] * 5
    assert len(target.keys) == 1


async def test_a_shared_key_in_doubt_holds_other_runs_and_a_failed_one_frees_them(rig):
    target = Target(LOST, "paid")
    first = await rig.run(target.program("once", key="order-1"))
    second = await rig.start(target.program("once", key="order-1"))
    await follow_until(rig, second, lambda record: record.summary is not None)
    assert len(target.keys) == 1
    await rig.settle(second.id)
    await rig.resolve(first, "fail")
    rig.clock.advance("1h")
    assert (await rig.settle(second.id))["output"] == "paid"


async def test_cancel_keeps_the_open_intent_visible_and_reports_what_it_could_not_stop(rig):
    entered, release = threading.Event(), threading.Event()

    def blocking():
        entered.set()
        release.wait()

    record = await rig.start(lambda scope: scope.step("charge", call(blocking, effect="once")))
    await asyncio.to_thread(entered.wait)
    run = await rig.cancel(record.id, force=True)
    release.set()
    assert (run["status"], [wait["kind"] for wait in run["waits"]]) == ("cancelled", ["in_doubt"])
    assert "could not be stopped and may still finish: charge" in run["error"]["message"]
    run = await rig.resolve(run, "done", "paid")
    assert (run["status"], run["waits"]) == ("cancelled", [])
    assert (await rig.retry(run))["output"] == "paid"


async def test_an_effect_does_not_start_after_an_acknowledged_cancel(rig):
    target = Target("paid")

    async def program(scope):
        rig.store.notifications.publish = lambda *_: None  # only the intent's own check is left to find the cancel
        await rig.runs.cancel(scope.run.record.id)
        await target.program("once")(scope)

    run = await rig.run(program)
    assert (run["status"], run["waits"], target.keys) == ("cancelled", [], [])


async def test_a_failing_branch_lets_its_siblings_effect_finish(rig):
    sending, failed = asyncio.Event(), asyncio.Event()

    async def charge():
        sending.set()
        await failed.wait()
        for _ in range(20):
            await asyncio.sleep(0)
        return "paid"

    async def fail(scope):
        await scope.step("wait", call(sending.wait))
        failed.set()
        raise StepError("broken")

    run = await rig.run(
        lambda scope: scope.gather([fail, lambda each: each.step("charge", call(charge, effect="once"))])
    )
    assert (run["status"], run["waits"], run["tasks"]["charge"]) == ("failed", [], "succeeded")


async def test_a_timeout_that_interrupts_an_effect_reaches_no_handler_until_the_doubt_is_resolved(rig):
    async def hang():
        rig.clock.advance(61)
        await asyncio.Event().wait()

    async def inner(scope):
        await scope.limit_time(60, lambda timed: timed.step("charge", call(hang, effect="once")))

    async def program(scope):
        try:
            await scope.child("inner", inner)
        except StepError as error:
            return error.code

    run = await rig.run(program)
    assert (run["status"], run["waits"][0]["path"]) == ("blocked", "inner/charge")
    assert (await rig.resolve(run, "done"))["output"] == "timeout"


async def test_a_shared_key_is_given_back_when_its_step_gets_no_slot(rig):
    def refuse():
        raise StepError("full", code="tool_busy")

    target = Target("charged")

    async def program(scope):
        with pytest.raises(StepError, match="full"):
            await scope.step("first", Step("tool", {}, target, "once", key="order-1", slot=refuse))
        return await scope.step("second", Step("tool", {}, target, "once", key="order-1"))

    assert (await rig.run(program))["output"] == "charged"
    assert len(target.keys) == 1


async def test_a_run_behind_a_key_that_is_in_doubt_says_that_it_needs_someone(rig):
    target = Target(OutcomeUnknown("no reply"))
    first = await rig.run(target.program("once", key="order-1"))
    second = await rig.run(target.program("once", key="order-1"))
    assert (second["waits"][0]["blocked_by"], (await rig.record(second)).needs_answer) == (first["id"], True)
    await rig.resolve(first, "done", "charged")
    rig.clock.advance("1h")
    assert ((await rig.settle(second))["output"], len(target.keys)) == ("charged", 1)


@pytest.mark.parametrize(("today", "amount"), [("idempotent", 5), ("once", 6)], ids=["now idempotent", "diverged"])
async def test_a_once_effect_that_a_deploy_interrupts_can_be_resolved_and_is_not_sent_again(rig, today, amount):
    sent, code, is_sent = [], {"effect": "once", "amount": 5}, asyncio.Event()

    async def charge(attempt):
        sent.append(attempt.key)
        is_sent.set()
        if len(sent) == 1:
            await asyncio.Event().wait()

    async def program(scope):
        return await scope.step("charge", Step("tool", {"args": {"amount": code["amount"]}}, charge, code["effect"]))

    started = await rig.start(program)
    run = started.id
    with rig.worker.following(started.uid):
        await is_sent.wait()
    code |= {"effect": today, "amount": amount}
    await rig.restart()
    waits = (await rig.settle(run))["waits"]
    [doubt] = [wait for wait in waits if wait["kind"] == "in_doubt"]
    assert (doubt["args"], len(waits), len(sent)) == ({"amount": 5}, 1 + (amount != 5), 1)
    await rig.runs.resolve(run, doubt["id"], "done", "seen")
    with rig.worker.following(started.uid):
        assert (await eventually(lambda: rig.events(run, "step.done")))[0].data["output"] == "seen"
