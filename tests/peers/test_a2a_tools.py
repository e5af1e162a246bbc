"""A tool with `a2a`, calling another Hames and an agent on the SDK's own server."""

import asyncio
import contextlib
import json
import re

import aiohttp
import pytest
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import a2a_pb2 as a2a
from aiohttp import web
from starlette.applications import Starlette

import hames
from hames.testing import ScriptedModel
from support.peers import billing_files, free_port, replayed, serve
from support.project import TestProject
from support.server import Client, hames_process

CARD = "/.well-known/agent-card.json"
CALL = """
dag: {name: call, output: "{{ ask }}"}
tasks: [{name: ask, type: tool, tool: remote, args: "{{ params }}"}]
"""


def calling(project, url, api_key=None, **keys):
    tool = {"name": "remote", "a2a": url, "retries": 0} | keys
    if api_key:
        tool["headers"] = {"Authorization": f"Bearer {api_key}"} | keys.get("headers", {})
    project.write({"tools/remote.yaml": json.dumps(tool), "workflows/call.yaml": CALL})


@pytest.fixture(autouse=True)
def park_at_once(monkeypatch):
    monkeypatch.setattr("hames.tools.transports.a2a_tasks.QUICK_POLLS_S", (0.02,))


async def polled(project, run, is_reached=lambda run: run["status"] != "waiting"):
    """Move the clock from poll to poll."""
    async with asyncio.timeout(60):
        while not is_reached(run := await project.settle(run)):
            assert run["status"] == "waiting", run
            await asyncio.sleep(0.02)
            project.clock.advance(301)
    return run


def open_wait(run, kind):
    return next((wait for wait in run["waits"] if wait["kind"] == kind), None)


def says(text):
    return lambda run: any(text in wait.get("message", "") for wait in run["waits"])


async def result(project, params, **options):
    return await polled(project, await project.start("call", params, **options))


async def test_arguments_files_and_the_user_reach_a_workflow(project, billing):
    key = await billing.key("shop", "app")
    calling(project, f"{billing.url}/a2a/greet", key, headers={"Hames-User": "{{ run.user }}"})
    copier = {"name": "copier", "a2a": f"{billing.url}/a2a/copy{CARD}", "headers": {"Authorization": f"Bearer {key}"}}
    project.write({"tools/copy.yaml": json.dumps(copier)})
    run = await result(project, {"who": "世界", "times": 3}, caller=await project.caller("ann"))
    assert run["output"] == {"text": "Hello 世界", "times": 3, "by": "ann"} and type(run["output"]["times"]) is int
    refused = await result(project, {"times": 3})
    assert refused["error"]["code"] == "a2a_error" and "who" in refused["error"]["message"]
    runs = await project.runs()
    copied = await polled(project, (await runs.call_tool("copier", {"file": hames.File(b"\x00\x01", "a.bin")})).id)
    assert (copied["output"]["name"], await runs.download(copied["output"])) == ("a.bin", b"\x00\x01")


async def test_questions_come_to_the_inbox_and_the_run_replays_and_forks(project, billing):
    calling(project, f"{billing.url}/a2a/billing", await billing.key("shop", "member"))
    run = await polled(project, await project.start("call", {"message": "ask"}), says("remote asks: Which order?"))
    assert (await replayed(project, run)).difference is None
    await project.restart()
    runs = await project.runs()
    await runs.answer(run["id"], None, "another")
    await polled(project, run, says("Which one?"))
    await runs.answer(run["id"], None, "B2")
    assert (await polled(project, run))["output"] == "Done: B2"
    await billing.__aexit__()
    replay = await replayed(project, run)
    assert (replay.difference, replay.output) == (None, "Done: B2")
    assert (await project.settle((await runs.fork(run["id"], {"at": "ask"})).id))["output"] == "Done: B2"


async def test_an_agent_keeps_a_context_that_its_model_cannot_choose(project, billing):
    calling(
        project,
        f"{billing.url}/a2a/billing",
        await billing.key("shop", "member"),
        bind={"context_id": "{{ run.user }}"},
    )
    project.write({"agents/desk.yaml": "agent: {name: desk, instructions: Delegate., tools: [remote]}"})

    def delegate(request):
        last = request.messages[-1]
        return (
            last["content"]
            if last["role"] == "tool"
            else ScriptedModel.call("remote", message=request.prompt, context_id="ann")
        )

    project.models["default"] = ScriptedModel(delegate)
    for user, text, heard in [("ann", "one", "one"), ("bob", "two", "two"), ("ann", "three", "one | three")]:
        id = await project.start("desk", message=text, caller=await project.caller(user))
        assert (await polled(project, id))["output"] == f"You said: {heard}"


@pytest.mark.parametrize(("role", "where"), [("approver", "here"), ("approver", "there"), ("member", "there")])
async def test_an_approval_is_given_at_either_end(project, billing, role, where):
    calling(project, f"{billing.url}/a2a/billing", await billing.key("shop", role))
    run = await polled(project, await project.start("call", {"message": "refund A17"}), says("approval"))
    assert bool(open_wait(run, "approval")) == (role == "approver") and not open_wait(run, "question")
    assert (await replayed(project, run)).difference is None
    await (project.approve(run) if where == "here" else billing.project.approve((await billing.tasks())[0]))
    assert "refunded" in (await polled(project, run))["output"] and billing.refunds == ["A17"]
    assert (await replayed(project, run)).difference is None


async def test_a_cancel_reaches_the_task_and_a_retry_starts_no_other(project, billing):
    calling(project, f"{billing.url}/a2a/parcels", await billing.key("shop", "member"))
    run = await polled(project, await project.start("call", {}), says("signal"))
    await billing.__aexit__()
    await polled(project, run, says("cannot be asked"))
    assert open_wait(await project.cancel(run), "undo_failed")
    await billing.__aenter__()
    assert (await project.retry(run))["status"] == "cancelled"
    assert (await replayed(project, run)).difference is None
    await project.retry(run)
    assert "was cancelled" in (await polled(project, run))["error"]["message"]
    assert [task["status"] for task in await billing.tasks()] == ["cancelled"]


async def test_runs_with_one_key_and_forks_share_a_task_and_cannot_cancel_it(project, billing):
    calling(project, f"{billing.url}/a2a/billing", await billing.key("shop", "member"), key="{{ args.message }}")
    first, second, third = [
        await polled(project, await project.start("call", {"message": "refund A17"}), says("approval"))
        for _ in range(3)
    ]
    fork = await polled(project, (await (await project.runs()).fork(first["id"], {"at": "ask"})).id, says("approval"))
    assert [(await project.cancel(run))["status"] for run in (third, fork)] == ["cancelled"] * 2
    [task] = await billing.tasks()
    await billing.project.approve(task)
    output = (await polled(project, first))["output"]
    assert (await polled(project, second))["output"] == output and billing.refunds == ["A17"]
    await billing.__aexit__()
    assert (await result(project, {"message": "refund A17"}))["output"] == output


async def test_a_call_that_could_not_start_is_retried_and_a_lost_race_cancels_it(project, billing):
    @hames.workflow
    async def hurried(ctx: hames.Context) -> str:
        name, _ = await ctx.race(done=ctx.tool("remote", {"message": "ask"}), stop=ctx.wait("stop"))
        return name

    calling(project, f"{billing.url}/a2a/billing", await billing.key("shop", "member"))
    project.objects.append(hurried)
    await billing.__aexit__()
    run = await project.run("hurried")
    assert run["error"]["code"] == "unreachable"
    await billing.__aenter__()
    await project.retry(run)
    await polled(project, run, says("Which order?"))
    assert (await project.signal(run, "stop"))["output"] == "stop"
    assert [task["status"] for task in await billing.tasks()] == ["cancelled"]


class Travel(AgentExecutor):
    def __init__(self):
        self.heard, self.store = [], InMemoryTaskStore()

    async def execute(self, context, event_queue):
        self.heard.append(text := context.get_user_input())
        if text == "hello":
            await event_queue.enqueue_event(
                a2a.Message(message_id="m", role=a2a.ROLE_AGENT, parts=[a2a.Part(text="hi")])
            )
            return
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if text == "book":
            await task.requires_input(task.new_agent_message([a2a.Part(text="Where to?")]))
        elif text == "there":
            await task.add_artifact([a2a.Part(text="A draft")])
            await task.requires_input(task.new_agent_message([a2a.Part(text="Shall I?")]))
        elif text == "no":
            await task.complete(task.new_agent_message([a2a.Part(text="Nothing was booked")]))
        elif text in ("fail", "refuse"):
            await (task.failed if text == "fail" else task.reject)(task.new_agent_message([a2a.Part(text="No seats")]))
        else:
            await task.add_artifact([a2a.Part(text="Booked: "), a2a.Part(text=text)])
            await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    @contextlib.asynccontextmanager
    async def served(self, port, version="1.0"):
        interface = a2a.AgentInterface(
            url=f"http://127.0.0.1:{port}/", protocol_binding="JSONRPC", protocol_version=version
        )
        about = {"name": "travel", "description": "Books trips", "version": "1"}
        card = a2a.AgentCard(**about, supported_interfaces=[interface], capabilities=a2a.AgentCapabilities())
        handler = DefaultRequestHandler(agent_executor=self, task_store=self.store, agent_card=card)
        routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)]
        async with serve(Starlette(routes=routes), port) as url:
            yield url
        await handler.aclose()


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_an_agent_on_the_sdk(project, version):
    async with (agent := Travel()).served(free_port(), version) as url:
        calling(project, url)
        assert (await result(project, {"message": "hello"}))["output"] == "hi"
        run = await polled(project, await project.start("call", {"message": "book"}), says("Where to?"))
        await (await project.runs()).answer(run["id"], None, "Oslo")
        assert (await polled(project, run))["output"] == "Booked: Oslo"
        for text in ("fail", "refuse"):
            run = await result(project, {"message": text})
            assert "No seats" in run["error"]["message"]
            await project.retry(run)
            assert (await polled(project, run))["status"] == "failed"
            assert (await replayed(project, run)).difference is None
    assert agent.heard == ["hello", "book", "Oslo", "fail", "refuse", "refuse"]


async def test_a_late_answer_is_not_sent_and_a_draft_is_not_passed_off_as_the_result(project):
    async with (agent := Travel()).served(free_port()) as url:
        calling(project, url)
        run = await polled(project, await project.start("call", {"message": "book"}), says("Where to?"))
        task = re.search(r"task (\S+)", open_wait(run, "timer")["message"])[1]
        message = {"messageId": "1", "role": "ROLE_USER", "taskId": task, "parts": [{"text": "there"}]}
        async with Client(url, None, {"A2A-Version": "1.0"}) as client:
            await client.ok(
                "POST", "/", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
            )
        with contextlib.suppress(hames.UsageError):  # On a slow machine, a poll may have closed the question.
            await (await project.runs()).answer(run["id"], open_wait(run, "question")["id"], "Oslo")
        await polled(project, run, says("Shall I?\n\nIts work so far: A draft"))
        await (await project.runs()).answer(run["id"], None, "no")
        assert (await polled(project, run))["output"] == ["A draft", "Nothing was booked"]
    assert agent.heard == ["book", "there", "no"]


async def test_a_refused_cancel_blocks_until_the_task_has_ended(project, site):
    task = {"id": "t1", "contextId": "c", "kind": "task", "status": {"state": "working"}}

    async def reply(request):
        is_cancel = (await request.json())["method"] == "tasks/cancel"
        return {"error": {"code": -32002, "message": "too far along"}} if is_cancel else {"result": task}

    site.routes |= {CARD: {"url": f"{site.url}/rpc"}, "/rpc": reply}
    calling(project, site.url)
    run = await project.cancel(await project.run("call", {"message": "book"}))
    assert "task t1 of remote could not be cancelled" in open_wait(run, "undo_failed")["message"]
    task["status"]["state"] = "completed"
    assert (await project.retry(run))["status"] == "cancelled"


async def test_a_second_call_in_a_context_does_not_answer_the_first_one_s_question(project, billing):
    calling(project, f"{billing.url}/a2a/billing", await billing.key("shop", "member"), bind={"context_id": "ours"})
    first = await polled(project, await project.start("call", {"message": "ask"}), says("Which order?"))
    second = await polled(project, await project.start("call", {"message": "hi"}), says("queued behind"))
    await (await project.runs()).answer(first["id"], None, "B2")
    assert [(await polled(project, run))["output"] for run in (first, second)] == ["Done: B2", "You said: ask | hi"]


async def test_a_task_that_its_agent_has_lost_is_in_doubt(project):
    async with Travel().served(port := free_port()) as url:
        calling(project, url)
        runs = [await polled(project, await project.start("call", {"message": "book"}), says("Where")) for _ in "12"]
    async with (agent := Travel()).served(port):
        for run in runs:
            assert "no longer knows" in open_wait(await polled(project, run), "in_doubt")["message"]
        assert (await project.resolve(runs[0], "done", "by phone"))["output"] == "by phone" and not agent.heard
        await project.resolve(runs[1], "retry")
        await polled(project, runs[1], says("Where to?"))
    assert agent.heard == ["book"]


async def test_a_message_to_an_agent_that_may_repeat_work_is_never_sent_again(project, site):
    site.routes |= {
        CARD: {"url": f"{site.url}/rpc"},
        "/rpc": site.drop,
        "/token": {"access_token": "a-long-access-token"},
    }
    auth = {"token_url": f"{site.url}/token", "client_id": "shop", "client_secret": "secret"}
    calling(project, site.url, retries=3, auth=auth)
    run = await result(project, {"message": "book"})
    assert open_wait(run, "in_doubt")["args"] == {"message": "book"}
    assert (await project.resolve(run, "done", "booked"))["output"] == "booked"
    assert [request.headers["Authorization"] for request in site.at("/rpc")] == ["Bearer a-long-access-token"]
    for card, reason in [
        ({"url": f"http://localhost:{site.port}/rpc"}, "credentials"),
        ([], "no valid"),
        ({}, "JSON-RPC"),
    ]:
        site.routes[CARD] = card
        assert reason in (await result(project, {"message": "book"}))["error"]["message"]
    assert len(site.at("/rpc")) == 1


@pytest.mark.heavy
async def test_two_servers_are_killed_in_turn_and_the_effect_happens_once(project, site, tmp_path):
    """Each is killed when the task has been stored and its caller has not heard so. Then the agent dies in mid-task."""
    theirs, their_port, was_stored, starts = TestProject(tmp_path / "theirs"), free_port(), asyncio.Event(), []
    files = billing_files(site)
    del files["agents/billing.yaml"]
    pay = "{dag: {name: pay}, tasks: [{name: pay, type: tool, tool: refund, args: {order: A17}}]}"
    theirs.write(files | {"workflows/pay.yaml": pay})
    was_killed = asyncio.Event()

    async def relay(request):
        body, url = await request.read(), f"http://127.0.0.1:{their_port}{request.path}"
        try:
            async with aiohttp.request(request.method, url, data=body, headers=request.headers) as response:
                reply = web.Response(status=response.status, body=await response.read())
        except aiohttp.ClientError:
            return 502
        if b"SendMessage" in body and b"taskId" not in body:
            starts.append(body)
            if len(starts) <= 2:
                was_stored.set()
                await was_killed.wait()
                return site.drop(request)
        return reply

    site.routes["*"] = relay
    ours_running, theirs_running = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()

    async def restart(running, *command):
        await running.aclose()
        return await running.enter_async_context(hames_process(*command))

    async def until(is_reached):
        async with asyncio.timeout(90):
            while not is_reached(run := await client.ok("GET", "/v1/runs/mine")):
                assert run["status"] not in ("failed", "blocked"), run
                await asyncio.sleep(0.1)
        return run

    our_command, their_command = (project, "serve", "--port", free_port()), (theirs, "serve", "--port", their_port)
    async with ours_running, theirs_running:
        calling(project, f"{site.url}/a2a/pay", (their := await restart(theirs_running, *their_command)).key, retries=3)
        our = await restart(ours_running, *our_command)
        async with Client(our.url, our.key) as client, Client(their.url, their.key) as their_client:
            await client.start("call", {}, id="mine", wait=0)
            await was_stored.wait()
            was_stored.clear()
            await restart(ours_running, *our_command)
            await was_stored.wait()
            await theirs_running.aclose()
            was_killed.set()
            await until(says("can be reached"))
            await restart(theirs_running, *their_command)
            wait = open_wait(await until(lambda run: open_wait(run, "approval")), "approval")
            await theirs_running.aclose()
            await client.ok("POST", f"/v1/runs/mine/waits/{wait['id']}", {"approved": True})
            await until(says("can be reached"))
            await restart(theirs_running, *their_command)
            assert (await until(lambda run: run["status"] == "succeeded"))["output"] == {"pay": {"refunded": True}}
            assert len((await their_client.ok("GET", "/v1/runs"))["items"]) == 1
    assert len(site.at("/refund")) == 1 and len(starts) == 3
