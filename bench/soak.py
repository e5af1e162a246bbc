"""Memory over time in a real `hames serve`, under runs that call, converse, park and fail. Linux only."""

import argparse
from pathlib import Path

import uvloop
from growth import at_a_steady_rate
from parked import WORKFLOW, resident_mb
from serve import REQUEST, serving

ROUNDS_PER_S = 20
FILES = {
    "workflows/parked.yaml": WORKFLOW,
    "workflows/failing.yaml": "dag: {name: failing}\ntasks: [{name: read, type: value, value: '{{ params.gone }}'}]",
    "agents/helper.yaml": "agent: {name: helper, instructions: Help.}",
}


async def soak(server, http, minutes):
    async def expect(status, path, body):
        async with http.post(path, params={"wait": 60}, json=body) as response:
            run = await response.json()
        assert run["status"] == status, run
        return run["id"]

    async def one_of_each(number):
        await expect("succeeded", "/v1/runs", REQUEST)
        turn = {"name": "helper", "message": "Hello.", "thread": f"{minute}-{number % 300}"}
        await expect("succeeded", "/v1/runs", turn)
        await expect("failed", "/v1/runs", {"name": "failing"})
        parked = await expect("waiting", "/v1/runs", {"name": "parked"})
        await expect("succeeded", f"/v1/runs/{parked}/signals/go", {})

    pid = server.pid
    for minute in range(1, minutes + 1):
        await at_a_steady_rate(ROUNDS_PER_S, 60, one_of_each)
        for page in ("/metrics", "/v1/runs", "/v1/stats"):
            async with http.get(page) as response:
                await response.read()
        runs, files = 4 * 60 * ROUNDS_PER_S * minute, len([*Path(f"/proc/{pid}/fd").iterdir()])
        print(f"minute {minute}: {runs:,} runs, {resident_mb(pid):.1f} MB, {files} open files", flush=True)


async def main(minutes):
    async with serving(FILES) as (server, http):
        await soak(server, http, minutes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    uvloop.run(main(parser.parse_args().minutes))
