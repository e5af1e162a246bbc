"""The CPU time of a durable model call, against a server that answers at once.

Usage: python bench/model_calls.py [CALLS]
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hames

IN_FLIGHT = 64
PROMPT = "Which order is this customer asking about? " * 10
OUTPUTS = {"text": None, "checked JSON": {"type": "object", "required": ["order"]}}


@hames.workflow
async def many_calls(ctx: hames.Context, calls: int, kind: str) -> None:
    for _ in range(calls):
        await ctx.llm(PROMPT, output=OUTPUTS[kind])


async def measure(base_url, calls):
    model = hames.Model(model="mock", base_url=base_url)
    each = max(calls // IN_FLIGHT, 1)
    with tempfile.TemporaryDirectory() as folder:
        async with hames.Runtime(folder, models={"default": model}) as runtime:
            for kind in OUTPUTS:
                await runtime.run(many_calls, {"calls": 1, "kind": kind})
                started_at = time.process_time()
                await asyncio.gather(
                    *(runtime.run(many_calls, {"calls": each, "kind": kind}) for _ in range(IN_FLIGHT))
                )
                print(f"{kind}: {(time.process_time() - started_at) / (each * IN_FLIGHT) * 1000:.2f} ms of CPU a call")


if __name__ == "__main__":
    with subprocess.Popen([sys.executable, Path(__file__).with_name("mocks.py")], stdout=subprocess.PIPE) as mocks:
        try:
            url = mocks.stdout.readline().decode().strip()
            asyncio.run(measure(f"{url}/v1", int(sys.argv[1]) if sys.argv[1:] else 6400))
        finally:
            mocks.terminate()
