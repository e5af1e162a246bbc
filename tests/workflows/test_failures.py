import asyncio

from hames.errors import ToolError
from hames.tools.python import tool
from support.tasks import WAIT, calling, look, note


async def test_a_failure_ends_the_run_and_a_retry_goes_on_from_it(flows, project):
    flows.broken.add("b")
    run = await flows.run({"a": note("a"), "b": note("b", depends_on="a"), "c": note("c", depends_on="b")})
    assert run["tasks"] == {"a": "succeeded", "b": "failed", "c": "pending"}
    assert run["error"] == {"code": "tool_failed", "message": "b is broken", "path": "b"}
    flows.broken.clear()
    assert ((await project.retry(run))["status"], flows.ledger) == ("succeeded", list("abbc"))


async def test_an_effect_in_flight_finishes_when_the_task_beside_it_fails(flows, project):
    tasks = {"pay": calling("slow_note", "pay"), "go": WAIT, "bad": {"value": "{{ go.missing }}"}}
    id = await flows.start(tasks | {"after": note("after", depends_on="pay")})
    await flows.entered["pay"].wait()

    def release_after_the_failure(_, events):
        if any(event.kind == "scope.failed" for event in events):
            flows.released["pay"].set()

    (await project.engine()).host.observers.append(release_after_the_failure)
    run = await project.signal(id, "go")
    assert (run["status"], run["waits"], flows.ledger) == ("failed", [], ["pay"])


async def test_continuing_past_an_error_gives_null_or_the_fallback_after_a_restart_too(flows, project):
    flows.broken |= {"a", "b"}
    tasks = {
        "bare": note("a", on_error="continue"),
        "padded": note("b", on_error="continue", fallback="no {{ params.what }}"),
        "go": WAIT | {"depends_on": ["bare", "padded"]},
        "report": {"value": ["{{ bare }}", "{{ padded }}", "{{ run.tasks.padded.error.message }}", "{{ go }}"]},
    }
    run = await flows.run(tasks, {"what": "deck"}, output="{{ report + [run.tasks.bare.status] }}")
    await project.restart()
    run = await project.signal(run, "go", 1)
    assert run["output"] == [None, "no deck", "b is broken", 1, "failed"]
    assert (run["tasks"]["bare"], run["tasks"]["padded"], sorted(flows.ledger)) == ("failed", "degraded", ["a", "b"])


async def test_doubt_blocks_the_run_and_reaches_no_retry_fallback_or_handler(flows, project):
    pay = calling("slow_note", "pay", timeout=60, retries=3, on_error="continue", fallback="assumed")
    id = await flows.start({"pay": pay, "tell": note("tell")}, on_failure="tell")
    await flows.entered["pay"].wait()
    project.clock.advance(61)
    run = await project.settle(id)
    assert (run["status"], run["waits"][0]["kind"], run["waits"][0]["path"]) == ("blocked", "in_doubt", "pay")
    assert ((await project.resolve(run, "done", "paid"))["output"]["pay"], flows.ledger) == ("paid", ["pay"])


async def test_retries_counts_a_calls_attempts_after_the_first(flows, project):
    @tool(effect="read")
    async def busy() -> None:
        flows.ledger.append("try")
        raise ToolError("busy", retryable=True)

    project.objects.append(busy)
    run = await flows.run({"call": {"tool": "busy", "retries": 1}})
    assert (run["status"], flows.ledger) == ("failed", ["try", "try"])


async def test_retries_of_a_nested_workflow_go_on_from_its_failed_step(flows):
    flows.broken.add("b")
    flows.write({"a": note("a"), "b": note("b", depends_on="a")}, name="inner")
    run = await flows.run({"outer": {"workflow": "inner", "retries": 2}})
    assert (run["error"]["message"], flows.ledger) == ("b is broken", list("abbb"))


async def test_a_read_that_fails_its_assert_is_made_again_and_again_on_retry(flows, project):
    keys = {"assert": "{{ output >= 4 }}", "assert_message": "only {{ output }}", "retries": 1}
    run = await flows.run({"rows": look("rows", **keys)})
    assert run["error"] == {"code": "assert_failed", "message": "only 2", "path": "rows"}
    assert (await project.retry(run))["output"] == {"rows": 4}


async def test_an_effect_that_fails_its_assert_is_never_repeated(flows, project):
    run = await flows.run({"pay": note("pay", retries=3, **{"assert": "{{ output == 'paid' }}"})})
    assert "output == 'paid'" in run["error"]["message"]
    assert ((await project.retry(run))["error"]["code"], flows.ledger) == ("assert_failed", ["pay"])


async def test_a_tools_own_error_code_rejected_is_a_failure(flows, project):
    @tool(effect="once")
    async def charge() -> None:
        raise ToolError("the card was rejected", code="rejected")

    project.objects.append(charge)
    assert (await flows.run({"charge": {"tool": "charge"}}))["tasks"] == {"charge": "failed"}


async def test_the_handler_is_skipped_on_success_and_not_called_on_cancel(flows, project):
    run = await flows.run({"go": WAIT, "tell": note("tell")}, on_failure="tell")
    assert (await project.cancel(run))["tasks"]["tell"] == "pending"
    await project.retry(run)
    assert ((await project.signal(run, "go"))["tasks"]["tell"], flows.ledger) == ("skipped", [])


async def test_the_handler_runs_once_for_each_failure_and_sees_what_happened(flows, project):
    flows.broken |= {"b", "c"}
    tasks = {"a": note("a"), "b": note("b", depends_on="a"), "c": note("c", depends_on="b")}
    tell = note("{{ run.error.path }}: {{ a }} {{ b }} {{ run.tasks.c.status }}")
    run = await flows.run(tasks | {"tell": tell}, on_failure="tell")
    assert (run["status"], run["error"]["path"], run["tasks"]["tell"]) == ("failed", "b", "succeeded")
    for mended in ("b", "c"):
        flows.broken.remove(mended)
        await project.restart()
        run = await project.retry(run)
    assert flows.ledger == ["a", "b", "b: a null pending", "b", "c", "c: a b failed", "c"]
    assert run["status"] == "succeeded"


async def test_a_handlers_effect_is_reconciled_and_tried_again_after_a_restart(flows, project):
    @tool(effect="once", reconcile="find")
    async def alert() -> None:
        flows.ledger.append("alert")
        if flows.ledger.count("alert") == 1:
            raise ConnectionResetError

    @tool(effect="read")
    async def find(key: str, args: dict) -> dict:
        return {"happened": False}

    project.objects += [alert, find]
    flows.broken.add("bad")
    run = await flows.run({"bad": note("bad"), "tell": {"tool": "alert"}}, on_failure="tell")
    await project.restart()
    project.clock.advance("1h")
    run = await project.settle(run)
    assert (run["status"], run["tasks"]["tell"], flows.ledger) == ("failed", "succeeded", ["bad", "alert", "alert"])


async def test_a_handler_that_waits_resumes_and_its_own_failure_hides_nothing(flows, project):
    flows.broken |= {"bad", "bad cancelled"}
    tell = note("{{ run.error.path }} {{ run.tasks.nap.status }}", approval=True)
    run = await flows.run({"nap": {"duration": "1d"}, "bad": note("bad"), "tell": tell}, on_failure="tell")
    assert [wait["path"] for wait in run["waits"]] == ["tell"]
    await project.restart()
    run = await project.approve(run)
    assert (run["error"]["path"], run["tasks"]["tell"], flows.ledger) == ("bad", "failed", ["bad", "bad cancelled"])


async def test_the_timeout_counts_working_time_and_calls_the_handler(flows, project):
    tasks = {"go": WAIT, "work": calling("slow_look", "work", depends_on="go", timeout="1d")}
    run = await flows.run(tasks | {"tell": note("{{ run.error.code }}")}, timeout="10m", on_failure="tell")
    assert (await flows.later(run, "3d"))["status"] == "waiting"
    signalled = asyncio.ensure_future(project.signal(run, "go"))
    await flows.entered["work"].wait()
    project.clock.advance("11m")
    assert ((await signalled)["error"]["code"], flows.ledger) == ("timeout", ["work", "timeout"])


async def test_a_nested_workflows_timeout_can_be_continued_past(flows, project):
    flows.write({"work": calling("slow_look", "work", timeout="1d")}, name="inner")
    outer = {"workflow": "inner", "timeout": "1m", "on_error": "continue"}
    id = await flows.start({"outer": outer}, output="{{ run.tasks.outer.error.code }}")
    await flows.entered["work"].wait()
    project.clock.advance("2m")
    assert (await project.settle(id))["output"] == "timeout"


async def test_nested_workflows_draw_on_the_one_budget(flows):
    model = flows.model(lambda request: "word " * 40)
    flows.write({"ask": {"prompt_template": "Go on. " * 30, "max_tokens": 100}}, name="inner")
    run = await flows.run({"each": {"workflow": "inner", "for_each": [0] * 20}}, budget={"tokens": 600})
    assert run["error"]["code"] == "budget_exceeded" and 0 < len(model.requests) < 20
    assert run["usage"]["input_tokens"] + run["usage"]["output_tokens"] <= 600
