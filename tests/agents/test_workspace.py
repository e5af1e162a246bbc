import asyncio
import json
import os
import shutil

import pytest

import hames
from hames.runs.recordings import recording_of
from hames.store.maintenance.erasure import erase_run
from hames.testing import ScriptedModel

call = ScriptedModel.call
needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
KEYS = 'builtins = ["files", "shell"]'


def write(path, content="x"):
    return call("write_file", path=path, content=content)


def shell(command):
    return call("shell", command=command)


def last(shop):
    return json.loads(shop.results()[-1])


async def test_the_file_tools(shop):
    edits = [
        call("edit_file", path="./notes/计划.md", old_text=old, new_text=new)
        for old, new in (("a\nb", "A\nB"), ("c", "C"))
    ]
    looks = [
        call("list_files", path="notes"),
        call("search_files", pattern="^[BC]"),
        call("read_file", path="notes/计划.md"),
    ]
    shop.define([write("notes/计划.md", "\ufeffa\r\nb\r\nc\r\n"), write("top")], edits, looks, "Done.", keys=KEYS)
    run = await shop.say()
    listed, found, text = shop.results()[-3:]
    assert json.loads(listed) == [{"path": "notes/计划.md", "size": 12}] and text == "A\r\nB\r\nC\r\n"
    assert [each["line"] for each in json.loads(found)] == [2, 3]
    assert await shop.files(run) == {"notes/计划.md": "\ufeffA\r\nB\r\nC\r\n".encode(), "top": b"x"}
    assert await shop.replays(run)


async def test_bad_calls_change_nothing(shop):
    paths = ["../x", "a/../../x", "/etc/hostname", "", ".", "a\0b", "x" * 300, "a/b/c", "a"]
    others = [
        call("read_file", path="../hames.toml"),
        call("read_file", path="a/bb"),
        call("search_files", pattern="("),
    ]
    others += [call("edit_file", path="a/b", old_text=old, new_text="") for old in ("x", "y")]
    shop.define(write("a/b", "xx"), [*map(write, paths), *others], "Done.", keys=KEYS)
    run = await shop.say()
    codes = [json.loads(result)["error"]["code"] for result in shop.results()[1:]]
    assert codes == ["bad_path"] * 10 + ["not_found"] + ["bad_arguments"] * 3 and await shop.files(run) == {
        "a/b": b"xx"
    }


async def test_its_size_is_limited(shop):
    calls = write("big", "x" * 2**20), write("more"), write("big"), write("b"), write("c")
    shop.define(*calls, "Done.", keys=KEYS + "\nworkspace = { max_mb = 1, max_files = 2 }", context_window=10**7)
    assert await shop.files(await shop.say()) == {"b": b"x", "big": b"x"}
    assert ["workspace_full" in result for result in shop.results()] == [False, True, False, False, True]


async def test_it_lasts_through_turns_restarts_and_pruning_and_is_each_threads_own(shop, store_url):
    shop.project.write({"hames.toml": f'store = "{store_url}"'})
    read = call("read_file", path="a")
    shop.define(write("a", "kept"), "1", "2", read, "3", read, "4", keys=KEYS)
    first = await shop.say(thread="t")
    await shop.say(thread="t")
    await shop.project.restart()
    await erase_run((await shop.project.engine()).store, await shop.project.record(first))
    await shop.say(thread="t")
    assert shop.results()[-1] == "kept"
    await shop.say(thread="other")
    assert "not_found" in shop.results()[-1]


async def test_a_fork_and_an_export_have_the_files_and_an_erase_removes_them(shop):
    replies = write("old", "from turn 1"), "1", write("new", "from turn 2"), write("late"), "2"
    shop.define(*replies, call("read_file", path="old"), "Forked.", keys=KEYS)
    await shop.say(thread="t")
    run = await shop.say(thread="t")
    engine, runs = await shop.project.engine(), await shop.project.runs()
    exported = await recording_of(engine, await shop.project.record(run))
    assert {b"from turn 1", b"from turn 2"} <= {file.data for file in exported.files}
    late = (await runs.workspaces.of_run(run["id"]))["late"]
    fork = await shop.fork(run, "turn#2")
    await runs.threads.delete("t")
    assert (
        await shop.files(fork) == {"new": b"from turn 2", "old": b"from turn 1"} and shop.results()[-1] == "from turn 1"
    )
    assert await runs.workspaces.of_thread("t") == {}
    await erase_run(engine.store, await shop.project.record(fork))
    with pytest.raises(hames.UsageError, match="no file"):
        await runs.download(late)


async def test_sub_agents_share_it_even_after_a_resume_has_skipped_them(shop):
    shop.project.write({"agents/scribe.toml": '[agent]\nname = "scribe"\nbuiltins = ["files"]'})
    replies = call("scribe", message="Write"), write("a", "shared"), "Written.", call("refund", amount=500)
    shop.define(*replies, call("read_file", path="a"), "Done.", tools=["scribe", "refund"], keys=KEYS)
    run = await shop.say()
    await shop.project.restart()
    await shop.project.approve(run)
    assert shop.results()[-1] == "shared"


async def test_the_files_among_the_params_are_put_in():
    model = ScriptedModel(call("read_file", path="data.csv"), lambda request: request.prompt)
    agent = hames.Agent("a", model=model, builtins=["files"])
    assert (await agent.run("Go", {"table": hames.File(b"1,2", "../data.csv", "text/csv")})).output == "1,2"


@needs_bubblewrap
async def test_the_shell_works_on_the_files(shop):
    first = shell(
        "mkdir -p out empty; tr a-z A-Z <in >out/大; rm in; printf 'echo ran' >run; chmod +x run; ln run copy; exit 3"
    )
    shop.define(write("in", "abc"), first, shell("./run; cd empty && echo $PWD >&2"), "Done.", keys=KEYS)
    run = await shop.say()
    assert json.loads(shop.results()[1])["exit_code"] == 3
    assert last(shop) == {"exit_code": 0, "output": "ran\n/workspace/empty\n"}
    assert await shop.files(run) == {"copy": b"echo ran", "out/大": b"ABC", "run": b"echo ran"} and await shop.replays(
        run
    )


@needs_bubblewrap
async def test_parallel_commands_lose_no_change(shop):
    shop.define([shell(f"echo {number} >>log") for number in range(5)], "Done.", keys=KEYS)
    assert sorted((await shop.files(await shop.say()))["log"].split()) == [b"0", b"1", b"2", b"3", b"4"]


@needs_bubblewrap
async def test_the_shell_has_no_network_and_no_link_or_path_leaves(shop, site):
    shop.project.write({".env": "KEY=hunter2-secret", "private.txt": "private"})
    folder = shop.project.folder
    command = f"cat {folder}/.env {folder}/private.txt; env; echo x >{folder}/made; ln -s {folder}/private.txt link; "
    command += f"mkfifo pipe; echo >/dev/tcp/127.0.0.1/{site.port} && echo connected"
    shop.define(shell(command), call("read_file", path="link"), "Done.", keys=KEYS)
    run = await shop.say()
    result = json.loads(shop.results()[0])
    assert not any(word in result["output"] for word in ("hunter2", "private\n", "connected"))
    assert "'link'" in result["not_kept"] and "not_found" in shop.results()[1]
    assert await shop.files(run) == {} and not (folder / "made").exists()


@needs_bubblewrap
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("sleep 60", "timeout"),
        ("head -c 50000000 /dev/zero >big", "workspace_full"),
        ("truncate -s 100G sparse", "workspace_full"),
        ("head -c 500000 /dev/zero >b; for n in 1 2 3; do ln b b$n; done", "workspace_full"),
        ("kill -9 $PPID", "command_failed"),
    ],
)
async def test_a_command_that_breaks_a_limit_changes_nothing(shop, command, code):
    timeout = 0.3 if code == "timeout" else 60
    shop.define(
        write("a"),
        shell(f"rm a; {command}"),
        "Done.",
        keys=f"{KEYS}\nworkspace = {{ max_mb = 1, timeout = {timeout} }}",
    )
    assert await shop.files(await shop.say()) == {"a": b"x"} and last(shop)["error"]["code"] == code


@needs_bubblewrap
async def test_long_output_keeps_both_ends_and_a_process_left_running_holds_nothing_up(shop):
    keys = KEYS + "\ncontext = { result_tokens = 200000 }"
    shop.define(shell("sleep 600 & seq 200000"), "Done.", keys=keys, context_window=10**6)
    await shop.say()
    output = last(shop)["output"]
    assert output.startswith("1\n2\n") and output.endswith("200000\n") and "[...]" in output and len(output) < 100_100


@needs_bubblewrap
async def test_a_command_that_is_cut_off_leaves_no_half_made_edit(shop):
    shop.define(write("log", ""), shell("echo one >>log; sleep 0.5; echo two >>log"), "Done.", keys=KEYS)
    id = await shop.project.start("support", message="Go")
    while len(shop.model.requests) < 2:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    await shop.project.restart()
    assert await shop.files(await shop.project.settle(id)) == {"log": b"one\ntwo\n"}


@needs_bubblewrap
async def test_the_shell_runs_a_skills_script(shop):
    shop.project.write(
        {"skills/a/SKILL.md": "---\nname: a\ndescription: b\n---\nRun it.", "skills/a/go.py": "print(6 * 7)"}
    )
    shop.define(shell("python /scratch/skills/a/go.py"), "Done.", keys=KEYS + '\nskills = "../skills"')
    await shop.say()
    assert last(shop)["output"] == "42\n"


async def test_without_bubblewrap_no_command_runs(shop, monkeypatch):
    monkeypatch.setitem(os.environ, "PATH", "")
    shop.define(shell("true"), "Done.", keys=KEYS)
    await shop.say()
    assert last(shop)["error"]["code"] == "no_sandbox"


@pytest.mark.parametrize("thread", [None, "t"])
async def test_it_and_the_conversation_last_through_generations(shop, thread):
    @hames.workflow
    async def rounds(ctx: hames.Context, number: int = 0) -> None:
        if number != 1:
            await ctx.agent("support", f"Round {number}", remember=thread is not None)
        if number < 3:
            await ctx.continue_as_new({"number": number + 1})

    shop.project.objects.append(rounds)
    shop.define(write("a"), "0", write("b"), "2", "3", keys=KEYS)
    run = await (await shop.project.runs()).settled(await shop.project.start("rounds", thread=thread))
    assert list(await shop.files(run)) == ["a", "b"] and ("Round 0" in shop.text()) == (thread is not None)


async def test_a_fork_has_the_threads_files_even_if_only_a_sub_agent_uses_them(shop):
    shop.project.write({"agents/scribe.toml": '[agent]\nname = "scribe"\nbuiltins = ["files"]'})
    reads = call("scribe", message="Read"), call("read_file", path="a"), lambda request: request.prompt, "Done."
    shop.define("Hello.", *reads, tools=["scribe"])
    await (await shop.project.runs()).workspaces.write("t", "a", b"uploaded")
    fork = await shop.fork(await shop.say(thread="t"), "turn#1")
    assert shop.offered() == ["scribe"] and shop.results() == ["uploaded"] and await shop.replays(fork)


async def test_different_files_of_one_name_are_all_kept(shop):
    old, new, third = (hames.File(data, "report.csv") for data in (b"old", b"new", b"third"))
    shop.define("Done.", keys=KEYS)
    run = await shop.project.run("support", {"old": old, "later": [new, third], "key": hames.File(b"k", "key")})
    assert await shop.files(run) == {
        "old/report.csv": b"old",
        "later/1/report.csv": b"new",
        "later/2/report.csv": b"third",
        "key": b"k",
    }
