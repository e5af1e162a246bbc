import asyncio
import datetime
import decimal
import pathlib

import pytest

from hames.errors import StepError
from hames.journal.secrets import Secrets
from hames.journal.values import File
from hames.kernel.steps import Step
from support.rig import call


async def test_a_finished_step_never_runs_again(rig):
    calls = []

    async def program(scope):
        first = await scope.step("load", call(lambda: calls.append("load") or 1))
        second = await scope.step("load", call(lambda: calls.append("load") or 2))
        return [first, second, await scope.wait_for_signal("papers", "papers")]

    run = await rig.run(program)
    assert run["status"] == "waiting"
    assert run["tasks"] == {"load": "succeeded", "load#2": "succeeded", "papers": "waiting"}
    assert not rig.worker.active
    await rig.restart()
    assert (await rig.signal(run, "papers", "here"))["output"] == [1, 2, "here"]
    assert calls == ["load", "load"]


async def test_a_race_is_won_on_resume_as_it_was_live(rig):
    orders = []

    async def program(scope):
        order = []
        fast_done = asyncio.Event()

        async def slow(branch):
            await branch.step("slow", call(fast_done.wait))
            order.append("slow")

        async def fast(branch):
            await branch.step("fast", call(lambda: None))
            order.append("fast")
            fast_done.set()

        await scope.gather([slow, fast])
        orders.append(order)
        await scope.wait_for_signal("go", "go")

    await rig.signal(await rig.run(program), "go")
    assert orders == [["fast", "slow"]] * 2


async def test_resume_skips_the_inside_of_a_finished_scope(rig):
    entered = []

    async def inner(scope):
        entered.append(1)
        return await scope.step("charge", call(lambda: "x" * 5000, effect="once"))

    async def program(scope):
        result = await scope.child("inner", inner)
        await scope.wait_for_signal("go", "go")
        await scope.step("ship", call(lambda: None, effect="once"))
        return result.value

    run = await rig.signal(await rig.run(program), "go")
    assert (run["output"], entered) == ("x" * 5000, [1])


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (datetime.date(2026, 1, 2), "2026-01-02"),
        (decimal.Decimal("1.10"), "1.10"),
        (pathlib.PurePosixPath("a/b"), "a/b"),
        ({1: (2, {4, 3})}, {"1": [2, [3, 4]]}),
        ("nul \x00 half \ud83d 销售", "nul \x00 half \ud83d 销售"),
    ],
)
async def test_a_step_returns_what_was_stored_both_live_and_resumed(rig, value, stored):
    seen = []

    async def program(scope):
        seen.append(await scope.step("make", call(lambda: value)))
        await scope.wait_for_signal("go", "go")

    await rig.signal(await rig.run(program), "go")
    assert seen == [stored, stored]


async def test_a_value_with_no_encoding_names_step_and_field_and_its_effect_is_not_repeated(rig):
    calls = []

    async def program(scope):
        await scope.step("export", call(lambda: calls.append(1) or {"rows": [object()]}, effect="once", retries=3))

    run = await rig.retry(await rig.run(program))
    assert run["error"]["code"] == "bad_value"
    assert "export: output.rows[0] is a object" in run["error"]["message"]
    assert calls == [1]


async def test_bytes_become_a_file(rig):
    async def program(scope):
        file = await scope.step("draw", call(lambda: File(b"\x89PNG", "a.png", "image/png")))
        await scope.wait_for_signal("go", "go")
        return [file["size"], (await scope.run.read_file(file)).data.hex()]

    assert (await rig.signal(await rig.run(program), "go"))["output"] == [4, "89504e47"]


async def test_a_secret_is_journaled_by_name_and_still_reaches_the_program(rig):
    rig.secrets = Secrets({"PAY_KEY": "sk-live-123456"})
    seen = []

    async def program(scope):
        seen.append(await scope.step("echo", call(lambda text: text, "Bearer sk-live-123456")))
        seen.append(await scope.step("bait", call(lambda: "${PAY_KEY}")))
        await scope.wait_for_signal("go", "go")

    run = await rig.signal(await rig.run(program), "go")
    assert seen == ["Bearer sk-live-123456", "${PAY_KEY}"] * 2
    assert "sk-live" not in repr(await rig.events(run))


@pytest.mark.parametrize("today", [{"SENDER": "bob@example.com"}, {}])
async def test_a_changed_variable_never_rewrites_a_recorded_output(rig, today):
    rig.secrets = Secrets({"SENDER": "ana@example.com", "KEY": "old-key"})

    async def program(scope):
        address = await scope.step("find", call(lambda: "ana@example.com"))
        await scope.wait_for_signal("go", "go")
        return address.upper()

    run = await rig.run(program)
    rig.secrets = Secrets(today)
    [wait] = [wait for wait in (await rig.signal(run, "go"))["waits"] if wait["kind"] == "diverged"]
    assert "the output of find holds ${SENDER}, whose value has changed" in wait["message"]
    rig.secrets = Secrets({"SENDER": "ana@example.com", "KEY": "rotated-key"})
    assert (await rig.retry(run))["output"] == "ANA@EXAMPLE.COM"


async def test_a_run_that_shares_an_effect_gets_the_secrets_in_its_output(rig):
    rig.secrets = Secrets({"HOST": "shop.example"})

    async def program(scope):
        return (await scope.step("link", call(lambda: "shop.example/1", effect="once", key="order 1"))).upper()

    assert [(await rig.run(program))["output"] for _ in range(2)] == ["SHOP.EXAMPLE/1"] * 2


async def test_retry_goes_on_from_the_failed_step_and_keeps_handled_failures(rig):
    calls, broken = [], {"optional", "ship"}

    def work(name):
        calls.append(name)
        if name in broken:
            raise StepError(f"{name} is down")

    async def program(scope):
        with pytest.raises(StepError):
            await scope.step("optional", call(work, "optional"))
        await scope.step("charge", call(work, "charge", effect="once"))
        try:
            await scope.step("ship", call(work, "ship", effect="once"))
        except StepError:
            await scope.step("notify", call(work, "notify", effect="once"))
            raise

    run = await rig.run(program)
    assert run["error"] == {"code": "step_failed", "message": "ship is down", "path": "ship"}
    broken.clear()
    assert (await rig.retry(run))["status"] == "succeeded"
    assert calls == ["optional", "charge", "ship", "notify", "ship"]


async def test_a_child_with_retries_goes_on_from_its_failed_step(rig):
    calls = []

    def flaky():
        calls.append("flaky")
        if calls.count("flaky") < 3:
            raise StepError("not yet")

    async def inner(scope):
        await scope.step("charge", call(lambda: calls.append("charge"), effect="once"))
        await scope.step("flaky", call(flaky))

    run = await rig.run(lambda scope: scope.child("inner", inner, retries=2))
    assert (run["status"], calls) == ("succeeded", ["charge", "flaky", "flaky", "flaky"])


async def test_a_step_from_a_foreign_task_is_an_error(rig):
    async def program(scope):
        await asyncio.gather(scope.step("a", call(lambda: 1)))

    assert (await rig.run(program))["error"]["code"] == "stray_step"


@pytest.mark.parametrize("where", ["a task", "a step"])
async def test_catching_a_stray_step_does_not_make_the_run_succeed(rig, where):
    async def program(scope):
        async def swallow():
            await asyncio.gather(scope.step("refund", call(lambda: 1)), return_exceptions=True)

        await (swallow() if where == "a task" else scope.step("agent", call(swallow)))

    assert (await rig.run(program))["error"]["code"] == "stray_step"


async def test_changed_arguments_block_the_run_until_the_code_is_restored(rig):
    amount = [5]

    async def program(scope):
        await scope.step("charge", call(lambda _: None, amount[0], effect="once"))
        await scope.wait_for_signal("go", "go")

    run = await rig.run(program)
    amount[0] = 6
    run = await rig.signal(run, "go")
    [wait] = run["waits"]
    assert (run["status"], wait["kind"], wait["path"]) == ("blocked", "diverged", "charge")
    assert (wait["recorded"]["request"], wait["current"]["request"]) == ({"args": [5]}, {"args": [6]})
    amount[0] = 5
    assert (await rig.retry(run))["status"] == "succeeded"


async def test_a_renamed_effect_blocks_the_run_and_is_not_repeated(rig):
    name, calls = ["charge"], []

    async def program(scope):
        await scope.step(name[0], call(lambda: calls.append(1), effect="once"))
        await scope.wait_for_signal("go", "go")

    run = await rig.run(program)
    name[0] = "pay"
    run = await rig.signal(run, "go")
    assert (run["waits"][0]["kind"], calls) == ("diverged", [1])
    assert (await rig.resolve(run, "fail"))["error"]["code"] == "diverged"


async def test_working_time_adds_up_across_waits_and_waiting_does_not_count(rig):
    async def work():
        rig.clock.advance(40)

    async def body(scope):
        await scope.step("first", call(work))
        await scope.wait_for_signal("go", "go")
        await scope.step("quick", call(lambda: None))
        await scope.step("second", call(work))
        await scope.step("never", call(asyncio.Event().wait))

    run = await rig.run(lambda scope: scope.limit_time(60, body))
    rig.clock.advance("3d")
    run = await rig.signal(run, "go")
    assert (run["error"]["code"], run["tasks"]["quick"]) == ("timeout", "succeeded")


async def test_keys_that_are_the_same_in_json_are_refused(rig):
    async def give(_):
        return {1: "a", "1": "b"}

    run = await rig.run(lambda scope: scope.step("keys", Step("step", {}, give)))
    assert (run["error"]["code"], "two keys that are both '1'" in run["error"]["message"]) == ("bad_value", True)
