import asyncio
import fcntl
import shutil
from pathlib import Path

import pytest

from hames import File

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")

PROBE = """
import json, os, socket, sys
args = json.load(sys.stdin)

def works(action, *values):
    try:
        return bool(action(*values))
    except OSError:
        return False

json.dump({
    "wrote": [path for path in args["write"] if works(lambda: open(path, "w").write("x"))],
    "read": [path for path in args["read"] if works(lambda: open(path, "rb").read())],
    "connected": works(socket.create_connection, ("127.0.0.1", args["port"])),
    "env": dict(os.environ),
}, sys.stdout)
"""


def command(words, **keys):
    return {"name": "t", "command": words, "effect": "read", "retries": 0, **keys}


@pytest.mark.parametrize("sandbox", [True, {"read": [".."]}])
async def test_a_command_has_its_scratch_folder_and_nothing_else(desk, site, monkeypatch, sandbox):
    monkeypatch.setenv("PARENT_ONLY", "1")
    desk.write("tools/probe.txt", PROBE)
    desk.write(".env", "KEY=secret")
    settings = 'store = "sqlite:///hames.db"'
    await desk.open(command("python3 probe.txt", env={"NAMED": 1}, sandbox=sandbox), settings=settings)
    secrets = [str(desk.folder / name) for name in (".env", "hames.toml", "hames.db", "hames.db-wal")]
    script = str(desk.folder / "tools/probe.txt")
    outside = [str(desk.folder / "new"), str(desk.folder / "tools/new"), script, "/new", "/dev/new"]
    assert all(Path(path).read_bytes() for path in secrets[:2])

    seen = await desk.output("t", {"write": ["note", *outside], "read": [script, *secrets], "port": site.port})
    assert (seen["wrote"], seen["read"], seen["connected"]) == (["note"], [script], False)
    assert set(seen["env"]) - {"PWD", "SHLVL", "_"} == {"NAMED", "PATH", "HOME", "TMPDIR", "LANG"}


async def test_naming_a_secret_file_does_not_make_it_readable(desk):
    desk.write(".hames/hames.db", "journal")
    await desk.open(command("cat ../.hames/hames.db"))
    assert "No such file" in (await desk.error("t"))["message"]


async def test_the_same_probe_gets_through_with_the_sandbox_off(desk, site):
    desk.write("tools/probe.txt", PROBE)
    desk.write(".env", "KEY=secret")
    await desk.open(command("python3 probe.txt", sandbox=False))
    seen = await desk.output("t", {"write": ["new"], "read": ["../.env"], "port": site.port})
    assert (seen["wrote"], seen["read"], seen["connected"]) == (["new"], ["../.env"], True)


async def test_output_that_is_not_utf8_is_kept_as_a_file(desk):
    await desk.open(command(["printf", r"\304\343\272\303"]))
    assert (await desk.output("t"))["size"] == 4


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_the_whole_process_tree_ends(desk, until, ending):
    """A grandchild in a session of its own holds a lock for as long as it lives."""
    desk.write("tools/lock", "")
    lock = desk.folder / "tools/lock"
    await desk.open(command(["sh", "-c", f"setsid flock {lock} sleep 600 & sleep 600"], timeout=300))
    record = await desk.rig.start(desk.calling("t"))
    await until(lambda: is_locked(lock))
    if ending == "timeout":
        desk.rig.clock.advance(300)
        assert (await desk.rig.settle(record.id))["error"]["code"] == "timeout"
    else:
        assert (await desk.rig.cancel(record.id))["status"] == "cancelled"
    await until(lambda: not is_locked(lock))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["python3", "-c", "bytearray(200 * 2**20)"], "MemoryError"),
        (["yes"], "over the limit of 100,000 bytes"),
        (["sh", "-c", "head -c 3000000 /dev/zero > big"], "No space left"),
        (["no-such-program"], "not found"),
    ],
)
async def test_limits_and_failures_are_named(desk, words, message):
    tool = command(words, effect="once", sandbox={"memory_mb": 100, "scratch_mb": 1})
    await desk.open(tool, settings="tools.max_reply_bytes = 100_000")
    assert message in (await desk.error("t"))["message"]


async def test_arguments_reach_a_command_as_json_whatever_their_size(desk):
    await desk.open(command("cat"), command("echo plain", name="deaf"))
    args = {"text": "$(id); 你好" * 50_000}
    assert await asyncio.gather(desk.output("t", args), desk.output("deaf", args)) == [args, "plain"]


async def test_without_bubblewrap_nothing_runs(desk, monkeypatch):
    await desk.open(command(["/bin/sh", "-c", "echo > ran"]))
    monkeypatch.setenv("PATH", str(desk.folder))
    message = (await desk.error("t"))["message"]
    assert "apt-get install bubblewrap" in message
    assert "sandbox = false" in message
    assert not (desk.folder / "tools/ran").exists()


PYTHON_TOOL = """
from pathlib import Path
import hames
from ._marks import END

@hames.tool(effect="read", sandbox=True, retries=0)
def peek(path: str, note: hames.File) -> hames.File:
    print("noise")
    return hames.File(Path(path).read_bytes() + note.data + END, "seen.txt")
"""


async def call_in(project, name, args):
    return await project.settle((await (await project.runs()).call_tool(name, args)).id)


async def test_a_python_tool_can_be_sandboxed(project):
    files = {
        "tools/peek.py": PYTHON_TOOL,
        "tools/_marks.py": "END = b'.'",
        "tools/data.txt": "data",
        ".env": "K=secret",
    }
    project.write(files)
    run = await call_in(project, "peek", {"path": str(project.folder / "tools/data.txt"), "note": File(b"!")})
    assert await (await project.engine()).store.blobs.get("default", run["output"]["file"]) == b"data!."
    run = await call_in(project, "peek", {"path": str(project.folder / ".env"), "note": File(b"!")})
    assert "FileNotFoundError" in run["error"]["message"]


async def test_a_sandboxed_effect_has_its_idempotency_key(project):
    source = "import hames\n@hames.tool(effect='once', sandbox=True)\ndef pay(): return hames.idempotency_key()"
    project.write({"tools/pay.py": source})
    run = await call_in(project, "pay", {})
    [intent] = await project.events(run, "step.intent")
    assert run["output"] == intent.data["key"]


async def test_a_commands_script_is_not_imported_into_the_worker(project):
    script = "import os; assert os.getcwd() == '/scratch'; print(7)"
    project.write({"tools/seven.py": script, "tools/seven.yaml": "{name: seven, command: python3 ./seven.py}"})
    assert (await call_in(project, "seven", {}))["output"] == 7


BUSY_TOOL = """
import hames

@hames.tool(effect="read", sandbox=True, retries=1)
def busy():
    raise hames.ToolError("busy", code="busy", details={"queue": 3}, retryable=True)
"""


async def test_a_tool_error_leaves_the_sandbox_whole(project):
    project.write({"tools/busy.py": BUSY_TOOL})
    run = await call_in(project, "busy", {})
    [failure] = await project.events(run, "step.failed")
    assert failure.data["error"]["details"] == {"queue": 3}
    assert [attempt["code"] for attempt in failure.data["detail"]["attempts"]] == ["busy"]
