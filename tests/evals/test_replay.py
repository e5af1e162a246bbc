import asyncio
import json

import pytest

import hames
from hames.errors import UsageError
from hames.evals.redaction import Redactor
from hames.evals.replay import describe_difference
from hames.evals.tuning import as_chats, longest
from hames.testing import ScriptedModel, replay

call = ScriptedModel.call
FILE = "workflows/triage.yaml"


@pytest.fixture
async def run(shop, project):
    shop.script("20")
    return await project.run("triage", {"id": "A17"})


async def test_a_replay_executes_nothing_and_leaves_the_journal_alone(shop, project, run):
    before = await project.events(run)
    result = await shop.replay(run)
    assert (result.difference, result.ending, result.output) == (None, None, "paid 20")
    assert (shop.found, shop.paid, len(project.models["default"].requests)) == (["A17"], ["20"], 1)
    assert await project.events(run) == before


@pytest.mark.parametrize(
    ("old", "new", "kind", "path", "shown"),
    [
        ("fair", "generous", "changed", "amount", "Name a [-fair-]{+generous+} refund"),
        ("{amount: ", "{sum: ", "changed", "pay", 'args.sum: {+"20"+}'),
        ("tasks:", "tasks:\n  - {name: more, type: llm, prompt_template: Hello}", "new", "more", "Hello"),
        ("{name: pay,", "{name: pay, condition: false,", "missing", "pay", "no longer made"),
        ("{{ amount }}", "{{ amount ~ order.sum }}", "missing", "pay", "the run fails"),
    ],
)
async def test_the_first_difference_is_shown(shop, run, old, new, kind, path, shown):
    await shop.edit(FILE, old, new)
    difference = (await shop.replay(run)).difference
    assert (difference.kind, difference.path) == (kind, path)
    assert shown in str(difference)
    assert shop.paid == ["20"]


async def test_another_output_is_reported_apart_from_the_requests(shop, run):
    await shop.edit(FILE, '"{{ pay }}"', '"{{ pay }} today"')
    result = await shop.replay(run)
    assert result.difference is None and result.ending.diff == ["output: paid 20{+ today+}"]


async def test_runs_that_wait_were_cancelled_or_were_retried_replay(shop, project):
    await shop.edit(FILE, "version:", "on_failure: notice, version:")
    await shop.edit(FILE, "tasks:", "tasks:\n  - {name: notice, type: tool, tool: find_order, args: {id: failed}}")
    shop.script(hames.ModelError("no"), "500")
    run = await project.run("triage", {"id": "A17"})
    for step, status in ((None, "failed"), (project.retry, "waiting"), (project.cancel, "cancelled")):
        run = await step(run) if step else run
        result = await shop.replay(run)
        assert (run["status"], result.difference, result.ending) == (status, None, None)


async def test_a_step_that_a_failure_beside_it_stopped_is_no_difference(shop, project):
    @hames.workflow
    async def race(ctx):
        async def fail():
            raise hames.ToolError("no")

        await ctx.gather(ctx.step("slow", asyncio.Event().wait, effect="read"), ctx.step("bad", fail, effect="read"))

    project.objects.append(race)
    result = await shop.replay(await project.run("race"))
    assert (result.difference, result.status) == (None, "failed")


async def test_a_later_turn_of_a_conversation_replays_from_its_file_elsewhere(shop, project, tmp_path):
    shop.script(call("find_order", id="A17"), "It has shipped.", call("refund", amount="5"), "Done.")
    first = await shop.recording(await project.run("support", message="Where is A17?", thread="t"))
    recording = await shop.recording(await project.run("support", message="退款 please", thread="t"))
    file = tmp_path / "turn.json"
    file.write_text("\ufeff" + json.dumps(recording.to_json(), indent=1), newline="\r\n")
    assert replay(file, project.folder, include=project.objects, strict=True) == "Done."
    await shop.edit("agents/support.yaml", "orders.", "parcels.")
    with pytest.raises(AssertionError, match=r"\[-orders-\]\{\+parcels\+\}"):
        replay(file, project.folder, include=project.objects)

    [chat] = longest([*as_chats(first), *as_chats(recording)])
    assert [message["role"] for message in chat["messages"]][-4:] == ["user", "assistant", "tool", "assistant"]
    assert json.loads(chat["messages"][-3]["tool_calls"][0]["function"]["arguments"]) == {"amount": "5"}
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["find_order", "refund"]


async def test_a_redacted_run_holds_none_of_it_and_still_replays(shop, project, tmp_path):
    shop.script("20")
    number = "171717171717"  # too long to turn up in a time or a hash
    run = await project.run("triage", {"id": f"A-{number}"}, caller=await project.caller("customer-9"))
    redacted = Redactor(["email", "user", "field:name", r"A-\d+"])(await shop.recording(run), "")
    (file := tmp_path / "run.json").write_text(text := json.dumps(redacted.to_json()))
    assert not [word for word in ("kim@", "Kim", number, "customer-9") if word in text]
    assert replay(file, project.folder, include=project.objects, strict=True) == "paid 20"


@pytest.mark.parametrize("text", ["", "[]", '{"hames_recording": 2}', "{" * 5000])
def test_a_file_that_is_no_recording_is_named(tmp_path, text):
    (file := tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match=r"run\.json is not a run"):
        replay(file, tmp_path)


def test_a_change_in_long_or_chinese_text_is_found():
    padding = "word " * 100_000
    [line] = describe_difference({"p": f"{padding}请退款{padding}"}, {"p": f"{padding}请付款{padding}"})
    assert "请[-退-]{+付+}款" in line and len(line) < 200


async def test_a_file_replays_where_the_projects_secrets_are_not_set(shop, project, tmp_path):
    project.write(
        {
            ".env": "API=http://127.0.0.1:9/v1\nAPI_KEY=key-123456\nSHOP=Acme Parcels\nPORT=25",
            "hames.toml": '[models.other]\nmodel = "any"\nbase_url = "${API}"\napi_key = "${API_KEY}"',
            "tools/ping.yaml": "{name: ping, endpoint: '${API}/ping', headers: {Authorization: 'Bearer ${API_KEY}'}}",
        }
    )
    shop.script("20")
    await shop.edit(FILE, "Be brief.", "Speak for ${SHOP}.")
    recording = await shop.recording(await project.run("triage", {"id": "A17"}))
    (file := tmp_path / "run.json").write_text(json.dumps(recording.to_json()))
    (project.folder / ".env").unlink()
    assert replay(file, project.folder, include=project.objects, strict=True) == "paid 20"
    project.write({"hames.toml": '[smtp]\nport = "${PORT}"'})
    with pytest.raises(UsageError, match=r"smtp.port: \$\{PORT\} is not set"):
        replay(file, project.folder, include=project.objects)
