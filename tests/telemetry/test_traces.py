import asyncio
import hashlib
import json
import random

import pytest

import hames
from hames.definitions.settings import TelemetrySettings
from hames.errors import ModelError, NotFound
from hames.telemetry import metrics, observer
from hames.telemetry.traces import Verdict
from hames.testing import ScriptedModel
from hames.tools.contract import span_id
from support.watched import Receiver, furnish


@pytest.fixture
def traced(project, model, receiver):
    def configure(settings="sample_rate = 1", url=receiver.url):
        furnish(project, model, f'[telemetry]\notlp_endpoint = "{url}"\n{settings}')

    return configure


def assert_one_tree(spans):
    ids = [span.id for span in spans]
    assert len(set(ids)) == len(ids) and len({span.trace for span in spans}) == 1
    assert [span.parent for span in spans if span.parent not in ids] == [""]


async def test_a_model_span_has_tokens_and_a_stop_reason_and_no_prompt(project, traced, receiver, flush):
    traced('sample_rate = 1\notlp_headers = { X-Team = "ours" }')
    await project.run("judge", {"text": "a vague secret " * 300})
    await flush()
    assert_one_tree(receiver.spans)
    [chat], [task], [run] = map(receiver.named, ("chat small", "task rate", "invoke_workflow judge"))
    assert (chat.parent, task.parent, chat.events) == (task.id, run.id, ["attempt", "attempt"])
    assert (chat.attributes["gen_ai.usage.input_tokens"], chat.attributes["gen_ai.usage.output_tokens"]) == (20, 10)
    assert chat.attributes["gen_ai.response.finish_reasons"] == ["stop"]
    assert (task.attributes["hames.state"], task.attributes["hames.retries"]) == ("succeeded", 1)
    assert "secret" not in str(receiver.spans) and receiver.headers[0]["X-Team"] == "ours"


async def test_prompts_and_arguments_go_out_on_request(project, traced, receiver, flush):
    traced("sample_rate = 1\nexport_prompts = true")
    await project.run("judge", {"text": "咖啡"})
    await project.run("order", {"order": "lost"})
    await project.run("clerk", message="Hello")
    await flush()
    judging, _, answering = (
        json.loads(each.attributes["gen_ai.input.messages"]) for each in receiver.named("chat small")
    )
    assert "Rate 咖啡" in judging[-1]["parts"][0]["content"]
    assert answering[-1]["parts"][0]["type"] == "tool_call_response" and receiver.named("invoke_agent clerk")
    [look] = receiver.named("execute_tool look")
    assert look.attributes["gen_ai.tool.call.arguments"] == '{"order": "lost"}' and "Mr Private" in look.error


async def test_a_run_is_one_trace_across_a_restart_with_the_ids_that_tools_got(project, traced, receiver, flush):
    traced("sample_rate = 0")
    run = await project.run("order", {"order": "dropped"})
    await project.restart()
    await project.resolve(run, "done", "paid")
    await flush()
    assert_one_tree(receiver.spans)
    [look], [pay] = map(receiver.named, ("execute_tool look", "execute_tool pay"))
    uid = (await project.record(run)).uid
    assert (pay.trace, pay.id, pay.events) == (uid, span_id(uid, pay.attributes["hames.path"]), ["wait.in_doubt"])
    assert look.attributes["hames.tool.input_hash"] == hashlib.sha256(b'{"order":"dropped"}').hexdigest()
    assert (look.attributes["hames.tool.status"], look.attributes["hames.tool.output_valid"]) == ("ok", True)


async def test_a_retried_run_adds_to_its_trace_and_repeats_no_span(project, traced, receiver, flush):
    traced("sample_rate = 0")
    await project.retry(await project.run("order", {"order": "lost"}))
    await flush()
    assert_one_tree(receiver.spans)
    assert [span.attributes["hames.retries"] for span in receiver.named("invoke_workflow order")] == [0, 1]
    assert [span.error for span in receiver.named("execute_tool look")] == ["tool_failed"] * 2
    assert "Private" not in str(receiver.spans)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("sample_rate = 0", {"lost", "forbidden"}),
        ("sample_rate = 0\ntool_sample_rates = { pay = 1 }", {"lost", "forbidden", "bought"}),
        ("sample_rate = 1\ntool_sample_rates = { look = 0 }", {"lost", "forbidden", "fine"}),
    ],
)
async def test_sampling_goes_by_the_outcome_and_the_tools(project, traced, receiver, flush, settings, kept):
    traced(settings)
    for name, word in (("order", "lost"), ("order", "bought"), ("judge", "forbidden"), ("judge", "fine")):
        await project.run(name, {"order": word, "text": word}, id=word)
    await flush()
    assert {span.attributes["hames.run.id"] for span in receiver.spans if not span.parent} == kept


async def test_a_content_filter_keeps_the_trace_although_a_fallback_answered(project, traced, receiver, flush):
    traced("sample_rate = 0")
    filtered = ModelError("withheld", code="content_filter")
    project.models["default"] = ScriptedModel(filtered, fallback=ScriptedModel({"stars": 1}))
    assert (await project.run("judge", {"text": "a"}))["status"] == "succeeded"
    await flush()
    assert receiver.named("chat scripted")[0].attributes["hames.model.content_filtered"]


async def test_a_worker_whose_clock_is_behind_loses_no_span(project, traced, receiver, flush):
    def set_the_clock_back(_):
        project.clock._offset_s -= 5
        return {"stars": 1}

    traced()
    project.models["default"] = ScriptedModel(set_the_clock_back)
    await project.run("judge", {"text": "a"})
    await flush()
    assert [span.name for span in receiver.spans] == ["chat scripted", "task rate", "invoke_workflow judge"]


async def test_a_fork_has_no_spans_of_what_it_inherited(project, traced, receiver, flush):
    traced()
    source = await project.record(await project.run("order", {"order": "a"}))
    forked = await (await project.runs()).fork(source.id, {"at": "charge", "redo_effects": True})
    await project.settle(forked.id)
    await flush()
    spans = [span for span in receiver.spans if span.trace == forked.uid]
    assert [span.name for span in spans] == ["execute_tool pay", "task charge", "invoke_workflow order"]
    assert_one_tree(spans)


def test_one_success_in_twenty_is_kept_by_default():
    chance, verdict = random.Random(1), Verdict(TelemetrySettings())
    assert 900 < sum(verdict.keeps(f"{chance.getrandbits(128):032x}") for _ in range(20_000)) < 1100


async def test_runs_go_on_while_the_receiver_hangs_and_refuses(project, traced, receiver, flush):
    traced()
    receiver.open.clear()
    await project.run("order", {"order": "first"})
    telemetry = (await project.engine()).telemetry
    await telemetry.catch_up()
    await receiver.asked.wait()
    assert (await project.run("order", {"order": "second"}))["status"] == "succeeded"
    receiver.statuses = [400, 503]
    receiver.open.set()
    await flush()
    assert await telemetry.tally.totals(metrics.DROPPED) == {("traces",): [1]}
    assert len(receiver.named("invoke_workflow order")) == 1


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_run_that_cannot_be_read_costs_only_its_own_trace(
    project, traced, receiver, flush, monkeypatch, restarted
):
    monkeypatch.setattr(observer, "GATHER_FOR_S", 3600)  # so that the three share a batch
    traced()
    ids = ("before", "broken", "after")
    runs = [await project.run("order", {"order": "dropped" if restarted else "a"}, id=id) for id in ids]
    if restarted:  # then the journal is also read to decide whether the trace is kept
        await project.restart()
        for run in runs:
            await project.resolve(run, "done", "paid")
    engine, broken = await project.engine(), await project.record(runs[1])
    read = engine.store.journals.read

    async def read_all_but_one(uid, *args, **options):
        if uid == broken.uid:
            raise NotFound("it is gone")
        return await read(uid, *args, **options)

    monkeypatch.setattr(engine.store.journals, "read", read_all_but_one)
    await flush()
    assert [span.attributes["hames.run.id"] for span in receiver.spans if not span.parent] == ["before", "after"]
    assert await engine.telemetry.tally.totals(metrics.DROPPED) == {("traces",): [1]}


@pytest.mark.heavy
async def test_hames_run_exports_before_it_exits_and_succeeds_with_the_receiver_down(project, traced):
    async with Receiver() as receiver:
        traced(url=receiver.url + "/v1/traces")
        await asyncio.to_thread(project.cli, "run", "order", "-p", "order=a")
        assert len(receiver.named("execute_tool pay")) == 1
    done = await asyncio.to_thread(project.cli, "run", "order", "-p", "order=a", "--json")
    assert (done.returncode, done.json["status"]) == (0, "succeeded")
    assert "traces are dropped" in done.stderr and "Traceback" not in done.stderr


async def test_a_runtime_exports_its_python_workflows(project, traced, receiver):
    @hames.workflow
    async def greet(ctx):
        return await ctx.llm("Hello")

    traced()
    async with hames.Runtime(project.folder, include=[greet], models={"default": ScriptedModel("Hi")}) as runtime:
        await (await runtime.start(greet)).result()
    assert [span.name for span in receiver.spans] == ["chat scripted", "invoke_workflow greet"]
