"""The shop of `desk`, with a program for each thing that a run's page shows. Its model goes by the user's message."""

import asyncio
import json

from support import desk
from support.chat_server import DONE, call, delta, events, raw, says

SETTINGS = """
[roles.tuner]
permissions = ["runs:read", "prompts:try", "evals:write"]

[knowledge.handbook]
path = "handbook"

[retrieval]
model = "vectors"

[models.vectors]
base_url = "{url}"
model = "desk-vectors"
"""

FILES = {
    "handbook/returns.md": "# Returns\nDamaged goods are refunded in full within 30 days.",
    "agents/front.yaml": """
        agent:
          name: front
          instructions: You are the front desk.
          model: careful
          tools: [find_order, expert]
          handoffs: [support]
          builtins: [ask_user, todos, files, code]
    """,
    "agents/expert.yaml": "agent: {name: expert, instructions: You know grinders.}",
    "agents/librarian.yaml": """
        agent: {name: librarian, instructions: Answer from the handbook., knowledge: [handbook], memory: user}
    """,
    "workflows/slogan.yaml": """
        dag: {name: slogan, output: "{{ line }}"}
        tasks:
          - {name: order, type: tool, tool: find_order, args: {order: A-1042}}
          - {name: advice, type: agent, agent: expert, message: "Is {{ order.item }} any good?"}
          - name: line
            type: llm
            prompt_template: "Write a slogan, given that {{ advice }}"
            assert: "{{ 'coffee' in output }}"
            retries: 2
    """,
    "workflows/together.py": """
        import hames

        @hames.tool(effect="once")
        def reserve(order: str) -> str:
            return "reserved"

        @hames.tool(effect="once")
        def release(order: str) -> str:
            return "released"

        @hames.workflow
        async def checkout(ctx):
            async with ctx.saga() as saga:
                order = {"order": "A-1042"}
                await saga.do(ctx.tool("reserve", order), undo=lambda _: ctx.tool("release", order))
                child = await ctx.start("greet", id="greeting")
                await child.result()
                raise hames.StepError("the courier is on strike", code="no_courier")

        @hames.workflow
        async def booking(ctx):
            async with ctx.saga() as saga:
                order = {"order": "A-1042"}
                await saga.do(ctx.tool("reserve", order), undo=lambda _: ctx.tool("release", order))
                raise hames.StepError("the courier is on strike", code="no_courier")

        @hames.workflow(rate={"limit": 1, "per": "1h"})
        async def hourly(ctx):
            return "done"
    """,
}

SCRIPT = 'found = [await find_order(order=each) for each in ["A-1", "A-2"]]\nprint("two orders")\nlen(found)'
REPORT = "# Report\n" + "The grinder arrived cracked. " * 100  # It is too large to stay inside its event.


def _todos(*states):
    steps = ["Find the order", "Write the report", "Refund it"]
    return call(
        "write_todos", todos=[{"content": step, "status": state} for step, state in zip(steps, states, strict=True)]
    )


PLAYS = {
    "My grinder is broken": [
        _todos("in_progress", "pending", "pending"),
        call("ask_user", question="Which order is it?"),
        [call("run_code", code=SCRIPT), call("expert", message="Can a cracked burr be mended?")],
        [call("write_file", path="notes/report.md", content=REPORT), _todos("completed", "completed", "in_progress")],
        call("transfer_to_support"),
        call("refund", order="A-1042", amount=249),
        "I have refunded it.",
    ],
    "Run a bad script": [call("run_code", code="1 / 0"), "It failed."],
    "Can a cracked burr be mended?": ["No, it must be replaced."],
    "Is Espresso grinder any good?": ["it grinds finely"],
    "What if it is damaged?": [
        [call("search_knowledge", query="damaged goods"), call("remember", fact="Alice owns an espresso grinder.")],
        "It is refunded [returns.md#1], with interest [banking.md#4].",
    ],
}


class Model:
    """A reply for `ChatServer`. While `is_free` is clear, a call stays in flight."""

    def __init__(self):
        self.is_free = asyncio.Event()
        self.is_free.set()
        self._slogans = 0

    async def __call__(self, body):
        if "input" in body:
            return raw({"data": [{"index": index, "embedding": [1, 0]} for index in range(len(body["input"]))]})
        await self.is_free.wait()
        messages = body["messages"]
        if messages[-1]["content"].startswith("Write a slogan"):
            self._slogans += 1
            return f"Grind on, take {self._slogans}"
        if messages[-1]["content"].startswith("Think about"):
            return _with_cache_and_reasoning("I have thought.")
        for index, message in reversed(list(enumerate(messages))):
            if message["role"] == "user" and (play := PLAYS.get(message["content"])):
                made = sum(each["role"] == "assistant" for each in messages[index:])
                return play[min(made, len(play) - 1)]
        return says("Ahoy.") if "pirate" in json.dumps(messages) else desk.reply(body)


def _with_cache_and_reasoning(text):
    details = {"prompt_tokens_details": {"cached_tokens": 800}, "completion_tokens_details": {"reasoning_tokens": 150}}
    usage = {"prompt_tokens": 1000, "completion_tokens": 200, **details}
    return events(delta("stop", role="assistant", content=text), {"choices": [], "usage": usage}, DONE)


def furnish(project, model_url):
    desk.furnish(project, model_url)
    settings = (project.folder / "hames.toml").read_text() + SETTINGS.format(url=model_url)
    project.write(FILES | {"hames.toml": settings})


async def broken_grinder(client, approver, id="story", thread="visit"):
    """A turn with todos, a question, a script, a sub-agent, a file, a handoff and an edited approval."""
    run = await client.start("front", message="My grinder is broken", id=id, thread=thread)
    run = await client.ok("POST", f"/v1/runs/{id}/waits/{run['waits'][0]['id']}", {"text": "A-1042"}, wait=60)
    answer = {"approved": True, "args": {"order": "A-1042", "amount": 200}, "comment": "Less the filter"}
    return await approver.ok("POST", f"/v1/runs/{id}/waits/{run['waits'][0]['id']}", answer, wait=60)
