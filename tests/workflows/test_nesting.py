from support.tasks import WAIT, note


async def test_a_nested_step_runs_once_and_its_question_is_asked_once_across_a_restart(flows, project):
    inner = {"step": note("{{ params.text }}"), "ask": note("after", approval=True, depends_on="step")}
    flows.write(inner, name="inner", params={"properties": {"text": {"default": "before"}}}, output="{{ ask }}")
    run = await flows.run({"outer": {"workflow": "inner"}})
    assert (run["tasks"], run["waits"][0]["path"]) == ({"outer": "waiting"}, "outer/ask")
    await project.restart()
    run = await project.approve(run, run["waits"][0]["id"])
    assert (run["output"], flows.ledger) == ({"outer": "after"}, ["before", "after"])
    assert len(await project.events(run, "wait.opened")) == 1


async def test_a_nested_workflow_checks_its_params(flows):
    flows.write({"a": note("a")}, name="inner", params={"required": ["size"]})
    error = (await flows.run({"outer": {"workflow": "inner"}}))["error"]
    assert (error["code"], error["path"], flows.ledger) == ("bad_params", "outer", []) and "size" in error["message"]


async def test_a_nested_failure_calls_each_handler_and_keeps_its_path(flows):
    flows.broken.add("bad")
    flows.write({"bad": note("bad"), "tell": note("inner")}, name="inner", on_failure="tell")
    run = await flows.run({"outer": {"workflow": "inner"}, "tell": note("outer")}, on_failure="tell")
    assert (run["error"]["path"], flows.ledger) == ("outer/bad", ["bad", "inner", "outer"])


async def test_a_workflow_may_call_itself_up_to_the_limit(flows, project):
    again = {"workflow": "flow", "params": {"n": "{{ params.n - 1 }}"}, "condition": "{{ params.n > 0 }}"}
    run = await flows.run({"again": again}, {"n": 16}, output="{{ (again or 0) + 1 }}")
    assert run["output"] == 17
    assert (await project.run("flow", {"n": 17}))["error"]["code"] == "too_deep"


async def test_a_workflow_that_calls_itself_twice_is_stopped_before_it_fills_the_run(flows, project):
    again = {"workflow": "flow", "condition": "{{ 1 > 0 }}"}
    run = await flows.run({"left": again, "right": again})
    assert run["error"]["code"] == "too_deep" and (await project.record(run)).next_seq < 10_000


async def test_an_agent_task_sends_its_message_and_is_not_asked_again_after_a_restart(flows, project):
    model = flows.model("Bonjour")
    project.write({"agents/greeter.yaml": "agent: {name: greeter, instructions: 'Speak {{ params.language }}.'}"})
    greet = {"agent": "greeter", "message": "Greet {{ params.who }}", "params": {"language": "French"}}
    run = await flows.run({"greet": greet, "go": WAIT}, {"who": "Li"})
    await project.restart()
    assert (await project.signal(run, "go"))["output"]["greet"] == "Bonjour"
    [request] = model.requests
    assert request.prompt == "Greet Li" and "Speak French." in str(request.messages[0])


async def test_a_plan_task_runs_its_plan_once_approved_and_is_skipped_if_rejected(flows, project):
    plan = {
        "tasks": [{"name": "write", "type": "tool", "tool": "note", "args": {"text": "a"}}],
        "output": "{{ write }}",
    }
    flows.model(lambda request: plan)
    first = await flows.run({"do": {"type": "plan", "goal": "Note a", "tools": "note"}})
    second = await project.run("flow")
    await project.restart()
    assert (await project.approve(first, approved=False))["tasks"] == {"do": "skipped"}
    assert ((await project.approve(second))["output"], flows.ledger) == ({"do": "a"}, ["a"])
