from support.tasks import WAIT, calling, look, note


async def test_for_each_keeps_positions_through_skips_and_failures(flows):
    flows.broken.add("2c")
    each = note("{{ index }}{{ item }}", for_each=list("abcd"), condition="{{ item != 'b' }}", on_error="continue")
    run = await flows.run({"each": each, "why": {"value": "{{ run.tasks.each.error.path }}"}})
    assert run["output"] == {"each": ["0a", None, None, "3d"], "why": "each[2]"}
    assert run["tasks"]["each"] == "degraded"


async def test_an_empty_list_gives_an_empty_list(flows):
    assert (await flows.run({"each": note("{{ item }}", for_each=[])}))["output"] == {"each": []}


async def test_concurrency_bounds_the_items_in_flight(flows):
    id = await flows.start({"each": calling("slow_look", "{{ item }}", for_each=list("abcd"), concurrency=2)})
    await flows.entered["b"].wait()
    flows.released["b"].set()
    await flows.entered["c"].wait()
    assert flows.ledger == ["a", "b", "c"]
    for text in "dca":
        flows.released[text].set()
    assert (await flows.project.settle(id))["output"] == {"each": list("abcd")}


async def test_a_retry_redoes_only_the_failed_item_and_those_after_it(flows, project):
    flows.broken.add("b")
    run = await flows.run({"each": note("{{ item }}", for_each=list("abc"), concurrency=1)})
    assert run["error"]["path"] == "each[1]"
    flows.broken.clear()
    await project.restart()
    assert ((await project.retry(run))["output"], flows.ledger) == ({"each": list("abc")}, list("abbc"))


async def test_each_item_has_its_own_approval(flows, project):
    run = await flows.run({"each": note("{{ item }}", for_each=list("abc"), approval="{{ item != 'b' }}")})
    assert {wait["path"]: wait["args"] for wait in run["waits"]} == {"each[0]": {"text": "a"}, "each[2]": {"text": "c"}}
    await project.approve(run, "each[2]")
    await project.restart()
    run = await project.approve(run, "each[0]", approved=False)
    assert (run["output"], flows.ledger) == ({"each": [None, "b", "c"]}, ["b", "c"])


async def test_too_many_items_are_refused_before_any_runs(flows):
    run = await flows.run({"each": note("x", for_each="{{ params.items }}")}, {"items": [0] * 10_001})
    assert (run["error"]["code"], flows.ledger) == ("too_many_items", [])


async def test_repeat_until_stops_as_soon_as_its_guard_holds(flows):
    run = await flows.run({"poll": look("job", repeat_until="{{ output == 3 }}", max_repeats=3)})
    assert (run["output"], len(flows.ledger)) == ({"poll": 3}, 3)


async def test_repeat_until_fails_at_max_repeats(flows):
    run = await flows.run({"poll": look("job", repeat_until="{{ poll > 99 }}", max_repeats=4)})
    assert (run["error"]["code"], run["error"]["path"], len(flows.ledger)) == ("max_repeats", "poll", 4)


async def test_a_round_sees_the_one_before(flows):
    run = await flows.run({"grow": note("{{ grow or '' }}x", repeat_until="{{ output | length == 3 }}")})
    assert (run["output"], flows.ledger) == ({"grow": "xxx"}, ["x", "xx", "xxx"])


async def test_a_repeated_workflow_goes_on_in_its_round_after_each_restart(flows, project):
    flows.write({"ask": note("ask"), "answer": WAIT | {"depends_on": "ask"}}, name="inner", output="{{ answer }}")
    run = await flows.run({"insist": {"workflow": "inner", "repeat_until": "{{ output == 'yes' }}"}})
    for answer in ("no", "no", "yes"):
        await project.restart()
        run = await project.signal(run, "answer", answer)
    assert (run["output"], flows.ledger) == ({"insist": "yes"}, ["ask"] * 3)
