"""What telemetry costs: on a run's path, afterwards for metrics, and afterwards for a trace that is kept.

    python bench/telemetry.py [--runs 500]

The events of real runs, with two tool calls each, are fed to it again. The OTLP receiver is in the same process.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from hames.runs.following import settle
from hames.runs.service import RunService

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hames.definitions.settings import load_settings
from hames.runtime.engine import Engine
from hames.telemetry.observer import Telemetry
from support.project import TestProject
from support.watched import FILES, Receiver


async def replay(engine, commits):
    """Microseconds of CPU for each event: on the path, and after it."""
    telemetry = Telemetry(engine.host, load_settings(engine.folder), engine.folder)
    observe, count = engine.host.observers.pop(), sum(len(events) for _, events in commits)
    started = time.process_time()
    for commit in commits:
        observe(*commit)
    observed = time.process_time()
    await telemetry.flush()
    flushed = time.process_time()
    await telemetry.close()
    return [round(took_s / count * 1e6, 2) for took_s in (observed - started, flushed - observed)]


async def main(runs):
    with tempfile.TemporaryDirectory() as folder:
        project, commits = TestProject(Path(folder)), []
        project.write(FILES)
        async with Receiver() as receiver, Engine(folder) as engine:
            engine.host.observers[:] = [lambda *commit: commits.append(commit)]
            started = await asyncio.gather(*(RunService(engine).start("order", {"order": "a"}) for _ in range(runs)))
            await asyncio.gather(*(settle(engine, run) for run in started))
            on_path, counting = await replay(engine, commits)
            project.write({"hames.toml": f'[telemetry]\notlp_endpoint = "{receiver.url}"\nsample_rate = 1'})
            _, tracing = await replay(engine, commits)
    figures = {"on_the_path": on_path, "metrics": counting, "metrics_and_every_trace": tracing}
    print(json.dumps({"runs": runs, "spans": len(receiver.spans), "cpu_us_per_event": figures}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    asyncio.run(main(parser.parse_args().runs))
