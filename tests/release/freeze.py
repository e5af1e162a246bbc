"""Freeze a store that today's Hames wrote: `python -m release.freeze`, in tests/.

Run it last before a release. It replaces stores/VERSION of the installed version, and never touches another. A new
version starts from the project of the one before; add what is newly stored to it, and to cases.py or records.py.
"""

import asyncio
import json
import shutil
import socket
import sys
import tempfile
import traceback
import zipfile
import zlib
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import apsw

from hames.journal.compression import decompress_event
from hames.journal.events import Kind
from release.cases import start_runs
from release.frozen import DEPOT, EXPORT, STORE_FILE, STORES, figures, finish, look_at, open_project, thaw
from release.records import add_records, add_sent_bodies, read_records

LEFT_BY_RUNS = shutil.ignore_patterns("__pycache__", ".hames", "archive", "ledger.txt", "refunds.txt", EXPORT)
NOT_KEPT = shutil.ignore_patterns("__pycache__", ".hames", ".env")
# FTS5 makes its own tables, and triggers fill the keyword index again as the passages are loaded.
OURS = "name NOT GLOB 'passage_terms_*'"


async def freeze(scratch):
    target = STORES / version("hames")
    latest = max(STORES.iterdir(), key=lambda folder: [int(part) for part in folder.name.split(".")])
    project = open_project(shutil.copytree(latest / "project", scratch / "live", ignore=LEFT_BY_RUNS))
    frozen = scratch / "frozen"
    try:
        sent = await add_sent_bodies(project)
        ids = await start_runs(project)
        await add_records(project)
        expected = {
            "api_key": await (await project.engine()).store.keys.create("default", "ana", ["buyer"]),
            "frozen_at": project.clock.now(),
            "runs": {id: await look_at(project, id) for id in ids},
            "figures": await figures(project),
            "sent": sent,
        }
        refuse_gaps(project.folder / STORE_FILE)
        shutil.copytree(project.folder, frozen / "project", ignore=NOT_KEPT)
        dump(project.folder / STORE_FILE, frozen / "store.sql")
    finally:
        await project.restart()

    project = thaw(frozen, scratch / "thawed", expected["frozen_at"])
    try:
        expected["endings"] = {id: await finish(project, id) for id in ids}
        expected["model_calls"] = len(project.models["default"].requests)
        expected["records"] = await read_records(project)
    finally:
        await project.restart()
    (frozen / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", "utf-8")
    refuse_traces(frozen, scratch / "thawed" / STORE_FILE, [str(scratch), sys.prefix, socket.gethostname(), DEPOT])
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(frozen, target)
    print(f"Froze {len(ids)} runs in {target}")


def refuse_gaps(store):
    """Checked here and not by a test, since an old store cannot hold the kinds that were added after it."""
    with closing(apsw.Connection(str(store))) as database:
        held = {kind for (kind,) in database.execute("SELECT kind FROM events")}
    if missing := [str(kind) for kind in Kind if kind not in held]:
        sys.exit(f"the store has no event of the kinds {missing}; add a case to cases.py")


def dump(store, file):
    """As SQL in which JSON stays readable. It is loaded again, to see that every value is the same."""
    with closing(apsw.Connection(str(store))) as database, database, closing(apsw.Connection(":memory:")) as loaded:
        schema = [sql for (sql,) in database.execute(f"SELECT sql FROM sqlite_master WHERE sql IS NOT NULL AND {OURS}")]
        schema.append("INSERT INTO passage_terms (passage_terms, rank) VALUES ('secure-delete', 1)")
        tables = contents(database)
        inserts = [
            f"INSERT INTO {table} VALUES ({', '.join(map(literal, row))})" for table in tables for row in tables[table]
        ]
        file.write_text("".join(f"{sql};\n" for sql in ("BEGIN", *schema, *inserts, "COMMIT")), "utf-8")
        loaded.execute(file.read_text("utf-8"))
        assert repr(contents(loaded)) == repr(tables)


def contents(database):
    tables = database.execute(
        f"SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'passage_terms' AND {OURS} ORDER BY name"
    ).fetchall()
    return {table: database.execute(f"SELECT * FROM {table}").fetchall() for (table,) in tables}


def literal(value):
    if isinstance(value, bytes) and (text := value.decode(errors="replace")).isprintable() and text.encode() == value:
        return f"CAST({literal(text)} AS BLOB)"
    return repr(value) if isinstance(value, float) else apsw.format_sql_value(value)


def refuse_traces(frozen, store, traces):
    """Nothing of this machine, and no secret, may be in a file, a blob or an archived run."""
    with closing(apsw.Connection(str(store))) as database:
        parts = [zlib.decompress(data) for (data,) in database.execute("SELECT data FROM blobs WHERE length(data)")]
        parts += [decompress_event(data) for (data,) in database.execute("SELECT data FROM events")]
    parts += [path.read_bytes() for path in frozen.rglob("*") if path.is_file() and path.suffix != ".zip"]
    for path in frozen.rglob("*.zip"):
        with zipfile.ZipFile(path) as bundle:
            parts += map(bundle.read, bundle.namelist())
    if found := [trace for trace in traces if any(trace.encode() in part for part in parts)]:
        sys.exit(f"the store holds {found}")


if __name__ == "__main__":
    # A whole traceback would name this machine's folders.
    without_frames = mock.patch("traceback.format_exception", lambda error, **_: traceback.format_exception_only(error))
    with tempfile.TemporaryDirectory() as folder, without_frames:
        asyncio.run(freeze(Path(folder)))
