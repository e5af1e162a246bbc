"""The SDK's own client, against a server that is mounted under a prefix."""

import asyncio
import contextlib
import re
import uuid
from pathlib import Path

import httpx
import pytest
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors

from hames.tools.transports.a2a import data_part, value_of
from support.chat_server import ChatServer, call
from support.peers import ROLES, billing_files, free_port, next_move
from support.server import hames_process


class Peer:
    def __init__(self, client, http):
        self.client, self.http = client, http

    async def events(self, *contents, id=None, **ids):
        parts = [
            a2a.Part(text=each) if isinstance(each, str) else data_part(each) if isinstance(each, dict) else each
            for each in contents
        ]
        message = a2a.Message(message_id=id or uuid.uuid4().hex, role=a2a.ROLE_USER, parts=parts, **ids)
        return [event async for event in self.client.send_message(a2a.SendMessageRequest(message=message))]

    async def say(self, *contents, **ids):
        return await self.get((await self.events(*contents, **ids))[0].task.id)

    async def get(self, id):
        return await self.client.get_task(a2a.GetTaskRequest(id=id))

    async def cancel(self, id):
        return await self.client.cancel_task(a2a.CancelTaskRequest(id=id))


@contextlib.asynccontextmanager
async def connected(url, key, streaming=False):
    headers = {"Authorization": f"Bearer {key}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http:
        yield Peer(await create_client(url, ClientConfig(streaming=streaming, httpx_client=http)), http)


@pytest.fixture
async def connect(billing):
    async with contextlib.AsyncExitStack() as opened:

        async def connect(name="billing", user="ann", role="approver", tenant="default", streaming=False):
            key = await billing.key(user, role, tenant=tenant)
            return await opened.enter_async_context(connected(f"{billing.url}/a2a/{name}", key, streaming))

        yield connect


def output(task):
    assert task.status.state == a2a.TASK_STATE_COMPLETED, task.status
    [part] = task.artifacts[0].parts
    return value_of(part.data) if part.HasField("data") else part.text or part


def waits(task):
    assert task.status.state == a2a.TASK_STATE_INPUT_REQUIRED, task.status
    return value_of(task.status.message.parts[1].data)["waits"]


@pytest.mark.heavy
async def test_a_conversation_with_a_tool_an_approval_and_a_killed_server(project, site):
    def reply(body):
        move = next_move(body["messages"])
        return move if isinstance(move, str) else call(move[0], **move[1])

    async with ChatServer(reply) as model:
        settings = f'{ROLES}[models.default]\nprovider = "openai"\nmodel = "m"\nbase_url = "{model.url}"'
        project.write(billing_files(site) | {"hames.toml": settings})
        serve = ("serve", "--port", free_port())
        async with contextlib.AsyncExitStack() as opened:
            async with hames_process(project, *serve) as server:
                peer = await opened.enter_async_context(connected(f"{server.url}/a2a/billing", server.key, True))
                first = await peer.say("hello")
                *_, last = await peer.events("refund A17", context_id=first.context_id)
                assert last.status_update.status.state == a2a.TASK_STATE_INPUT_REQUIRED
            async with hames_process(project, *serve):
                task = await peer.get(last.status_update.task_id)
                assert [(wait["tool"], wait["args"]) for wait in waits(task)] == [("refund", {"order": "A17"})]
                assert not site.at("/refund")
                events = await peer.events("approve", task_id=task.id, context_id=task.context_id)
                pieces = [each.artifact_update.artifact.parts[0].text for each in events[1:-1]]
                assert "".join(pieces) == output(await peer.get(task.id)) and "refunded" in "".join(pieces)
                assert events[-2].artifact_update.last_chunk
                assert events[-1].status_update.status.state == a2a.TASK_STATE_COMPLETED
                later = await peer.say("thanks", context_id=task.context_id)
                assert output(later) == "You said: hello | refund A17 | thanks"
    assert len(site.at("/refund")) == 1


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_repeated_message_is_one_task_and_answers_one_question(billing, connect, streaming):
    peer = await connect(streaming=streaming)
    task, twin = await asyncio.gather(peer.say("ask", id="1"), peer.say("ask", id="1"))
    assert task.id == twin.id and task.status.message.parts[0].text == "Which order?"
    await asyncio.gather(*(peer.say("another", id="2", task_id=task.id) for _ in range(2)))
    await billing.project.settle(task.id)
    assert waits(await peer.say("another", id="2", task_id=task.id))[0]["message"] == "Which one?"
    for _ in range(2):
        assert output(await peer.say("B2", id="3", task_id=task.id)) == "Done: B2"
    with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
        await peer.say("more", task_id=task.id)
    with pytest.raises(errors.InvalidParamsError, match="another request"):
        await peer.say("something else", id="1")
    assert len(await billing.tasks()) == 1


async def test_callers_are_kept_apart_and_need_their_permissions(billing, connect):
    ann = await connect(role="member")
    task = await ann.say("refund A17", id="1", context_id="hers")
    assert not waits(task)[0]["may_answer"]
    with pytest.raises(A2AClientError, match="403"):
        await ann.say("approve", task_id=task.id)
    bob, outsider, elsewhere = await connect(user="bob"), await connect(tenant="other"), await connect("greet")
    for other in (bob, outsider, elsewhere):
        for request in (other.get(task.id), other.cancel(task.id), other.say("approve", task_id=task.id)):
            with pytest.raises(errors.TaskNotFoundError):
                await request
        assert not (await other.client.list_tasks(a2a.ListTasksRequest())).tasks
    with pytest.raises(errors.InvalidParamsError):
        await bob.say("What did she say?", context_id="hers")
    assert output(await bob.say("hi", id="1")) == "You said: hi"
    with pytest.raises(A2AClientError, match="403"):
        await connect(role="greeter")
    assert waits(await ann.get(task.id)) and not billing.refunds


async def test_an_approval_must_be_plain_and_may_change_the_arguments(billing, connect):
    peer = await connect()
    task = await peer.say("refund A17")
    for unclear in ("yes, but only half", {"approved": "false"}, {"approved": True, "wait": "another"}):
        with pytest.raises(errors.InvalidParamsError):
            await peer.say(unclear, task_id=task.id)
    with pytest.raises(errors.InvalidParamsError, match="send the task's id"):
        await peer.say("approve", context_id=task.context_id)
    output(await peer.say({"approved": True, "args": {"order": "B2"}}, task_id=task.id))
    assert "rejected" in output(await peer.say("reject", task_id=(await peer.say("refund C3")).id))
    assert billing.refunds == ["B2"]


async def test_workflows_take_text_data_files_and_signals(connect):
    greet = await connect("greet", streaming=True)
    assert output(await greet.say("世界", {"times": 2})) == {"text": "Hello 世界", "times": 2, "by": "ann"}
    task = await greet.say('{"who": "Bo"}', context_id="mine")
    assert (output(task)["text"], task.context_id) == ("Hello Bo", "mine")
    with pytest.raises(errors.InvalidParamsError, match="who"):
        await greet.say({"times": 2})
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await greet.say(a2a.Part(url="http://127.0.0.1/file"))
    file = a2a.Part(raw=b"Stock is low.", filename="note.txt", media_type="text/plain")
    assert output(await (await connect("copy")).say(file)) == file
    assert "Stock is low." in output(await (await connect()).say("Read this", file))
    parcels = await connect("parcels")
    task = await parcels.say("go")
    for _ in range(2):
        assert waits(await parcels.say({"kg": 2}, id="first", task_id=task.id))[0]["path"] == "second"
    assert output(await parcels.say("small", task_id=task.id)) == [{"kg": 2}, "small"]


async def test_cancelling_subscribing_and_listing(billing, connect):
    peer = await connect(streaming=True)
    done, asking, doomed = [await peer.say(text) for text in ("hi", "ask", "refund A17")]
    for _ in range(2):
        assert (await peer.cancel(doomed.id)).status.state == a2a.TASK_STATE_CANCELED
    with pytest.raises(errors.TaskNotCancelableError):
        await peer.cancel(done.id)
    events = [event async for event in peer.client.subscribe(a2a.SubscribeToTaskRequest(id=asking.id))]
    assert events[0].task.status == events[-1].status_update.status == asking.status

    async def listed(**fields):
        page = await peer.client.list_tasks(a2a.ListTasksRequest(**fields))
        return [task.id for task in page.tasks], page.next_page_token

    newest, token = await listed(page_size=2)
    assert newest + (await listed(page_token=token))[0] == [doomed.id, asking.id, done.id]
    assert await listed(status=a2a.TASK_STATE_INPUT_REQUIRED) == await listed(context_id=asking.context_id)


async def test_the_older_version_and_the_limits(billing, connect):
    url, http = f"{billing.url}/a2a/billing", (peer := await connect()).http
    assert (await http.get(f"{url}/.well-known/agent-card.json")).json()["url"] == url
    message = {"messageId": "1", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    request = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    task = (await http.post(f"{url}/", json=request, headers={"A2A-Version": "0.3"})).json()["result"]
    assert (task["status"]["state"], task["artifacts"][0]["parts"][0]["text"]) == ("completed", "You said: hi")
    assert (await http.post(url, content=b"{")).json()["error"]["code"] == -32700
    assert (await http.post(f"{billing.url}/a2a/nobody", json=request)).status_code == 404
    with contextlib.ExitStack() as streams:
        for _ in range(billing.engine.settings.server.max_streams_per_tenant):
            streams.enter_context(billing.mounted._served[0].pressure.stream("default"))
        with pytest.raises(A2AClientError, match="429"):
            await peer.say("hi")
    assert len(await billing.tasks()) == 1


async def test_the_guide_s_program(billing, monkeypatch, capsys):
    monkeypatch.setenv("HAMES_URL", billing.url)
    monkeypatch.setenv("HAMES_KEY", await billing.key("shop", "member"))
    guide, names = (Path(__file__).parents[2] / "docs/a2a.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names)
    await names["main"]()
    assert "You said: Refund order A17" in capsys.readouterr().out
