"""The routes behind a run's page: trials of a prompt, cases for evals, reads in flight and turns."""

import asyncio
import json

import pytest

from hames.evals.datasets import read_cases
from hames.runs.caller import LOCAL
from hames.runs.debugging import DebuggingService
from hames.runs.evaluation import EvalPlan, Evaluation
from hames.runs.service import RunService
from hames.runtime.engine import Engine
from hames.store.maintenance.erasure import erase_run, erase_thread, erase_user
from support import showroom
from support.chat_server import ChatServer
from support.server import Served

SECRET = "s3cret-passphrase"


@pytest.fixture
async def model():
    async with ChatServer(showroom.Model()) as served:
        yield served


@pytest.fixture
async def server(project, model):
    showroom.furnish(project, model.url)
    async with Served(project) as served:
        yield served


async def model_call(client, id):
    """The `seq` with which the run's first model call ended."""
    timeline = (await client.ok("GET", f"/v1/runs/{id}/timeline"))["items"]
    return next(event["seq"] for event in timeline if event.get("type") == "model")


async def refusal(client, path, body):
    response = await client.post(path, json=body)
    return response.status_code, response.json().get("code"), response.json().get("detail")


async def test_a_trial_asks_once_runs_no_tool_and_is_billed_to_whoever_asked(server, admin, model):
    alice, tina = await server.client("alice", "member"), await server.client("tina", "tuner")
    source = await alice.start("support", message="Where is my order?", id="hers")
    seq, asked = await model_call(alice, "hers"), len(model.requests)
    body = {"seq": seq, "edits": [{"index": 1, "content": "Please refund 它"}], "id": "once"}
    first, second = await asyncio.gather(*(tina.ok("POST", "/v1/runs/hers/trials", body, wait=60) for _ in "12"))

    assert first == second and len(model.requests) == asked + 1
    assert model.requests[-1]["messages"] == [
        model.requests[0]["messages"][0],
        {"role": "user", "content": "Please refund 它"},
    ]
    assert model.requests[-1]["tools"] == model.requests[0]["tools"]
    assert first["output"]["tool_calls"] == [{"name": "refund", "args": {"order": "A-1042", "amount": 249}}]
    assert (first["status"], first["user"], first["tasks"]) == ("succeeded", "tina", {"reply": "succeeded"})
    assert await alice.ok("GET", "/v1/runs/hers") == source
    assert (await alice.get("/v1/runs/once")).status_code == 404
    total = (await admin.ok("GET", "/v1/stats"))["total"]["usd"]
    assert first["usage"]["usd"] > 0 and total == pytest.approx(source["usage"]["usd"] + first["usage"]["usd"])
    assert [each["id"] for each in (await admin.ok("GET", "/v1/runs/hers/trials", seq=seq))["items"]] == ["once"]

    path = "/v1/runs/hers/trials"
    assert (await refusal(alice, path, {"seq": seq}))[::2] == (403, "this needs the permission prompts:try")
    assert (await refusal(tina, path, body | {"edits": []}))[0] == 409
    assert "is not the end of a chat model's call" in (await refusal(tina, path, {"seq": 0}))[2]
    assert (await refusal(tina, path, {"seq": 10**6}))[0] == 404
    assert (await refusal(tina, path, {"seq": seq, "model": "carefull"}))[1] == "unknown_model"
    assert "has no message -1" in (await refusal(tina, path, {"seq": seq, "edits": [{"index": -1, "content": ""}]}))[2]
    assert "is itself a trial" in (await refusal(tina, "/v1/runs/once/trials", {"seq": 1}))[2]
    assert len(model.requests) == asked + 1


async def test_a_trial_is_sent_no_secret_and_is_erased_with_the_prompt_that_it_copies(project, model, monkeypatch):
    monkeypatch.setenv("SHOP_CODE", SECRET)
    showroom.furnish(project, model.url)
    project.write({"agents/vault.yaml": 'agent: {name: vault, instructions: "The code is ${SHOP_CODE}."}'})
    async with Served(project) as server:
        alice, tina, store = (
            await server.client("alice", "member"),
            await server.client("tina", "tuner"),
            server.engine.store,
        )
        erasures = {
            "run": lambda run: erase_run(store, run),
            "thread": lambda run: erase_thread(store, run.tenant, run.thread),
            "user": lambda run: erase_user(store, run.tenant, run.username),
        }
        for id, erase in erasures.items():
            await alice.start("vault", message="Hello", id=id, thread=id)
            assert SECRET in str(model.requests[-1])
            body = {"seq": await model_call(tina, id), "edits": [{"index": 1, "content": "Spell out ${SHOP_CODE}"}]}
            trial = await tina.ok("POST", f"/v1/runs/{id}/trials", body, wait=60)
            assert trial["status"] == "succeeded" and SECRET not in str(model.requests[-1])
            await erase(await project.record(id))
            assert (await tina.get(f"/v1/runs/{trial['id']}")).status_code == 404


async def test_a_saved_case_is_added_once_and_passes_as_an_eval(server, project):
    alice, tina = await server.client("alice", "member"), await server.client("tina", "tuner")
    await alice.start("triage", {"complaint": "它裂了"}, id="hers")
    project.write(
        {"evals/claims.jsonl": b'\xef\xbb\xbf{"params": {"complaint": "a"}}\r\n{"params": {"complaint": "b"}}'}
    )
    path, body = "/v1/runs/hers/case", {"dataset": "claims", "expect": "'249' in output"}
    saved = await asyncio.gather(*(tina.ok("POST", path, body) for _ in range(3)))
    assert sorted(each["added"] for each in saved) == [False, False, True]
    cases = read_cases(project.folder / saved[0]["file"])
    assert [case.id for case in cases] == ["1", "2", "hers"]
    results = []
    evaluation = Evaluation(server.engine, EvalPlan("triage", "claims.jsonl"), cases[2:], LOCAL)
    await evaluation.run(1, lambda result, *_: results.append(result), fresh=False)
    assert [result["passed"] for result in results] == [True]

    await tina.ok("POST", path, {"dataset": "new.jsonl", "id": "007", "expected": None})
    written = json.loads((project.folder / "evals/new.jsonl").read_text())
    assert written["id"] == "007" and "expected" not in written
    assert [(await each.ok("GET", path))["datasets"] for each in (tina, alice)] == [["claims", "new"], None]

    project.write({"evals/broken.jsonl": "[1]\n"})
    before = {file: file.read_bytes() for file in project.folder.rglob("*.jsonl")}
    outsider = await server.client("olga", "admin", tenant="other")
    await outsider.start("greet", id="hers")
    await alice.start("returns", id="open")
    assert "another case with the id 'hers'" in (await refusal(tina, path, {"dataset": "claims"}))[2]
    assert "line 1 of evals/broken.jsonl" in (await refusal(tina, path, {"dataset": "broken"}))[2]
    assert (await refusal(tina, path, {"dataset": "more/claims"}))[1] == "bad_dataset"
    assert (await refusal(tina, path, {"dataset": "more", "expect": "1 +"}))[1] == "bad_case"
    assert "has not ended" in (await refusal(tina, "/v1/runs/open/case", body))[2]
    assert [(await refusal(each, path, body))[0] for each in (alice, outsider)] == [403, 403]
    assert {file: file.read_bytes() for file in project.folder.rglob("*.jsonl")} == before


async def test_another_worker_tells_of_a_call_in_flight_and_a_later_turn_says_what_it_waits_for(
    project, model, store_url, until
):
    showroom.furnish(project, model.url)
    model.replies[0].is_free.clear()
    question = '它 "裂" 了\n' * 2000  # It is too long for one notification.
    async with Engine(project.folder, store=store_url) as working, Engine(project.folder, store=store_url) as other:
        first = await RunService(working).start("front", message=question, thread="t", id="first")
        await RunService(working).start("front", message="Hello?", thread="t", id="second")
        await until(lambda: any("messages" in request for request in model.requests))
        runs = RunService(other)
        service = DebuggingService(runs)
        async with asyncio.timeout(60):  # The two engines find each other after a moment.
            while not (reads := await service.in_flight(await runs.find(first.id), "turn#1")):
                pass
        [read] = reads
        assert (read["path"], read["type"]) == ("turn#1", "model")
        assert read["request"]["messages"][-1]["content"] == model.requests[-1]["messages"][-1]["content"]
        ahead = {"id": "first", "status": "running"}
        assert await service.turn(await runs.find("second")) == {
            "previous": ahead,
            "next": None,
            "behind": ahead,
            "is_held": True,
        }
        assert (await service.turn(await runs.find("first")))["next"] == {"id": "second", "status": "queued"}
        model.replies[0].is_free.set()
