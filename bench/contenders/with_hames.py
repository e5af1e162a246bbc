import contextlib
from pathlib import Path
from types import SimpleNamespace

from harness import EFFECT, INSTRUCTIONS, LONG_CALLS, POSTGRES, add_one, main, read_page

import hames


@hames.workflow
async def count(ctx: hames.Context, steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await ctx.step("add", add_one, number, effect=EFFECT)
    return number


reader = hames.Agent(
    "reader", instructions=INSTRUCTIONS, tools=[hames.tool(read_page, effect=EFFECT)], max_steps=LONG_CALLS + 1
)


@contextlib.asynccontextmanager
async def contender():
    store = POSTGRES or f"sqlite:///{Path.cwd() / 'hames.db'}"
    async with hames.Runtime(Path(__file__).parents[1] / "project", store=store) as runtime:
        yield SimpleNamespace(
            count=lambda steps: runtime.run(count, {"steps": steps}),
            triage=lambda text: runtime.run("triage", {"text": text}),
            ask=lambda task: runtime.run(reader, message=task),
        )


if __name__ == "__main__":
    main(contender)
