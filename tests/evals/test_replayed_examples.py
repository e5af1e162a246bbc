"""Each shipped example is recorded with its servers up, and replayed from its file with no network at all."""

import io
import json
import runpy
import socket
import wave

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import hames
from hames.cli.examples import examples, find_example
from hames.journal.values import File
from hames.runs.recordings import recording_of
from hames.testing import ScriptedModel, replay
from support import researcher as research

call = ScriptedModel.call


async def sales_report(project):
    project.models["default"] = ScriptedModel(
        {"period": "last week", "recipient": "ops@example.com"}, {"text": "Fine."}
    )
    return await project.run("sales_report", {"request": "Send last week's sales to ops@example.com."})


async def competitor_monitor(project):
    project.models["default"] = ScriptedModel(lambda _: {"tone": "negative"})
    app = web.Application()
    app.router.add_static("/", project.folder / "pages")
    async with TestServer(app) as site:
        return await project.run(
            "monitor", {"pages": [str(site.make_url(f"/{name}.html")) for name in ("alpha", "beta", "gone")]}
        )


async def refund_support(project):
    replies = call("find_order", order_id="A18"), call("refund", order_id="A18", amount=450), "Refunded"
    project.models["default"] = ScriptedModel(*replies)
    caller = await project.caller("customer-1", ["customer"])
    return await project.approve(await project.run("support", message="Refund A18", caller=caller))


async def supplier_contracts(project):
    check, review, sign = (call(tool, supplier="haulier") for tool in ("check_papers", "review_terms", "sign_contract"))
    project.models["default"] = ScriptedModel(check, "The insurance is missing.", review, sign, "Signed.")
    run = await project.run("contracts", {"supplier": "haulier"})
    project.clock.advance("4d")
    await project.settle(run)
    return await project.approve(await project.signal(run, "papers", {"insurance": "policy 4471"}))


async def parts_desk(project):
    with wave.open(speech := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))

    async def answer(request):
        if request.path.endswith("speech"):
            return web.Response(body=speech.getvalue())
        message = {"role": "assistant", "content": "BX-4417"}
        return web.json_response({"text": "Where is it?", "choices": [{"message": message, "finish_reason": "stop"}]})

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/{path:.*}", answer)
    async with TestServer(app) as server:
        project.write({"hames.toml": f'[models.default]\nmodel = "any"\nbase_url = "{server.make_url("/v1")}"\n'})
        samples = {"photo": ("label.jpg", "image/jpeg"), "question": ("question.m4a", "audio/mp4")}
        files = {key: File((project.folder / "samples" / each[0]).read_bytes(), *each) for key, each in samples.items()}
        return await project.run("parts_desk", files)


async def web_support(project):
    app = runpy.run_path(str(project.folder / "app.py"))
    models = {"default": ScriptedModel(call("my_orders"), call("refund", order="A17"), "Refunded")}
    async with hames.Runtime(project.folder, include=[app["support"]], models=models, deps=app["load_deps"]) as runtime:
        run = await runtime.acting_as("ana", ["customer"]).start("support", message="Refund my kettle")
        await run.settled()
        await run.approve()
        await run.result()
        return await run.show()


async def order_pipeline(project):
    id = await project.start("checkout", {"order": "A17", "customer": "kim", "item": "kettle", "country": "SE"})
    return await (await project.runs()).settled(id)


async def researcher(project):
    project.models["default"] = ScriptedModel(research.reply)
    return await project.run("researcher", message=research.QUESTION, thread="pumps")


async def handbook(project):
    answer = {"answer": "28 days.", "passage_id": "handbook/leave.md#1"}
    project.models["default"] = ScriptedModel(call("search_knowledge", query="paid leave"), answer)
    run = await project.run("handbook", message="How many days of paid leave do I get?")
    assert [(each["source"], each["verified"]) for each in run["citations"]] == [("leave.md", True)]
    return run


def agents_in_code(folder):
    app = folder / "app.py"
    return [runpy.run_path(str(app))["support"]] if app.exists() else []


# How each is run, and some words of one of its requests.
EXAMPLES = {
    "sales_report": (sales_report, "workflows/sales_report.toml", "Copy the time"),
    "competitor_monitor": (competitor_monitor, "workflows/monitor.yaml", "this company"),
    "refund_support": (refund_support, "agents/support.toml", "a shop's support"),
    "supplier_contracts": (supplier_contracts, "agents/contracts.toml", "You handle"),
    "researcher": (researcher, "agents/reader.toml", "with plain numbers"),
    "handbook": (handbook, "agents/handbook.toml", "nothing about"),
    "parts_desk": (parts_desk, "workflows/parts_desk.toml", "the part number"),
    "order_pipeline": (order_pipeline, "workflows/checkout.toml", "EUR"),
    "web_support": (web_support, "app.py", "Help the customer with"),
}


@pytest.mark.parametrize("name", examples())
async def test_it_replays_offline_and_one_changed_word_is_shown(project, name, tmp_path, monkeypatch):
    record, definition, words = EXAMPLES[name]
    word = words.split()[-1]
    find_example(name).copy_to(project.folder)
    run = await record(project)
    assert run["status"] == "succeeded", run["error"]
    recording = await recording_of(await project.engine(), await project.record(run))
    (file := tmp_path / "run.json").write_text(json.dumps(recording.to_json()))
    await project.restart()

    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
    find_example(name).copy_to(elsewhere := tmp_path / "elsewhere")
    assert replay(file, elsewhere, strict=True, include=agents_in_code(elsewhere)) == run["output"]
    (elsewhere / definition).write_text(
        (elsewhere / definition).read_text().replace(words, words.replace(word, "giraffe"))
    )
    with pytest.raises(AssertionError, match=rf"\[-{word}-\]\{{\+giraffe\+\}}"):
        replay(file, elsewhere, include=agents_in_code(elsewhere))
    assert connections == [] and not list(elsewhere.glob("outbox/*")) and not (elsewhere / "refunds.log").exists()
