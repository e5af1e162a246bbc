import json

import pytest

import hames
from hames.errors import DefinitionError
from hames.evals import statistics
from hames.evals.datasets import Case, as_case, read_cases
from hames.evals.results import newest_evals
from hames.runs.caller import LOCAL
from hames.runs.evaluation import EvalPlan, Evaluation
from hames.testing import ScriptedModel
from support.server import Served

call = ScriptedModel.call


async def evaluate(project, name, cases, on_result=lambda *_: None, **plan):
    cases = [Case.model_validate({"id": number} | case) for number, case in enumerate(cases)]
    evaluation = Evaluation(await project.engine(), EvalPlan(name, "cases.jsonl", **plan), cases, LOCAL)
    return await evaluation.run(1, on_result, fresh=False)


async def test_tools_answer_from_the_recording_and_no_effect_fires_unless_asked(shop, project):
    shop.script("20", "20", "500", "20")
    case = as_case(await shop.recording(await project.run("triage", {"id": "A17"})))
    report = await evaluate(project, "triage", [case], repeats=2)
    assert [result["passed"] for result in report["results"]] == [True, True]
    assert (shop.found, shop.paid) == (["A17"], ["20"])
    assert (await shop.replay(report["results"][1]["run"])).difference is None
    await evaluate(project, "triage", [case], effects=True)
    assert (shop.found, shop.paid) == (["A17"], ["20", "20"])


async def test_with_effects_nothing_is_approved_by_itself(shop, project):
    shop.script("500")
    [result] = (await evaluate(project, "triage", [{"params": {"id": "A"}}], effects=True))["results"]
    assert (result["reasons"], shop.paid) == (["its status is waiting: approval at pay"], [])
    assert (await project.record(result["run"])).status == "cancelled"


async def test_the_stats_leave_out_evals_however_many_there_are(shop, project, monkeypatch):
    monkeypatch.setattr("hames.server.routes.stats.MAX_RUNS", 2)
    shop.script(*["20"] * 3)
    shop.script({"meets": True}, {"meets": True}, name="judge")
    await project.run("triage", {"id": "A17"})
    await evaluate(project, "triage", [{"params": {"id": "A"}}], repeats=2, judge="It is fair", judge_model="judge")
    async with Served(project) as server:
        stats = await (await server.client()).ok("GET", "/v1/stats")
    assert ([(each["name"], each["runs"]) for each in stats["names"]], stats["complete"]) == ([("triage", 1)], True)


async def test_each_kind_of_scorer(shop, project):
    model = shop.script(call("find_order", id="A17"), call("refund", amount="5"), "Refunded.")
    judge = shop.script({"meets": False}, name="judge")
    project.write({"score.py": "def short(case, run):\n    return len(run['output']) < case['meta']\n"})
    case = {
        "message": "Refund A17",
        "answers": [{"tool": "find_order", "output": "from the case"}],
        "expected": "Sorry.",
        "expect": "'Refund' in output and calls | length == 2",
        "tool_calls": ["find_order", {"tool": "refund", "args": {"amount": "5"}}],
        "meta": 20,
    }
    scorers = [f"{project.folder}/score.py:short"]
    report = await evaluate(project, "support", [case], scorers=scorers, judge="It apologises", judge_model="judge")
    [result] = report["results"]
    passed = dict.fromkeys(("status", "tool_calls", "expect", "short"), True)
    assert result["scores"] == passed | {"expected": False, "judge": False}
    assert report["model_labelled"] and "It apologises" in judge.requests[0].prompt
    assert "from the case" in model.requests[1].prompt and shop.found == shop.paid == []


async def test_two_models_compare_case_by_case_and_the_server_shows_it(shop, project):
    shop.script(lambda _: "1")
    shop.script(*"1222" * 2, name="old")
    shop.script(*"1111", *"1112", name="new")
    cases = [{"params": {"id": "A"}, "expect": "calls[-1].args.amount == '1'"}] * 4
    report = await evaluate(project, "triage", cases, models=["old", "new"], repeats=2)
    old, new = report["variants"]
    assert (old["pass_rate"], old["stability"], new["pass_rate"], new["stability"]) == (0.25, 1, 0.875, 0.75)
    assert (old["pass_all_rate"], new["pass_all_rate"]) == (0.25, 0.75)
    assert new["against_first"] == {"better": 3, "worse": 0, "p_value": 0.25}
    async with Served(project) as server:
        admin, stranger = await server.client(), await server.client(tenant="other")
        assert await admin.ok("GET", f"/v1/evals/{report['id']}") == report
        assert (await admin.ok("GET", "/v1/evals"))["items"][0]["variants"] == report["variants"]
        assert (await stranger.get(f"/v1/evals/{report['id']}")).status_code == 404


async def test_an_interrupted_eval_goes_on_where_it_was(shop, project, store_url, monkeypatch):
    monkeypatch.setenv("HAMES_STORE", store_url)

    def interrupt(result, done, total):
        if done == 2:
            raise InterruptedError

    model, cases = shop.script(lambda _: "1"), [{"params": {"id": "A"}}] * 3
    with pytest.raises(ExceptionGroup):
        await evaluate(project, "triage", cases, interrupt)
    [stopped] = await newest_evals((await project.engine()).store, "default", 5, None)
    assert (stopped["state"], stopped["done"], stopped["total"]) == ("interrupted", 2, 3)
    await project.restart()
    report = await evaluate(project, "triage", cases)
    assert (report["id"], report["state"]) == (stopped["id"], "ended")
    assert (report["variants"][0]["passed"], len(model.requests)) == (3, 3)
    assert (await evaluate(project, "triage", cases))["id"] != report["id"]


def test_a_dataset_may_come_from_windows_and_its_mistakes_name_their_lines(tmp_path):
    file = tmp_path / "cases.jsonl"
    file.write_bytes(f"\ufeff{json.dumps({'message': '退款' + chr(0x2028)}, ensure_ascii=False)}\r\n\r\n{{}}".encode())
    assert [(case.id, case.message) for case in read_cases(file)] == [("1", "退款\u2028"), ("3", None)]
    file.write_text('{"expcted": 1}\n[]\n{"expect": "1 +"}\n{"answers": [{"tool": "x"}]}\n{oops')
    with pytest.raises(DefinitionError) as raised:
        read_cases(file)
    causes = ["expected", "JSON object", "bad template", "output or an error", "not JSON"]
    for line, (problem, cause) in enumerate(zip(raised.value.problems, causes, strict=True), 1):
        assert problem.place == f"line {line}" and cause in problem.message


def test_the_interval_is_wilsons():
    assert statistics.interval(0.8, 10) == (0.4902, 0.9433)
    assert statistics.interval(0, 20) == (0, 0.1611)


async def test_a_case_from_a_conversation_brings_its_earlier_turns(shop, project):
    model = shop.script(call("find_order", id="A17"), "It has shipped.", lambda _: "To Kim.")
    await project.run("support", message="Where is A17?", thread="t")
    exported = as_case(await shop.recording(await project.run("support", message="To whom?", thread="t")))
    written = {"message": "And now?", "history": [{"role": "user", "content": "Hi"}]}
    results = (await evaluate(project, "support", [exported, written]))["results"]
    recorded, again, short = (request.messages for request in model.requests[2:])
    assert again == recorded and [message["content"] for message in short[1:]] == ["Hi", "And now?"]
    assert [(await shop.replay(result["run"])).difference for result in results] == [None, None]


async def test_a_case_names_files_beside_its_dataset_and_may_have_null_columns(project):
    @hames.workflow
    async def measure(ctx, photo: hames.File):
        return [photo.content_type, len(photo.data)]

    project.objects.append(measure)
    case = {"id": None, "params": None, "expect": None, "files": {"photo": "a.png"}, "expected": ["image/png", 3]}
    project.write({"data/a.png": b"123", "data/cases.jsonl": json.dumps(case)})
    [case] = read_cases(project.folder / "data/cases.jsonl")
    assert (await evaluate(project, "measure", [case.model_dump()]))["variants"][0]["passed"] == 1


async def test_cases_that_cannot_start_are_named_before_any_runs(shop, project):
    model = shop.script("20")
    with pytest.raises(DefinitionError) as raised:
        await evaluate(project, "triage", [{"params": {"id": "A"}}, {"message": "Hi"}, {"files": {"a": "gone.png"}}])
    assert [problem.place for problem in raised.value.problems] == ["case 1", "case 2"] and not model.requests


async def test_scorers_of_one_name_do_not_hide_each_other(shop, project):
    shop.script("20")
    project.write({"a.py": "score = status = lambda *_: False", "b.py": "score = lambda *_: True"})
    scorers = [f"{project.folder}/{ref}" for ref in ("a.py:score", "b.py:score", "a.py:status")]
    [result] = (await evaluate(project, "triage", [{"params": {"id": "A"}}], scorers=scorers))["results"]
    assert result["scores"] == {"status": True} | dict(zip(scorers, (False, True, False), strict=True))


@pytest.mark.parametrize(
    "edit", [{"tools/helper.py": "LIMIT = 2"}, {"hames.toml": '[models.default]\nmodel = "another"'}]
)
async def test_an_interrupted_eval_starts_over_if_its_code_or_model_changed(shop, project, edit):
    model, cases = shop.script(lambda _: "1"), [{"params": {"id": "A"}}] * 2
    with pytest.raises(ExceptionGroup):
        await evaluate(project, "triage", cases, lambda *_: 1 / 0)
    project.write(edit)
    await project.restart()
    await evaluate(project, "triage", cases)
    assert len(model.requests) == 3


async def test_only_calls_that_were_made_count(shop, project):
    shop.script(call("refnud", amount="5"), call("refund", sum="5"), call("find_order", id="A"), "Done.")
    case = {"message": "Refund", "answers": [{"tool": "find_order", "error": "it is down"}], "tool_calls": ["refund"]}
    [result] = (await evaluate(project, "support", [case | {"expect": "calls | length == 1"}]))["results"]
    assert result["reasons"] == ['expected the call {"tool":"refund"}, which was refused with bad_arguments']


async def test_each_turn_remembers_the_others_and_has_its_own_expectations(shop, project):
    model = shop.script(call("find_order", id="A17"), "It shipped.", call("refund", amount="5"), "Refunded.", "Bye.")
    turns = [
        {
            "message": "Where is A17?",
            "tool_calls": ["find_order"],
            "answers": [{"tool": "find_order", "output": "Oslo"}],
        },
        {"message": "Refund it", "tool_calls": ["find_order"], "expected": "Refunded."},
        "Thanks",
    ]
    case = {"history": [{"role": "user", "content": "Hi"}], "turns": turns, "tool_calls": ["find_order", "refund"]}
    [result] = (await evaluate(project, "support", [case | {"expected": "Bye."}]))["results"]
    assert result["reasons"] == ['turn 2: expected the call {"tool":"find_order"}; it called ["refund"]']
    said = [message["content"] for message in model.requests[-1].messages[1:] if message["content"]]
    assert said == ["Hi", "Where is A17?", "Oslo", "It shipped.", "Refund it", "null", "Refunded.", "Thanks"]
    runs = [await project.settle(run) for run in result["turns"]]
    assert result["tokens"] == sum(run["usage"]["input_tokens"] + run["usage"]["output_tokens"] for run in runs)
    assert [(await shop.replay(run)).difference for run in runs] == [None] * 3 and shop.found == shop.paid == []


async def test_a_turn_answers_the_agents_question_also_when_the_eval_is_resumed(shop, project, monkeypatch):
    project.write(
        {"agents/asker.yaml": "agent: {name: asker, instructions: Ask., tools: [find_order], builtins: [ask_user]}"}
    )
    model = shop.script(call("ask_user", question="Which?"), call("find_order", id="A17"), "In Oslo.", "Bye.")
    turns = [
        {
            "message": "Where is it?",
            "status": "waiting",
            "expect": "run.waits[0].message == 'Which?'",
            "tool_calls": [],
        },
        {"message": "A17", "answers": [{"tool": "find_order", "output": "Oslo"}], "expected": "In Oslo."},
        {"message": "Thanks", "tool_calls": []},
    ]
    with monkeypatch.context() as patch, pytest.raises(ExceptionGroup):
        patch.setattr("hames.runs.evaluation.score", None)
        await evaluate(project, "asker", [{"turns": turns}])
    await project.restart()
    [result] = (await evaluate(project, "asker", [{"turns": turns}]))["results"]
    assert (result["reasons"], len(model.requests), shop.found) == ([], 4, [])
    assert result["turns"][0] == result["turns"][1] != result["turns"][2]


async def test_a_conversation_stops_at_a_turn_that_ends_the_wrong_way(shop, project):
    model = shop.script(call("refund", amount="500"))
    [result] = (await evaluate(project, "support", [{"turns": ["Refund", "Thanks"]}], effects=True))["results"]
    assert result["reasons"] == ["turn 1: its status is waiting: approval at turn#1/tool#1"]
    assert (len(model.requests), (await project.record(result["run"])).status) == (1, "cancelled")


async def test_a_childs_tokens_count_for_its_case_and_not_for_the_charts(shop, project):
    @hames.workflow
    async def outer(ctx, depth: int):
        child = await (ctx.start("outer", {"depth": depth - 1}) if depth else ctx.start("triage", {"id": "A"}))
        return await child.result()

    project.objects.append(outer)
    shop.script("20")
    [result] = (await evaluate(project, "outer", [{"params": {"depth": 1}}], scorers=[lambda case, run: True]))[
        "results"
    ]
    assert result["passed"] and result["tokens"] > 0
    async with Served(project) as server:
        assert (await (await server.client()).ok("GET", "/v1/stats"))["total"]["runs"] == 0


async def test_an_interrupted_eval_starts_over_if_an_imported_module_changed(project):
    workflow = "import hames\nfrom . import _rules\n@hames.workflow\nasync def rule(ctx): return _rules.ANSWER"
    project.write({"workflows/rule.py": workflow, "workflows/_rules.py": "ANSWER = 1"})
    with pytest.raises(ExceptionGroup):
        await evaluate(project, "rule", [{"expected": 1}] * 2, lambda *_: 1 / 0)
    project.write({"workflows/_rules.py": "ANSWER = 22"})
    await project.restart()
    await evaluate(project, "rule", [{"expected": 1}] * 2)
    assert [each["done"] for each in await newest_evals((await project.engine()).store, "default", 5, None)] == [2, 1]


async def test_an_evals_calls_stay_out_of_a_tools_health(shop, project):
    shop.script("20")
    await evaluate(project, "triage", [{"params": {"id": "A"}}])
    assert shop.found == ["A"] and {tool["calls"] for tool in await (await project.runs()).tools()} == {0}
