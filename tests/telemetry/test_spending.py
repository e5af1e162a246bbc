import asyncio

import hames
from support.chat_server import ChatServer, says
from support.server import Served

MODELS = """
    [models]
    default = { base_url = "URL", model = "a", price = { input = 1000, output = 0 } }
    unpriced = { base_url = "URL", model = "b" }
"""


async def test_the_stats_have_what_a_running_fork_has_spent_itself_in_all_its_generations(project, until):
    held, go_on = [], asyncio.Event()

    async def hold():
        held.append(1)
        await go_on.wait()

    @hames.workflow
    async def rounds(ctx, left: int):
        await ctx.llm("Go on", name="first")
        await ctx.llm("Go on", name="second", model="unpriced")
        if ctx.run_id == "source":
            return
        if left:
            await ctx.continue_as_new({"left": left - 1})
        await ctx.step("hold", hold, effect="idempotent")

    project.objects.append(rounds)
    async with ChatServer(lambda _: says("Yes", usage=(100, 10))) as model:
        project.write({"hames.toml": MODELS.replace("URL", model.url)})
        async with Served(project) as server:
            admin = await server.client()

            async def figures():
                total = (await admin.ok("GET", "/v1/stats"))["total"]
                return total["running"], total["input_tokens"], total["usd"], total["unpriced"]

            await project.run("rounds", {"left": 1}, id="source")
            fork = await (await project.runs()).fork("source", {"at": "second"})
            await until(lambda: held)
            assert (len(model.requests), await figures()) == (5, (1, 500, 0.2, 2))
            go_on.set()
            await project.settle(fork.id)
            assert await figures() == (0, 500, 0.2, 2)
