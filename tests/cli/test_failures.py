"""What the command line says under a failed run."""

import shlex
import shutil

import pytest

from hames.cli.report import own_frame

PYTHON = """\
import json

import hames

@hames.workflow
async def body(ctx: hames.Context) -> str:
    return {}["x"]

def parse():
    return json.loads("{")

@hames.workflow
async def step(ctx: hames.Context) -> str:
    return await ctx.step("s", parse, effect="read")

@hames.workflow
async def handler(ctx: hames.Context) -> str:
    try:
        return await ctx.step("s", parse, effect="read")
    except hames.StepError:
        return [][0]

@hames.workflow
async def caller(ctx: hames.Context) -> str:
    return await ctx.tool("greet", {})
"""
GREET = "{name: greet, effect: read, retries: 0, command: [%s]}"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "place"), [("body", "7, in body"), ("step", "10, in parse"), ("handler", "21, in handler")]
)
def test_a_python_failure_names_the_users_line_and_no_fork(project, name, place):
    project.write({"workflows/w.py": PYTHON, "tools/greet.yaml": GREET % "'false'"})
    for said in (project.cli("run", name, "--id", "a").stderr, project.cli("show", "a").stdout):
        assert f"  at {project.folder / 'workflows/w.py'}:{place}\n" in said
        assert ("hames retry a" in said, "started with" in said) == (True, False)
    if name != "body":
        assert "w.py:10, in parse" in project.cli("show", "a", "--at", "s").stdout


def test_the_users_frame_is_found_in_another_machines_traceback():
    def traceback(*files):
        frames = "".join(f'  File "{file}", line 3, in f\n    f()\n' for file in files)
        return f"Traceback (most recent call last):\n{frames}"

    ours = ["/srv/hames/src/hames/kernel/steps.py", "/srv/hames/src/hames/context.py"]
    others = ["/v/site-packages/a.py", "/usr/lib/python3.12/json/decoder.py", "<string>", "<frozen os>"]
    assert own_frame(traceback(*ours, "/srv/hames/tools/t.py", *ours, *others)) == "/srv/hames/tools/t.py:3, in f"
    assert own_frame(traceback(*ours, *others)) is None


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["graph", "caller"])
def test_the_printed_fork_goes_on_with_a_mended_file(project, name):
    graph = "{dag: {name: graph}, tasks: [{name: x, type: tool, tool: greet}]}"
    project.write({"workflows/w.py": PYTHON, "workflows/graph.yaml": graph, "tools/greet.yaml": GREET % "'false'"})
    assert project.cli("run", name, "--id", "a").returncode == 1
    project.write({"tools/greet.yaml": GREET % "echo, mended"})
    advice = project.cli("retry", "a").stderr.splitlines()[-1]
    assert "the definition files that the run started with" in advice
    forked = project.cli(*shlex.split(advice.partition(": hames ")[2]))
    assert (forked.returncode, "mended" in forked.stdout) == (0, True), forked.stderr


@pytest.mark.heavy
def test_a_failure_outside_any_task_offers_no_fork(project):
    graph = "{dag: {name: w, output: '{{ 1 / t }}'}, tasks: [{name: t, type: value, value: 0}]}"
    project.write({"workflows/w.yaml": graph})
    said = project.cli("run", "w").stderr
    assert ("start a new run" in said, "hames fork" in said) == (True, False), said


@pytest.mark.heavy
async def test_a_failed_run_is_shown_without_its_archive(project):
    project.write({"workflows/w.py": PYTHON, "hames.toml": '[archive]\nurl = "cold"'})
    await project.run("body", id="a")
    assert project.cli("archive", "--older-than", "0", "--json").json == {"archived": 1}
    shutil.rmtree(project.folder / "cold")
    shown = project.cli("show", "a")
    assert (shown.returncode, "KeyError" in shown.stdout) == (0, True), shown.stderr
