"""The programs of one seed: a generated workflow file, an agent with a generated script, and a Python workflow."""

import json

import hames
from hames.testing import ScriptedModel
from simulation import target

TOOLS = ["look", "put", "pay", "pay_reconciled", "pay_approved"]
BUDGET_TOKENS = 3000
SETTINGS = '[roles.clerk]\npermissions = ["run:*"]'


class Plan:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        chance = world.chance
        self.marker = 0  # each version of the files has another, and gives it as its output
        self._tasks = self._generate_tasks(chance.randint(1, 6), nests=True)
        self._inner_tasks = self._generate_tasks(chance.randint(1, 2), nests=False)
        self._script = [chance.sample([*TOOLS, "forbidden"], chance.randint(1, 3)) for _ in range(chance.randint(1, 3))]
        self._moves = [chance.choice([*TOOLS, "gather", "wait", "sleep", "step"]) for _ in range(chance.randint(1, 5))]
        self.starts = [chance.choice(["flow", "flow", "helper", "code"]) for _ in range(chance.randint(1, 2))]

    def write_files(self):
        self.marker += 1
        used = {*self.starts, *(task["type"] for task in self._tasks if "flow" in self.starts)}
        budget = {"tokens": BUDGET_TOKENS}
        flow = {"name": "flow", "output": self.marker, "budget": budget}
        agent = {"name": "helper", "instructions": "Help.", "tools": [*TOOLS, "forbidden"], "budget": budget}
        files = {
            "workflows/flow.toml": "flow" in used and {"dag": flow, "tasks": self._tasks},
            "workflows/inner.toml": "workflow" in used and {"dag": {"name": "inner"}, "tasks": self._inner_tasks},
            "agents/helper.toml": used & {"helper", "agent"} and {"agent": agent},
        }
        (self._world.folder / "hames.toml").write_text(SETTINGS)
        for path, document in files.items():
            file = self._world.folder / path
            file.parent.mkdir(exist_ok=True)
            file.unlink(missing_ok=True)
            if document:
                file.write_text("\n".join(f"{key} = {_toml(value)}" for key, value in document.items()))

    def engine_options(self):
        return {"models": {"default": ScriptedModel(self._reply, max_tokens=100)}, "objects": [*target.TOOLS, code]}

    def request(self, name):
        return {"helper": {"message": "Go."}, "code": {"params": {"moves": self._moves}}}.get(name, {})

    async def _reply(self, request):
        await target.this_process().suffer()
        turn = sum(message["role"] == "assistant" for message in request.messages)
        if not request.tools or turn >= len(self._script):
            return "Done."
        return [ScriptedModel.call(tool, n=turn) for tool in self._script[turn]]

    def _generate_tasks(self, count, nests):
        chance, tasks = self._chance, []
        for index in range(count):
            task = {"name": f"t{index}", **self._generate_work(nests)}
            task["depends_on"] = [other["name"] for other in tasks if chance.random() < 0.4]
            extras = [
                {"condition": False},
                {"for_each": [1, 2, 3], "concurrency": 2},
                {"on_error": "continue"},
                {"approval": True},
                {"retries": 1},
                {"timeout": chance.choice([0.03, 1, 10])} if task["type"] != "tool" else {},
                {"join": "any"} if task["depends_on"] else {},
            ]
            for extra in extras:
                task |= extra if chance.random() < 0.15 else {}
            tasks.append(task)
        return tasks

    def _generate_work(self, nests):
        tools = [{"type": "tool", "tool": tool} for tool in TOOLS]
        others = [
            {"type": "wait", "signal": "go"},
            {"type": "sleep", "duration": self._chance.choice([0.1, 3])},
            {"type": "llm", "prompt_template": "Say something."},
        ]
        nested = [{"type": "workflow", "workflow": "inner"}, {"type": "agent", "agent": "helper", "message": "Go."}]
        return self._chance.choice(tools + others + nested * nests)


@hames.workflow
async def code(ctx, moves: list[str]):
    failures = []
    for move in moves:
        try:
            await _make(ctx, move)
        except hames.StepError as error:
            failures.append(error.code)
    return failures


async def _make(ctx, move):
    match move:
        case "gather":
            await ctx.gather(ctx.tool("pay"), ctx.tool("put"), _make(ctx, "wait"))
        case "wait":
            await ctx.wait("go", timeout=20)
        case "sleep":
            await ctx.sleep(2)
        case "step":
            await ctx.step("step", target.pay, effect="once", timeout=target.TIMEOUT_S)
        case tool:
            await ctx.tool(tool)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)
