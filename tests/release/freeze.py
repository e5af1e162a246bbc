"""Freeze a store that today's Hames wrote: `python -m release.freeze`, in tests/.

Run it last before a release. It replaces stores/VERSION of the installed version, and never touches another. A new
version starts from the project of the one before; add to that project, and to CASES, whatever is newly stored.
"""

import asyncio
import json
import shutil
import socket
import sys
import tempfile
import zipfile
import zlib
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import apsw

from release.frozen import EXPORT, STORE_FILE, STORES, finish, ledger, look_at, open_project, thaw

# A run's id is its program's name and its case. An agent's timer is the reminder of its `signal` case.
CASES = {
    "file": ["finished", "signal", "approval", "timer", "doubt", "killed", "failed"],
    "python": ["finished", "signal", "approval", "timer", "doubt", "killed", "resent"],
    "agent": ["signal", "doubt", "killed"],
}
THREAD = ["agent-finished", "agent-approval", "agent-queued"]
ARCHIVED = "python-archived"
# The store is dumped while these calls hang, which is what a kill leaves behind.
HANGING = {"killed": "charge", "resent": "reserve"}
LEFT_BY_RUNS = shutil.ignore_patterns("__pycache__", ".hames", "archive", "ledger.txt", EXPORT)


async def freeze(scratch):
    target = STORES / version("hames")
    latest = max(STORES.iterdir(), key=lambda folder: [int(part) for part in folder.name.split(".")])
    project = open_project(shutil.copytree(latest / "project", scratch / "live", ignore=LEFT_BY_RUNS))
    frozen = scratch / "frozen"
    try:
        ids = await start_runs(project)
        expected = {
            "api_key": await (await project.engine()).store.keys.create("default", "ana", ["buyer"]),
            "frozen_at": project.clock.now(),
            "runs": {id: await look_at(project, id) for id in ids},
        }
        shutil.copytree(project.folder, frozen / "project", ignore=shutil.ignore_patterns("__pycache__", ".hames"))
        dump(project.folder / STORE_FILE, frozen / "store.sql")
    finally:
        await project.restart()

    project = thaw(frozen, scratch / "thawed", expected["frozen_at"])
    try:
        expected["endings"] = {id: await finish(project, id) for id in ids}
        expected["model_calls"] = len(project.models["default"].requests)
    finally:
        await project.restart()
    (frozen / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", "utf-8")
    refuse_traces(frozen, scratch / "thawed" / STORE_FILE, [str(scratch), sys.prefix, socket.gethostname()])
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(frozen, target)
    print(f"Froze {len(ids)} runs in {target}")


async def start_runs(project):
    engine = await project.engine()

    async def start(id, thread=None):
        program, case = id.split("-")
        message = f"Order {id}" if program == "agent" else None
        caller = engine.caller("ana", ["buyer"])
        await project.start(program, {"order": id}, message=message, id=id, thread=thread, caller=caller)
        while case in HANGING and (HANGING[case], id) not in [line[:2] for line in ledger(project)]:
            await asyncio.sleep(0.01)
        if case not in (*HANGING, "queued"):
            await project.settle(id)
        return id

    ids = [await start(ARCHIVED)]
    project.cli("archive", "--older-than", "0s", check=True)
    ids += [await start(id, thread="chat") for id in THREAD]
    ids += [await start(f"{program}-{case}") for program, cases in CASES.items() for case in cases]
    project.cli("export", "file-finished", "--to", EXPORT, check=True)
    return ids


def dump(store, file):
    """As SQL in which JSON stays readable. It is loaded again, to see that every value is the same."""
    with closing(apsw.Connection(str(store))) as database, database, closing(apsw.Connection(":memory:")) as loaded:
        schema = [sql for (sql,) in database.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")]
        tables = contents(database)
        inserts = [
            f"INSERT INTO {table} VALUES ({', '.join(map(literal, row))})" for table in tables for row in tables[table]
        ]
        file.write_text("".join(f"{sql};\n" for sql in ("BEGIN", *schema, *inserts, "COMMIT")), "utf-8")
        loaded.execute(file.read_text("utf-8"))
        assert repr(contents(loaded)) == repr(tables)


def contents(database):
    tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name").fetchall()
    return {table: database.execute(f"SELECT * FROM {table}").fetchall() for (table,) in tables}


def literal(value):
    if isinstance(value, bytes) and (text := value.decode(errors="replace")).isprintable() and text.encode() == value:
        return f"CAST({literal(text)} AS BLOB)"
    return repr(value) if isinstance(value, float) else apsw.format_sql_value(value)


def refuse_traces(frozen, store, traces):
    """Nothing of this machine may be in a file, a blob or an archived run."""
    with closing(apsw.Connection(str(store))) as database:
        parts = [zlib.decompress(data) for (data,) in database.execute("SELECT data FROM blobs WHERE length(data)")]
    parts += [path.read_bytes() for path in frozen.rglob("*") if path.is_file() and path.suffix != ".zip"]
    for path in frozen.rglob("*.zip"):
        with zipfile.ZipFile(path) as bundle:
            parts += map(bundle.read, bundle.namelist())
    if found := [trace for trace in traces if any(trace.encode() in part for part in parts)]:
        sys.exit(f"the store holds {found}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(freeze(Path(folder)))
