"""A release's store, as it lies in stores/VERSION.

project/        its files, its archive, an exported run, and ledger.txt: every call that its tools had seen
store.sql       the SQLite store
expected.json   how its runs looked, and how that release ended them
"""

import hashlib
import json
import runpy
import shutil
from contextlib import closing
from pathlib import Path

import apsw

from hames.testing import MovableClock, ScriptedModel
from support.project import TestProject

STORES = Path(__file__).with_name("stores")
STORE_FILE = ".hames/hames.db"
EXPORT = "exported.json"
LATER_S = 10 * 365 * 86400


def open_project(folder, now=None):
    project = TestProject(folder)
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


async def look_at(project, id):
    """The run as users see it, and a digest of its journal with every blob loaded."""
    control = (await project.engine()).control
    events = [[event.seq, event.kind, event.path, event.at, event.data] for event in await project.events(id)]
    digest = hashlib.sha256(json.dumps(events, sort_keys=True).encode()).hexdigest()
    return await control.view(await project.record(id)) | {"journal": digest}


async def finish(project, id):
    """Give the run whatever it waits for, until it ends."""
    run = await project.settle(id)
    if run["status"] == "failed":
        run = await project.retry(id)
    while kinds := {wait["kind"] for wait in run["waits"]}:
        if "in_doubt" in kinds:
            run = await project.resolve(id, "done", "charged, says a person")
        elif "approval" in kinds:
            run = await project.approve(id)
        else:
            assert "signal" in kinds, run["waits"]
            run = await project.signal(id, "papers", "签好了")
    return {"status": run["status"], "output": run["output"], "error": run["error"]}


def ledger(project):
    """Each call that the tools have seen, as (action, order, idempotency key)."""
    return [tuple(line.split()) for line in (project.folder / "ledger.txt").read_text().splitlines()]
