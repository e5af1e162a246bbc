import pytest

import hames
from hames.runs.caller import LOCAL
from hames.runs.recordings import recording_of, replay_today
from hames.runs.service import RunService
from hames.testing import ScriptedModel

TRIAGE = """
    dag: {name: triage, version: "1", output: "{{ pay }}"}
    tasks:
      - {name: order, type: tool, tool: find_order, args: {id: "{{ params.id }}"}}
      - {name: amount, type: llm, prompt_template: "Name a fair refund for {{ order }}. Be brief."}
      - {name: pay, type: tool, tool: refund, args: {amount: "{{ amount }}"}}
"""
SUPPORT = """
    agent: {name: support, instructions: Help with orders., tools: [find_order, refund]}
"""


class Shop:
    """A project with a read, an effect and a model, which counts what is executed."""

    def __init__(self, project):
        self.project = project
        self.found, self.paid = [], []

        @hames.tool(effect="read")
        def find_order(id: str) -> dict:
            """Look up an order."""
            self.found.append(id)
            return {"id": id, "email": "kim@example.org", "name": "Kim Park"}

        @hames.tool(effect="once", permission="orders:refund", approval="{{ args.amount == '500' }}")
        def refund(amount: str) -> str:
            """Refund an order."""
            self.paid.append(amount)
            return f"paid {amount}"

        project.objects += [find_order, refund]
        project.write({"workflows/triage.yaml": TRIAGE, "agents/support.yaml": SUPPORT})

    def script(self, *replies, name="default"):
        model = self.project.models[name] = ScriptedModel(*replies)
        return model

    async def edit(self, file, old, new, to=None):
        text = (self.project.folder / file).read_text()
        assert old in text
        (self.project.folder / (to or file)).write_text(text.replace(old, new))
        await self.project.restart()

    async def recording(self, run):
        return await recording_of(await self.project.engine(), await self.project.record(run))

    async def replay(self, run):
        return await replay_today(await self.project.engine(), await self.recording(run))

    async def fork(self, run, at, caller=LOCAL, **options):
        engine = await self.project.engine()
        made = await RunService(engine, caller).fork((await self.project.record(run)).id, {"at": at, **options})
        return await self.project.settle(made.id)


@pytest.fixture
def shop(project):
    return Shop(project)
