"""Edited approvals, questions and workspace files, through each front door."""

import json

import aiohttp
import pytest

import hames
from hames.testing import ScriptedModel

call = ScriptedModel.call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @hames.tool(effect="once", approval=True, key="{{ args.amount }}", bind={"payer": "{{ run.user }}"})
    def pay(amount: int, payer: str) -> str:
        paid.append((amount, payer))
        return "paid"

    return pay


def echo(request):
    return request.prompt


async def test_an_approver_changes_the_arguments_and_the_model_is_told(sessions, pay, paid):
    @hames.before_tool("pay")
    def cap(call):
        return call.args | {"amount": min(call.args["amount"], 1000)}

    model = ScriptedModel(call("pay", amount=500), echo, call("pay", amount=600), echo)
    bob = (await sessions(hames.Agent("support", model=model, tools=[pay]), cap))("bob", ["admin"])
    run = await bob.start("support", message="Pay")
    [wait] = (await run.settled())["waits"]
    for bad in ({"amount": "fifty"}, {}):
        with pytest.raises(hames.UsageError, match=r"bad arguments for pay.*amount"):
            await run.approve(args=bad)
    await run.approve(args=wait["args"] | {"amount": 50, "payer": "eve"}, comment="Half is enough. 谢谢")
    told = 'bob approved this call, and changed its arguments to {"amount": 50}, and said: Half is enough. 谢谢'
    assert (await run.result()).replace(":50", ": 50") == f"[{told}]\npaid" and paid == [(50, "bob")]
    events = [event async for event in run.events()]
    asked, sent = (
        next(event.data for event in events if event.kind == kind) for kind in ("wait.opened", "step.intent")
    )
    assert (asked["request"]["args"]["amount"], sent["request"]["args"]["amount"]) == (500, 50)

    again = await bob.start("support", message="Pay")
    await again.settled()
    await again.approve(args={"amount": 50})  # The key comes from the new arguments, so this is the same effect.
    assert "paid" in await again.result() and paid == [(50, "bob")]


async def test_hooks_may_refuse_changed_arguments(sessions, pay, paid):
    @hames.before_tool("pay")
    def cap(call):
        if call.args["amount"] > 1000:
            raise hames.ToolError("over the cap")

    agent = hames.Agent("support", model=ScriptedModel(call("pay", amount=5), echo), tools=[pay])
    run = await (await sessions(agent, cap))("bob", ["admin"]).start("support", message="Pay")
    await run.settled()
    await run.approve(args={"amount": 5000})
    assert "over the cap" in await run.result() and paid == []


async def test_a_task_of_a_file_takes_changed_arguments_but_other_approvals_do_not(project, sessions):
    project.write(
        {
            "workflows/flow.yaml": """
        dag: {name: flow, output: "{{ b }}"}
        tasks:
          - {name: a, type: value, value: 1, approval: true}
          - {name: b, type: tool, tool: double, args: {n: "{{ a }}"}, approval: true}
    """
        }
    )
    run = await (await sessions(hames.tool(lambda n: 2 * n, name="double", effect="read")))("bob", ["admin"]).start(
        "flow"
    )
    await run.settled()
    with pytest.raises(hames.UsageError, match="only a tool call's arguments"):
        await run.approve(args={"value": 2})
    await run.approve()
    await run.settled()
    await run.approve(args={"n": 4})
    assert await run.result() == 8


@pytest.fixture
def asker():
    questions = call("ask_user", question="Which order?"), call("ask_user", question="Why?")
    return hames.Agent("support", model=ScriptedModel(*questions, echo), builtins=["ask_user"])


async def test_a_question_parks_the_turn_until_its_user_answers(sessions, asker):
    acting_as = await sessions(asker)
    run = await acting_as("bob", ["customer"]).start("support", message="Refund")
    [wait] = (await run.settled())["waits"]
    assert (wait["kind"], wait["message"]) == ("question", "Which order?")
    with pytest.raises(hames.UsageError, match=r"no run|runs:manage"):
        await (await acting_as("eve", ["reader"]).find(run.id)).answer("Mine")
    with pytest.raises(hames.UsageError, match="not empty"):
        await run.answer(" ")
    await run.answer("A17")
    await run.settled()
    await run.answer("Broken 坏了")
    assert await run.result() == "Broken 坏了"
    with pytest.raises(hames.UsageError, match="no open question"):
        await run.answer("Again")


async def test_the_threads_next_message_answers_it_once(sessions, asker):
    acting_as = await sessions(asker)
    bob = acting_as("bob", ["customer"])

    async def say(message, id):
        run = await bob.start("support", message=message, thread="t", id=id)
        return await run.settled()

    for _ in range(2):
        assert (await say("Refund", "one"))["waits"][0]["message"] == "Which order?"
    with pytest.raises(hames.UsageError):
        await acting_as("eve", ["customer"]).start("support", message="Mine", thread="t")
    for _ in range(2):
        assert (await say("A17", "two"))["waits"][0]["message"] == "Why?"
    for _ in range(2):
        run = await say("Broken", "three")
        assert (run["id"], run["output"]) == ("one", "Broken")
    said = [(each["index"], each["role"][0], each["content"]) for each in await bob.thread("t").messages()]
    assert said == list(
        zip(range(6), "uauaua", ["Refund", "Which order?", "A17", "Why?", "Broken", "Broken"], strict=True)
    )
    assert (await say("Thanks", "four"))["id"] == "four"


async def test_a_chat_client_gets_the_question_as_a_reply(open_runtime, serving, asker):
    async with open_runtime(include=[asker]) as runtime, serving(runtime) as url:
        key = await runtime._engine.store.keys.create("default", "app", ["admin"])
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}", "Hames-Thread": "t"}) as http:
            replies = []
            for text in ("Refund", "A17", "Broken"):
                body = {"model": "support", "messages": [{"role": "user", "content": text}]}
                async with http.post(f"{url}/v1/chat/completions", json=body) as reply:
                    replies.append((await reply.json())["choices"][0]["message"]["content"])
    assert replies == ["Which order?", "Why?", "Broken"]


async def test_users_put_files_in_and_take_them_out(sessions):
    edit = call("edit_file", path="in/数据 1%.csv", old_text="1", new_text="2")
    model = ScriptedModel(edit, call("ask_user", question="More?"), call("list_files"), echo)
    acting_as = await sessions(hames.Agent("support", model=model, builtins=["files", "ask_user"]))
    bob = acting_as("bob", ["customer"])
    thread, large = bob.thread("a/b"), bytes(range(256)) * 20_000
    await thread.write_file("in/数据 1%.csv", "1")
    await thread.write_file("gone", "x")
    run = await bob.start("support", message="Go", thread="a/b")
    await run.settled()
    await thread.write_file("late.bin", large)
    await thread.delete_file("gone")
    assert await thread.read_file("late.bin") == large
    await run.answer("Here")
    assert (
        [file["path"] for file in json.loads(await run.result())]
        == list(await thread.files())
        == ["in/数据 1%.csv", "late.bin"]
    )
    assert await thread.read_file("in/数据 1%.csv") == b"2"
    assert (await run.read_file((await run.files())["late.bin"])).data == large

    eves = acting_as("eve", ["customer"]).thread("a/b")
    refused = [eves.files(), eves.read_file("late.bin"), eves.write_file("x", ""), thread.read_file("gone")]
    refused += [thread.write_file("../x", ""), thread.write_file("in", "")]
    refused += [acting_as("ann", ["reader"]).thread("a/b").delete_file("late.bin")]
    codes = []
    for request in refused:
        with pytest.raises(hames.UsageError) as refusal:
            await request
        codes.append(refusal.value.code)
    # A key that acts for someone sees only their own, whatever roles it lends.
    assert codes[:-1] == ["not_found"] * 4 + ["bad_path"] * 2 and codes[-1] in ("forbidden", "not_found")
    await thread.delete()
    assert await thread.files() == {}


AGENT = """
    import hames
    from hames.testing import ScriptedModel

    @hames.tool(effect="once", approval=True)
    def pay(amount: int) -> int:
        return amount

    def reply(request):
        call, done = ScriptedModel.call, sum(message["role"] == "tool" for message in request.messages)
        report = call("write_file", path="out/report.txt", content=request.prompt)
        payments = [] if "chat" in request.messages[0]["content"] else [call("pay", amount=500)]
        plan = [call("ask_user", question="How much?"), *payments, report]
        return plan[done] if done < len(plan) else "Done."

    support = hames.Agent("support", model=ScriptedModel(reply), tools=[pay], builtins=["ask_user", "files"])
"""


def test_the_command_line(project):
    project.write({"agents/support.py": AGENT, "data.csv": "1,2"})
    project.cli("files", "put", "data.csv", "--thread", "t", "--to", "in", check=True)
    assert "hames answer r TEXT" in project.cli("run", "support", "Pay", "--id", "r", "--thread", "t").stderr
    assert "needs approval" in project.cli("answer", "r", "500").stderr
    assert project.cli("approve", "r", "--args", '{"amount": 50}').stdout == "Done.\n"
    project.cli("files", "get", "--run", "r", "--out", "got", check=True)
    assert (project.folder / "got/out/report.txt").read_text().endswith("]\n50")
    project.write({"got/in/data.csv": "mine"})
    assert "exists and differs" in project.cli("files", "get", "--thread", "t", "--out", "got").stderr


def test_in_a_chat_the_next_line_answers(project):
    project.write({"agents/support.py": AGENT})
    done = project.cli("chat", "support", input="Let us chat\nFifty\n")
    assert (done.stdout, done.returncode) == ("How much?\nDone.\n", 0)


@pytest.mark.heavy
def test_an_eval_gives_the_recorded_answer_and_works_on_files_of_its_own(project):
    project.write({"agents/support.py": AGENT})
    project.cli("run", "support", "Let us chat", "--id", "r")
    project.cli("answer", "r", "Fifty", check=True)
    project.cli("export", "r", "--format", "dataset", "--to", "cases.jsonl", check=True)
    project.cli("eval", "support", "cases.jsonl", check=True)
    [case] = [run for run in project.cli("list", "--json").json if run["id"] != "r"]
    project.cli("files", "get", "--run", case["id"], check=True)
    assert (project.folder / "workspace/out/report.txt").read_text() == "Fifty"
