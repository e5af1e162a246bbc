"""A release's store, as it lies in stores/VERSION.

project/        its files, its archive, an exported run, and ledger.txt: every call that its tools had seen
store.sql       the SQLite store
expected.json   how its runs, its eval and its rollout looked, and how that release ended the runs
"""

import hashlib
import json
import runpy
import shutil
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import apsw

from hames.evals.results import newest_evals, report_eval
from hames.store.commits import GroupCommit
from hames.store.drivers.postgres import PostgresDatabase
from hames.store.drivers.schema import describe_tables, migrate
from hames.store.drivers.sqlite import SqliteDatabase
from hames.store.maintenance.backup import _copy_table
from hames.testing import MovableClock, ScriptedModel
from support.project import TestProject

STORES = Path(__file__).with_name("stores")
STORE_FILE = ".hames/hames.db"
EXPORT = "exported.json"
LATER_S = 10 * 365 * 86400
DEPOT = "north-yard"  # the value of a variable, which the store holds only masked


def open_project(folder, now=None):
    project = TestProject(folder)
    project.write({".env": f"DEPOT={DEPOT}"})
    project.clock = MovableClock(now)
    project.models["default"] = ScriptedModel(runpy.run_path(folder / "model.py")["reply"])
    return project


def thaw(frozen, folder, frozen_at):
    """A copy in `folder`, ten years on. That clock is the only one that its runs see, whatever today's date."""
    shutil.copytree(frozen / "project", folder)
    (folder / STORE_FILE).parent.mkdir()
    with closing(apsw.Connection(str(folder / STORE_FILE))) as database:
        database.execute((frozen / "store.sql").read_text("utf-8"))
    return open_project(folder, frozen_at + LATER_S)


async def move_to_postgres(project, url):
    """Give `url` the tables that the thawed store's release made on PostgreSQL, and the store's rows."""
    source, target = SqliteDatabase(project.folder / STORE_FILE), PostgresDatabase(url)
    await target.connect()
    released = {version for (version,) in await source.read("SELECT version FROM schema_versions")}
    shutil.copytree(
        files("hames.store") / "migrations",
        scripts := project.folder / ".hames/migrations",
        ignore=lambda _, names: [name for name in names if int(name[:4]) not in released],
    )
    await migrate(target, GroupCommit(target), scripts)
    theirs = await describe_tables(target)

    async def copy(reading, writing):
        for table, columns in (await describe_tables(source)).items():
            if common := {name: kind for name, kind in theirs.get(table, {}).items() if name in columns}:
                await _copy_table(reading, writing, table, common)

    await source.transact(lambda reading: target.transact(lambda writing: copy(reading, writing)))
    await source.close()
    await target.close()


async def look_at(project, id):
    """The run as users see it, and a digest of its journal with every blob loaded."""
    events = [[event.seq, event.kind, event.path, event.at, event.data] for event in await project.events(id)]
    digest = hashlib.sha256(json.dumps(events, sort_keys=True).encode()).hexdigest()
    return await (await project.runs()).show(id) | {"journal": digest}


async def figures(project):
    engine = await project.engine()
    evals = await newest_evals(engine.store, "default", 10, None)
    reports = [await report_eval(engine.store, "default", each["id"]) for each in evals]
    return {"evals": reports, "rollouts": await engine.rollouts.report()}


async def finish(project, id):
    """Give the run whatever it needs, until it ends. `needed` lists that, so that a question asked again shows."""
    run, needed = await project.settle(id), []
    if run["status"] in ("failed", "cancelled"):
        run, needed = await project.retry(id), ["retry"]
    while run["waits"]:
        [kind] = {wait["kind"] for wait in run["waits"]} - {"timer"}
        needed.append(kind)
        if kind == "in_doubt":
            run = await project.resolve(id, "done", "charged, says a person")
        elif kind == "child":
            await finish(project, f"{id}/shipment")
            run = await project.settle(id)
        elif kind == "approval":
            run = await project.approve(id)
        else:
            assert kind == "signal", run["waits"]
            run = await project.signal(id, "papers", "签好了")
    return {"status": run["status"], "output": run["output"], "error": run["error"], "needed": needed}


def ledger(project):
    """Each call that the tools have seen, as (action, order, idempotency key)."""
    return [tuple(line.split()) for line in (project.folder / "ledger.txt").read_text().splitlines()]
