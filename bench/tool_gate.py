"""The tool gate: what a call costs, what a failing tool costs its neighbours, and how fast a large API loads.

Usage: python bench/tool_gate.py [CALLS]
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web
from ruamel.yaml import YAML

from hames.runs.following import settle
from hames.runs.service import RunService
from hames.runtime.engine import Engine

OPERATIONS = 300
IN_FLIGHT = 32


def large_api():
    def reference(number):
        return {"$ref": f"#/components/schemas/Thing{number % 100}"}

    def operation(number):
        content = {"application/json": {"schema": reference(number)}}
        return {
            "operationId": f"update{number}",
            "summary": f"Update a thing of kind {number}",
            "parameters": [
                {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}},
                {"name": "dry_run", "in": "query", "schema": {"type": "boolean"}},
            ],
            "requestBody": {"content": content},
            "responses": {"200": {"description": "The thing", "content": content}},
        }

    def thing(number):
        fields = {f"field{index}": {"type": "string"} for index in range(6)}
        return {"type": "object", "properties": fields | {"parent": reference(number), "next": reference(number + 1)}}

    document = {
        "openapi": "3.1.0",
        "servers": [{"url": "https://api.example.com"}],
        "paths": {f"/things{number}/{{id}}": {"put": operation(number)} for number in range(OPERATIONS)},
        "components": {"schemas": {f"Thing{number}": thing(number) for number in range(100)}},
    }
    return json.loads(json.dumps(document))  # with no shared parts, which YAML would write as aliases


def write_tools(folder, *tools):
    (folder / "tools").mkdir()
    for tool in tools:
        (folder / "tools" / f"{tool['name']}.yaml").write_text(json.dumps(tool))


async def load_large_api(folder, suffix):
    write_tools(folder, {"name": "api", "openapi": f"../api.{suffix}"})
    with (folder / f"api.{suffix}").open("w") as file:
        (json.dump if suffix == "json" else YAML().dump)(large_api(), file)
    async with Engine(folder) as engine:
        started, cpu = time.perf_counter(), time.process_time()
        count = len((await engine.catalog()).services.tools.names())
        took_s, cpu_s = time.perf_counter() - started, time.process_time() - cpu
        print(f"{count} operations in {suffix}: {took_s:.2f} s, {cpu_s:.2f} s CPU")


async def call_many(engine, name, calls):
    """Each call is a run. Gives their latencies in ms."""
    slots = asyncio.Semaphore(IN_FLIGHT)

    async def call():
        async with slots:
            started = time.perf_counter()
            run = await settle(engine, await RunService(engine).call_tool(name, {"order": "A17"}))
            assert run.status == "succeeded"
            return (time.perf_counter() - started) * 1000

    return await asyncio.gather(*(call() for _ in range(calls)))


async def move_a_route(folder, calls):
    moved = set()

    async def answer(request):
        return web.Response(status=404) if request.path in moved else web.json_response({"late": True})

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    governed = {"effect": "read", "sla": {"availability": 0.99}, "fallback": {"value": None}}
    write_tools(folder, *({"name": name, "endpoint": f"{url}/{name}", **governed} for name in ("moving", "steady")))
    async with Engine(folder) as engine:
        await call_many(engine, "steady", IN_FLIGHT)
        for state, paths in (("healthy", []), ("moved", ["/moving"])):
            moved.update(paths)
            cpu = time.process_time()
            _, steady = await asyncio.gather(call_many(engine, "moving", calls), call_many(engine, "steady", calls))
            cpu_ms = (time.process_time() - cpu) * 1000 / (2 * calls)
            p95 = statistics.quantiles(steady, n=20)[-1]
            print(f"neighbour {state}: p95 {p95:.1f} ms; {cpu_ms:.2f} ms CPU a run, the mock server's included")
    await runner.cleanup()


async def main(calls=2000):
    for measure, argument in ((load_large_api, "json"), (load_large_api, "yaml"), (move_a_route, int(calls))):
        with tempfile.TemporaryDirectory() as folder:
            await measure(Path(folder), argument)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
