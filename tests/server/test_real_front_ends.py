"""`@ag-ui/client` and `ai`, under Node, against a server that is killed in mid-conversation."""

import asyncio
import json
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from support.chat_server import HANG, ChatServer, call, delta, events, says
from support.server import Client, hames_process

PACKAGES = Path(sys.prefix, "node")
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not (shutil.which("node") and (PACKAGES / "node_modules/ai").exists()),
        reason="the clients are not installed; `make test-heavy` installs them",
    ),
]

FILES = {
    "agents/support.yaml": """
        agent: {name: support, instructions: Help., tools: [find_order, refund], builtins: [ask_user]}
    """,
    "tools/shop.py": """
        import hames

        @hames.tool(effect="read")
        def find_order(order: str, call: hames.ToolCall) -> dict:
            call.progress("looking")
            return {"state": "broken"}

        @hames.tool(effect="once", approval={"message": "Refund {{ args.order }}?"})
        def refund(order: str) -> str:
            with open("refunds.log", "a") as log:
                log.write(order + "\\n")
            return "refunded"
    """,
}


class Model:
    """It looks an order up, refunds it and says so. While it `stalls`, that last reply never ends."""

    stalls = False

    def __call__(self, body):
        last = body["messages"][-1]
        said = next(each["content"] for each in reversed(body["messages"]) if each["role"] == "user")
        verb, order = said.split()
        if last["role"] == "user" and verb == "ask":
            return call("ask_user", question="Which colour?")
        if last["role"] == "user":
            return says("Let me look.", calls=[call("find_order", order=order)], reasoning_content="Hmm.")
        if "broken" in last["content"]:
            return call("refund", order=order)
        return events(delta(content="A first draft"), HANG) if self.stalls else f"{order}: {last['content'][:24]}"


class Site:
    """A server that keeps its port and its store through kills, and a Node process with the clients."""

    def __init__(self, project, opened):
        self.project, self.opened, self.port = project, opened, "0"

    async def serve(self):
        self.server = await self.opened.enter_async_context(hames_process(self.project, "serve", "--port", self.port))
        self.url, self.port = self.server.url, self.server.url.rpartition(":")[2]

    async def restart(self):
        self.server.kill()
        await asyncio.to_thread(self.server.wait)
        await self.serve()

    async def open_node(self):
        script, pipe = Path(__file__).parents[1] / "support/front_ends.mjs", asyncio.subprocess.PIPE
        self.node = await asyncio.create_subprocess_exec("node", script, PACKAGES, stdin=pipe, stdout=pipe, limit=2**22)
        self.opened.push_async_callback(self.node.wait)
        self.opened.callback(self.node.kill)

    async def js(self, code):
        self.node.stdin.write(json.dumps(code).encode() + b"\n")
        answer = json.loads(await asyncio.wait_for(self.node.stdout.readline(), 90))
        assert "error" not in answer, answer["error"]
        return answer["value"]

    async def agent_shows(self, name="agent"):
        messages = await self.js(f"return {name}.messages")
        shown = [
            [each.get("content"), *(made["function"]["name"] for made in each.get("toolCalls", ()))]
            for each in messages
            if each["role"] not in ("reasoning", "activity")
        ]
        return [text for message in shown for text in message if text]

    async def chat_shows(self, name="chat"):
        messages = await self.js(f"await ai.validateUIMessages({name}); return {name}.messages")
        return [
            [part.get("text") or (part["type"], part["state"], part.get("output")) for part in shown]
            for message in messages
            if (shown := [part for part in message["parts"] if part["type"].startswith(("text", "tool-"))])
        ]


@pytest.mark.timeout(300)
async def test_both_clients_hold_a_conversation_through_restarts(project):
    async with AsyncExitStack() as opened:
        site, model = Site(project, opened), Model()
        models = await opened.enter_async_context(ChatServer(model))
        settings = f'[models.default]\nmodel = "m"\nbase_url = "{models.url}"\n'
        settings += '[roles.customer]\npermissions = ["run:support", "runs:approve"]'
        project.write(FILES | {"hames.toml": settings})
        await asyncio.gather(site.serve(), site.open_node())
        async with Client(site.url, site.server.key) as admin:
            key = (await admin.ok("POST", "/v1/keys", {"user": "kim", "roles": ["customer"]}))["key"]
        await site.js(f"""
            globalThis.openAgent = () => newAgent("{site.url}/v1/ag-ui/support", "{key}", "a");
            globalThis.openChat = (messages) => newChat("{site.url}/v1/ai-sdk/support", "{key}", "b", messages);
            globalThis.agent = openAgent();
            globalThis.chat = openChat();
            globalThis.asked = () => chat.lastMessage.parts.findLast((part) => part.toolCallId);
            globalThis.answered = () => until(() => chat.status == "ready" && asked().state != "approval-responded"
                && chat.lastMessage.parts.at(-1).state == "done");
        """)
        await _up_to_the_approval(site)
        await site.restart()
        model.stalls = True
        await _approve_until_a_draft_shows(site)
        model.stalls = False
        await site.restart()
        await _rejoin(site)
        assert sorted((project.folder / "refunds.log").read_text().split()) == ["A1", "B1"]
        await _questions(site)
        await _reload_and_reject(site, key)
        assert sorted((project.folder / "refunds.log").read_text().split()) == ["A1", "B1"]
        assert await site.js("return warnings") == []


async def _up_to_the_approval(site):
    [interrupt] = await site.js("""
        agent.addMessage({ id: "1", role: "user", content: "refund A1" });
        await Promise.all([agent.runAgent(), chat.sendMessage({ text: "refund B1" })]);
        return agent.pendingInterrupts;
    """)
    assert (interrupt["reason"], interrupt["message"]) == ("tool_call", "Refund A1?")
    assert await site.agent_shows() == ["refund A1", "Let me look.", "find_order", '{"state": "broken"}', "refund"]
    assert (await site.chat_shows())[1] == [
        "Let me look.",
        ("tool-find_order", "output-available", {"state": "broken"}),
        ("tool-refund", "approval-requested", None),
    ]
    for shown in map(json.dumps, await site.js("return [agent.messages, chat.messages]")):
        assert "Hmm." in shown and "looking" in shown


async def _approve_until_a_draft_shows(site):
    await site.js("""
        globalThis.resume = agent.pendingInterrupts.map(({ id }) => (
            { interruptId: id, status: "resolved", payload: { approved: true } }));
        globalThis.cut = agent.runAgent({ resume }).catch(() => {});
        await chat.addToolApprovalResponse({ id: asked().approval.id, approved: true });
        await until(() => [agent, chat].every(({ messages }) => JSON.stringify(messages).includes("A first draft")));
    """)


async def _rejoin(site):
    await site.js("""
        await Promise.all([cut, until(() => chat.status == "error")]);
        await Promise.all([agent.runAgent({ resume }), chat.resumeStream()]);
    """)
    assert (await site.agent_shows())[4:] == ["refund", "refunded", "A1: refunded"]
    assert await site.chat_shows() == [
        ["refund B1"],
        [
            "Let me look.",
            ("tool-find_order", "output-available", {"state": "broken"}),
            ("tool-refund", "output-available", "refunded"),
            "B1: refunded",
        ],
    ]


async def _questions(site):
    await site.js("""
        agent.addMessage({ id: "2", role: "user", content: "ask A2" });
        await Promise.all([agent.runAgent(), chat.sendMessage({ text: "ask B2" })]);
        const [{ id }] = agent.pendingInterrupts;
        await agent.runAgent({ resume: [{ interruptId: id, status: "resolved", payload: { text: "red" } }] });
        await chat.addToolOutput({ tool: "ask_user", toolCallId: asked().toolCallId, output: "blue" });
        await answered();
    """)
    assert (await site.agent_shows())[7:] == ["ask A2", "ask_user", "red", "A2: red"]
    assert (await site.chat_shows())[3:] == [[("tool-ask_user", "output-available", "blue"), "B2: blue"]]


async def _reload_and_reject(site, key):
    await site.js("""
        agent.addMessage({ id: "3", role: "user", content: "refund A3" });
        await Promise.all([agent.runAgent(), chat.sendMessage({ text: "refund B3" })]);
    """)
    before = await site.agent_shows(), await site.chat_shows()
    async with Client(site.url, key) as page:
        history = (await page.ok("GET", "/v1/ai-sdk/support/b/messages"))["items"]
    await site.js(f"agent = openAgent(); chat = openChat({json.dumps(history)}); await agent.runAgent()")
    assert (await site.agent_shows(), await site.chat_shows()) == before
    await site.js("await chat.resumeStream()")
    assert await site.chat_shows() == before[1]

    # One user dismisses the approval. The other types on, and is asked again before the new turn can begin.
    await site.js("""
        await agent.runAgent({ resume: [{ interruptId: agent.pendingInterrupts[0].id, status: "cancelled" }] });
        await chat.sendMessage({ text: "ask B4" });
        globalThis.queued = JSON.stringify(chat.lastMessage);
        await chat.resumeStream();
        await chat.addToolApprovalResponse({ id: asked().approval.id, approved: false, reason: "no" });
        await until(() => chat.status == "ready" && asked().type == "tool-ask_user");
        await chat.sendMessage({ text: "green" });
    """)
    assert "kim rejected it" in (await site.agent_shows())[-2]
    *_, (*_, denied, _, question), typed, answer = await site.chat_shows()
    assert "queued behind" in await site.js("return queued")
    assert (denied, question[0]) == (("tool-refund", "output-denied", None), "tool-ask_user")
    assert (typed, answer) == (["green"], ["B4: green"])
