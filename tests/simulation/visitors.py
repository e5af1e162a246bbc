"""The same world with an adapted agent, whose steps are keyed and come from tasks that Hames did not start.

The real frameworks use threads and the real clock. This one is only their habits: it starts a task for each call, takes
its time between steps, and catches every exception.

From the tests folder: python -m simulation 0 100 visitors
"""

import asyncio
from random import Random

from hames.agents.context.memory import describe_failure
from hames.definitions.templates.engine import as_text
from hames.integrations.adapted import AdaptedAgent
from hames.integrations.turn import Adapter, Completion, Rules, current_turn, reply_message, result_message
from hames.journal.values import Usage
from hames.kernel.steps import current_attempt
from hames.models.messages import user_message
from simulation import target, world
from simulation.plans import Plan

EFFECTS = {"look": "read", "put": "idempotent", "pay": "once", "pay_approved": "once", "forbidden": "read"}
PAUSES_S = [0, 0, 0.001, 0.03, 0.3]


class Framework(Adapter):
    def __init__(self, world, script, inner_script):
        self._world, self._script, self._inner_script = world, script, inner_script
        self._chance = Random(world.chance.random())

    async def run(self, turn, history, text, params):
        return await self._loop(turn, [*history, user_message(text)], self._script)

    async def _loop(self, turn, messages, script):
        for tools in [*script, []]:
            await self._dawdle()

            async def send(_, tools=tools, messages=messages):
                await target.this_process().suffer()
                self._world.promises.check_prompt(current_attempt.get().run.record, messages)
                calls = [("same id", tool, {"n": n, "link": target.LINK}) for n, tool in enumerate(tools)]
                return Completion(reply_message("", calls), None, Usage(10, 5))

            _, output = await turn.ask_model("model", messages, [], send)
            calls = output["message"].get("tool_calls", ())
            messages = [*messages, output["message"], *await asyncio.gather(*(self._call(turn, c) for c in calls))]
        return target.LINK

    async def _call(self, turn, call):
        async def invoke(args):
            if call["name"] == "delegate":
                return await self._loop(current_turn.get(), [user_message("Go.")], self._inner_script)
            return await getattr(target, call["name"])(**args)

        await self._dawdle()
        try:
            result = await turn.call_tool(call["name"], call["id"], call["args"], invoke, timeout_s=target.TIMEOUT_S)
            said = as_text(result.output)
        except Exception as error:
            said = describe_failure(error)
        return result_message(call["id"], call["name"], said)

    async def _dawdle(self):
        """The pause differs on every resume, and so does the order of the calls."""
        await asyncio.sleep(self._chance.choice(PAUSES_S))


class VisitorsPlan(Plan):
    def __init__(self, world):
        super().__init__(world)
        chance = world.chance
        self.starts = ["visitor"] * chance.randint(1, 2)
        script, inner_script = (
            [chance.choices(tools, k=chance.randint(1, 3)) for _ in range(chance.randint(1, most))]
            for tools, most in (([*EFFECTS, "delegate"], 3), (list(EFFECTS), 2))
        )
        rules = Rules(EFFECTS | {"delegate": "delegate"}, {"pay_approved"}, {"forbidden": "vault:open"}, set(), None)
        rules._pricers["model"] = None  # Looking up a price takes a thread.
        self._agent = AdaptedAgent("visitor", Framework(world, script, inner_script), rules, {})

    def engine_options(self):
        return {"objects": [self._agent]}

    def request(self, name):
        return {"message": "Go.", "thread": self._thread}


class VisitorsWorld(world.World):
    def _cast(self):
        outside, promises, _ = super()._cast()
        return outside, promises, VisitorsPlan(self)


def simulate(seed, folder):
    return world.simulate(seed, folder, VisitorsWorld)
