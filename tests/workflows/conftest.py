import asyncio
import json
from collections import defaultdict

import pytest

from hames.errors import ToolError
from hames.testing import ScriptedModel
from hames.tools.python import tool


class Flows:
    """Writes workflows from dicts, in a project with a few tools that keep a ledger."""

    def __init__(self, project):
        self.project = project
        self.ledger = []
        self.broken = set()
        self.entered = defaultdict(asyncio.Event)
        self.released = defaultdict(asyncio.Event)
        project.objects += self._tools()

    def write(self, tasks, name="flow", **dag):
        """`tasks` maps names to keys. The type may be left out where a key gives it away."""
        listed = [{"name": task, "type": _type_of(keys), **keys} for task, keys in tasks.items()]
        self.project.write({f"workflows/{name}.yaml": json.dumps({"dag": {"name": name, **dag}, "tasks": listed})})

    async def run(self, tasks, given=None, **dag):
        self.write(tasks, **dag)
        return await self.project.run("flow", given)

    async def start(self, tasks, given=None, **dag):
        self.write(tasks, **dag)
        return await self.project.start("flow", given)

    def model(self, *replies):
        self.project.models["default"] = ScriptedModel(*replies)
        return self.project.models["default"]

    async def later(self, run, duration):
        """Restart, with that much time gone by while no worker was up."""
        await self.project.restart()
        self.project.clock.advance(duration)
        return await self.project.settle(run)

    def _tools(self):
        async def enter(text):
            self.ledger.append(text)
            if text in self.broken:
                raise ToolError(f"{text} is broken")
            return text

        async def stay(text):
            self.ledger.append(text)
            self.entered[text].set()
            await self.released[text].wait()
            return text

        @tool(effect="once")
        async def note(text: str) -> str:
            return await enter(text)

        @tool(effect="read")
        async def look(text: str) -> int:
            """How often this text has been looked at."""
            return self.ledger.count(await enter(text))

        @tool(effect="read")
        async def slow_look(text: str) -> str:
            return await stay(text)

        @tool(effect="once")
        async def slow_note(text: str) -> str:
            return await stay(text)

        @tool(effect="once", approval=True)
        async def guarded(text: str) -> str:
            return await enter(text)

        return [note, look, slow_look, slow_note, guarded]


def _type_of(keys):
    telling = {"next_steps": "decision", "prompt_template": "llm", "duration": "sleep", "url": "http_get"}
    telling |= {"to": "email_send"} | {key: key for key in ("value", "tool", "workflow", "agent")}
    return next((type for key, type in telling.items() if key in keys), None)


@pytest.fixture
def flows(project):
    return Flows(project)
