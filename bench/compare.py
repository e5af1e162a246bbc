"""Hames beside LangGraph and DBOS, with fsync on for all. docs/benchmarks.md gives the method."""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = HERE / ".venv/bin/python"
NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "DO_NOT_TRACK": "1"}


class Work(NamedTuple):
    title: str
    shown: Callable[[float], str] = "{:,.0f}".format
    is_rate: bool = True


def as_ms(rate):
    return f"{1000 / rate:.1f}"


WORK = {
    "chain": Work("One run of 200 steps (steps/s)"),
    "fan": Work("1,000 concurrent runs of 3 steps (runs/s)"),
    "triage": Work("Model, 200 ms tool, decision; 512 in flight (runs/s)"),
    "crowd": Work("CPU of a turn: 100 agents of 10 tool calls (ms)", as_ms),
    "long": Work("CPU of a turn: one agent of 200 calls (ms)", as_ms),
    "disk": Work("Disk for those 1,301 turns (MB)", lambda size: f"{size / 1e6:.1f}", is_rate=False),
}
CONTENDERS = [("langgraph", "read"), ("dbos", "read"), ("hames", "read"), ("hames", "once")]


def install_peers():
    uv = Path(sys.executable).with_name("uv")
    if not PEERS_PYTHON.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, HERE / ".venv"], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", PEERS_PYTHON, "-r", HERE / "peers.txt"], check=True)


@contextlib.contextmanager
def mocks():
    with subprocess.Popen([sys.executable, HERE / "mocks.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@contextlib.contextmanager
def fresh_database(server_url):
    import asyncpg

    async def execute(sql):
        connection = await asyncpg.connect(server_url)
        await connection.execute(sql)
        await connection.close()

    name = f"bench_{uuid.uuid4().hex}"
    asyncio.run(execute(f"CREATE DATABASE {name}"))
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        asyncio.run(execute(f"DROP DATABASE {name} WITH (FORCE)"))


def measure(contender, effect, work, mocks_url, postgres):
    python = sys.executable if contender == "hames" else PEERS_PYTHON
    database = fresh_database(postgres) if postgres else contextlib.nullcontext("")
    # Beside the checkout, since /tmp may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=HERE, prefix=".run-") as folder, database as url:
        env = os.environ | NO_TELEMETRY | {"BENCH_EFFECT": effect, "BENCH_MOCKS": mocks_url, "BENCH_POSTGRES": url}
        env["BENCH_KEY"] = f"sk-{uuid.uuid4().hex}"
        command = [python, HERE / f"contenders/with_{contender}.py", work]
        printed = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(printed.split()[-1])


def compare(work, repeats, mocks_url, postgres):
    """Contenders take turns, so that a slow minute hits them all."""
    title, shown, is_rate = WORK[work]
    rounds = [
        [measure(*each, work, mocks_url, postgres) for each in CONTENDERS] for _ in range(repeats if is_rate else 1)
    ]
    figures = list(map(statistics.median, zip(*rounds, strict=True)))
    peers, ours = figures[:2], figures[2:]
    ratios = [figure / max(peers) if is_rate else min(peers) / figure for figure in ours]
    cells = [
        *map(shown, peers),
        *(f"{shown(figure)} ({ratio:.1f}x)" for figure, ratio in zip(ours, ratios, strict=True)),
    ]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORK, action="append", help="by default, all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--postgres", metavar="URL", help="a server on which the benchmark may create databases")
    options = parser.parse_args()
    install_peers()
    print("| Work | LangGraph | DBOS | Hames, `read` | Hames, `once` |\n|---|---|---|---|---|", flush=True)
    with mocks() as mocks_url:
        for work in options.work or WORK:
            compare(work, options.repeats, mocks_url, options.postgres)


if __name__ == "__main__":
    main()
