from support.tasks import WAIT, calling, note

REMINDED = WAIT | {"remind": {"after": "3d", "every": "1d", "task": "nudge"}}


async def test_a_wait_gives_the_data_of_its_signal_while_other_tasks_go_on(flows, project):
    papers = WAIT | {"signal": "papers_{{ params.who }}", "schema": {"type": "integer"}}
    run = await flows.run({"papers": papers, "other": note("other")}, {"who": "acme"})
    assert run["tasks"] == {"papers": "waiting", "other": "succeeded"}
    assert [(wait["kind"], wait["path"], wait["schema"]) for wait in run["waits"]] == [
        ("signal", "papers", {"type": "integer"})
    ]
    assert (await project.signal(run, "papers_acme", 7))["output"]["papers"] == 7


async def test_a_wait_times_out_by_the_wall_clock(flows):
    run = await flows.later(await flows.run({"papers": WAIT | {"timeout": "7d"}}), "8d")
    assert (run["error"]["code"], run["error"]["path"]) == ("wait_timeout", "papers")


async def test_a_sleep_parks_the_run_and_outlasts_restarts(flows):
    run = await flows.run({"nap": {"duration": "{{ params.days }}d"}, "up": note("up", depends_on="nap")}, {"days": 2})
    run = await flows.later(run, "1d")
    assert (run["waits"][0]["kind"], run["waits"][0]["path"], flows.ledger) == ("timer", "nap", [])
    assert (await flows.later(run, "1d"))["output"] == {"nap": None, "up": "up"}


async def test_reminders_go_out_on_time_across_restarts_and_stop_with_the_wait(flows, project):
    tasks = {"papers": REMINDED, "nudge": note("nudge {{ who }}"), "who": {"value": "acme"}}
    run = await flows.run(tasks | {"nap": {"duration": "30d", "depends_on": "papers"}})
    sent = []
    for duration in ("2d", "1d", "1h", "1d", "9d"):
        run = await flows.later(run, duration)
        sent.append(len(flows.ledger))
    assert sent == [0, 1, 1, 2, 3]
    assert (run["tasks"]["nudge"], [wait["kind"] for wait in run["waits"]]) == ("succeeded", ["signal"])
    run = await flows.later(await project.signal(run, "papers"), "31d")
    assert (run["status"], run["tasks"]["nudge"], flows.ledger) == ("succeeded", "succeeded", ["nudge acme"] * 3)


async def test_a_reminder_that_was_never_due_is_skipped(flows, project):
    run = await project.signal(await flows.run({"papers": REMINDED, "nudge": note("nudge")}), "papers")
    assert (run["tasks"], flows.ledger) == ({"papers": "succeeded", "nudge": "skipped"}, [])


async def test_no_reminder_goes_out_for_a_wait_that_is_already_over(flows):
    nudge = calling("look", "nudge")
    run = await flows.later(await flows.run({"papers": REMINDED | {"timeout": "7d"}, "nudge": nudge}), "8d")
    assert (run["error"]["code"], flows.ledger) == ("wait_timeout", [])


async def test_a_failed_reminder_does_not_end_the_wait(flows, project):
    flows.broken.add("nudge")
    run = await flows.later(await flows.run({"papers": REMINDED, "nudge": note("nudge")}), "3d")
    run = await project.signal(await flows.later(run, "1d"), "papers", 1)
    assert (run["output"]["papers"], flows.ledger) == (1, ["nudge", "nudge"])
    assert run["tasks"] == {"papers": "degraded", "nudge": "failed"}


async def test_only_the_items_that_still_wait_are_reminded(flows, project):
    papers = WAIT | {"for_each": ["a", "b"], "signal": "{{ item }}", "remind": {"after": "1d", "task": "nudge"}}
    run = await project.signal(await flows.run({"papers": papers, "nudge": note("{{ item }}")}), "a", 1)
    run = await flows.later(await flows.later(run, "1d"), "5d")
    assert ((await project.signal(run, "b", 2))["output"]["papers"], flows.ledger) == ([1, 2], ["b"])


async def test_an_approval_shows_the_arguments_and_runs_the_task_once(flows, project):
    approval = {"when": "{{ args.text != 'small' }}", "message": "Pay {{ params.what }}?", "permission": "pay"}
    run = await flows.run({"pay": note("{{ params.what }}", approval=approval)}, {"what": "large"})
    expected = {"kind": "approval", "path": "pay", "args": {"text": "large"}, "message": "Pay large?"}
    assert run["waits"][0].items() >= (expected | {"permission": "pay"}).items() and flows.ledger == []
    await project.restart()
    assert ((await project.approve(run))["status"], flows.ledger) == ("succeeded", ["large"])
    assert (await project.run("flow", {"what": "small"}))["status"] == "succeeded"


async def test_a_rejection_skips_the_task_whether_it_or_its_tool_asked(flows, project):
    mine = note("mine", approval=True, on_error="continue", fallback="unused")
    run = await flows.run({"mine": mine, "tools": calling("guarded", "tools"), "after": note("{{ mine }}")})
    for path in ("tools", "mine"):
        run = await project.approve(run, path, approved=False)
    assert (run["status"], set(run["tasks"].values()), flows.ledger) == ("succeeded", {"skipped"}, [])


async def test_an_approval_guard_that_cannot_be_decided_asks(flows):
    run = await flows.run({"pay": note("pay", approval={"when": "{{ params.amount > 100 }}", "timeout": "1d"})})
    assert run["waits"][0]["kind"] == "approval"
    assert ((await flows.later(run, "2d"))["error"]["code"], flows.ledger) == ("wait_timeout", [])


async def test_a_run_finishes_on_its_stored_definition_after_an_edit_and_a_restart(flows, project):
    run = await flows.run({"pay": note("old", approval=True), "then": note("old too", depends_on="pay")})
    flows.write({"other": note("new")})
    await project.restart()
    assert (await project.approve(run))["output"] == {"pay": "old", "then": "old too"}
    assert (await project.run("flow"))["output"] == {"other": "new"}
