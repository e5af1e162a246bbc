import pytest

import hames
from hames.runs.recordings import recording_of, replay_today
from hames.testing import ScriptedModel


class Shop:
    """A project with one agent, `support`, a few tools that log their calls, and a scripted model."""

    def __init__(self, project):
        self.project = project
        self.calls = []

        @hames.tool(effect="read")
        def find_order(order_id: str) -> dict:
            """Look up an order."""
            self.calls.append(("find_order", order_id))
            return {"id": order_id, "total": 40}

        @hames.tool(effect="once", permission="refund", approval="{{ args.amount > 100 }}")
        def refund(amount: int) -> dict:
            """Refund an order."""
            self.calls.append(("refund", amount))
            return {"refunded": amount}

        project.objects += [find_order, refund]

    def define(self, *replies, keys="", tools=("find_order", "refund"), **entry):
        head = f'[agent]\nname = "support"\ninstructions = "Help {{{{ run.user }}}}."\ntools = {list(tools)}\n'
        self.project.write({"agents/support.toml": head + "\n".join(map(str.strip, keys.splitlines()))})
        self.model = self.project.models["default"] = ScriptedModel(*replies, **entry)

    async def say(self, message="Hello", **options):
        return await self.project.run("support", message=message, **options)

    async def fork(self, run, at):
        return await self.project.settle((await (await self.project.runs()).fork(run["id"], {"at": at})).id)

    async def replays(self, run):
        engine = await self.project.engine()
        replayed = await replay_today(engine, await recording_of(engine, await self.project.record(run)))
        assert not (replayed.difference or replayed.ending), replayed.difference or replayed.ending
        return True

    async def files(self, run):
        runs = await self.project.runs()
        return {path: await runs.download(file) for path, file in (await runs.workspaces.of_run(run["id"])).items()}

    def offered(self, request=-1):
        return [tool["name"] for tool in self.model.requests[request].tools]

    def results(self, request=-1):
        return [message["content"] for message in self.model.requests[request].messages if message["role"] == "tool"]

    def text(self, request=-1):
        return "\n".join(message["content"] for message in self.model.requests[request].messages)


@pytest.fixture
def shop(project):
    return Shop(project)
