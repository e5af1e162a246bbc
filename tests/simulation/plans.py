"""The programs of one seed: a generated workflow file, an agent with a generated script, and a Python workflow."""

import itertools
import json

import hames
from hames.kernel.steps import current_attempt
from hames.testing import ScriptedModel
from simulation import target

TOOLS = ["look", "put", "pay", "pay_reconciled", "pay_approved", "pay_keyed", "pay_blocking"]
BUDGET_TOKENS = 6000
SIGNAL = f"{target.VARIABLES['TEAM']}_ok"
SETTINGS = '[roles.clerk]\npermissions = ["run:*"]\n[smtp]\nusername = "${TEAM}"\npassword = "${SITE}"'


class Plan:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        chance = world.chance
        self.marker = 0  # each version of the files has another, and gives it as its output
        self._tasks = self._generate_tasks(chance.randint(1, 6), nests=True)
        self._inner_tasks = self._generate_tasks(chance.randint(1, 2), nests=False)
        self._script = [chance.sample([*TOOLS, "forbidden"], chance.randint(1, 3)) for _ in range(chance.randint(1, 3))]
        self._moves = [
            chance.choice([*TOOLS, "gather", "gather", "wait", "sleep", "step"]) for _ in range(chance.randint(1, 5))
        ]
        self.starts = [chance.choice(["flow", "helper", "code"]) for _ in range(chance.randint(1, 3))]
        self._thread = chance.choice([None, "chat"])
        self._has_secrets = chance.random() < 0.7
        self._changes_code = chance.random() < 0.5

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
        variables = target.VARIABLES if self._has_secrets else dict.fromkeys(target.VARIABLES, "short")
        (self._world.folder / ".env").write_text("".join(f"{name}='{value}'\n" for name, value in variables.items()))
        for path, document in files.items():
            file = self._world.folder / path
            file.parent.mkdir(exist_ok=True)
            file.unlink(missing_ok=True)
            if document:
                file.write_text("\n".join(f"{key} = {toml(value)}" for key, value in document.items()))

    def engine_options(self):
        is_new = self._changes_code and self.marker > 1
        objects = [*target.TOOLS[is_new], patched_code if is_new else code]
        return {"models": {"default": ScriptedModel(self._reply, max_tokens=200)}, "objects": objects}

    def secrets(self):
        """Those that the store may not hold. The other one is in a signal's name."""
        return [target.VARIABLES["SITE"]] * self._has_secrets

    def request(self, name):
        return {"helper": {"message": "Go.", "thread": self._thread}, "code": {"params": {"moves": self._moves}}}.get(
            name, {}
        )

    async def _reply(self, request):
        await target.this_process().suffer()
        self._world.promises.check_prompt(current_attempt.get().run.record, request.messages)
        since_asked = itertools.takewhile(lambda message: message["content"] != "Go.", reversed(request.messages))
        turn = sum(message["role"] == "assistant" for message in since_asked)
        if not request.tools or turn >= len(self._script):
            return "Done."
        return [ScriptedModel.call(tool, n=turn, link=target.LINK) for tool in self._script[turn]]

    def _generate_tasks(self, count, nests):
        chance, tasks = self._chance, []
        for index in range(count):
            task = {"name": f"t{index}", **self._generate_work(nests)}
            task["depends_on"] = [other["name"] for other in tasks if chance.random() < 0.4]
            if task["type"] == "tool" and (sources := [other for other in tasks if other["type"] == "tool"]):
                source = chance.choice(sources)
                task["args"] = {} if "for_each" in source else {"link": f"{{{{ {source['name']} or '' }}}}"}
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
            {"type": "wait", "signal": SIGNAL},
            {"type": "sleep", "duration": self._chance.choice([0.1, 3])},
            {"type": "llm", "prompt_template": "Say something."},
        ]
        nested = [{"type": "workflow", "workflow": "inner"}, {"type": "agent", "agent": "helper", "message": "Go."}]
        return self._chance.choice(tools + others + nested * nests)


@hames.workflow
async def code(ctx, moves: list[str]):
    return await _play(ctx, moves, is_patched=False)


@hames.workflow(name="code")
async def patched_code(ctx, moves: list[str]):
    return await _play(ctx, moves, is_patched=True)


async def _play(ctx, moves, is_patched):
    failures, link = [], ""
    for number, move in enumerate(moves):
        try:
            # A worker with the old code may take the run again, so the patch adds only what that could pass over.
            if is_patched and ctx.patched(f"look {number}"):
                await ctx.step(f"look {number}", _nothing, effect="read")
            link = await _make(ctx, move, link)
        except hames.StepError as error:
            failures.append(error.code)
            await ctx.step("apologise", _apologise, effect="read")
    return failures


async def _nothing():
    pass


async def _apologise():
    run = current_attempt.get().run
    await run.recorder.commit()  # The check reads the disk, and a `read` step does not wait for that.
    target.this_process().world.promises.require_no_doubt(run.record, "a handler ran")


async def _make(ctx, move, link):
    match move:
        case "gather":
            calls = [ctx.tool(tool, {"link": link}) for tool in ("pay", "put", "look")]
            return (await ctx.gather(*calls, _make(ctx, "wait", link)))[0]
        case "wait":
            await ctx.wait(SIGNAL, timeout=20)
        case "sleep":
            await ctx.sleep(2)
        case "step":
            return await ctx.step("step", target.pay, link=link, effect="once", timeout=target.TIMEOUT_S)
        case tool:
            return await ctx.tool(tool, {"link": link})
    return link


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)
