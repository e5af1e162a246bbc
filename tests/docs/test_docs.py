"""Every example in the manual is run, loaded or parsed. None of them reaches beyond a local stand-in."""

import ast
import asyncio
import inspect
import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from hames.cli.command import _load
from hames.definitions.base import Known
from hames.definitions.loading.documents import parse_document
from hames.definitions.loading.project import Project, check_project
from hames.definitions.settings import Settings, load_settings
from hames.runtime.objects import PythonObjects
from support.chat_server import ChatServer, call

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What a block that shows only part of a file leaves out.
REST_OF_FILE = {
    "workflows": {"dag": {"name": "example"}, "tasks": [{"name": "only", "type": "value", "value": 1}]},
    "agents": {"agent": {"name": "example", "instructions": "Help."}},
    "tools": {"name": "example", "endpoint": "http://127.0.0.1/"},
}
PETSTORE = "{openapi: 3.1.0, paths: {/pets: {get: {operationId: findPets}}}}"


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", (ROOT / "docs" / page).read_text(), re.S | re.M)
    return [textwrap.dedent(block) for block in found]


def every_block(language, but=()):
    return [
        pytest.param(block, id=f"{page.name}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, language), 1)
        if page.name not in but
    ]


def every_command():
    lines = [line for page in PAGES for block in blocks(page, "console") for line in re.findall(r"(?m)^\$ (.*)", block)]
    lines += [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    return [found[1] for line in lines if (found := re.match(r"(?:\w+=\S+ )*hames (.*?)(?: [>|] .*)?$", line))]


def printed_by(source, folder):
    done = subprocess.run([sys.executable, "-c", source], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("step", "replies", "expected"),
    [
        (0, [{"tone": "unhappy"}], "unhappy\n"),
        (1, [call("find_order", order_id="A17"), "It has shipped."], "answered It has shipped.\n"),
    ],
)
def test_the_tutorial_s_first_steps(tmp_path, step, replies, expected):
    with ChatServer(*replies) as server:
        source = blocks("tutorial.md", "python")[step].replace('provider="local"', f'"m", base_url="{server.url}"')
        assert printed_by(source, tmp_path) == expected


def test_the_tutorial_s_durable_run(project):
    [source] = blocks("tutorial.md", "python")[2:]
    project.write({"workflows/refund.py": source})
    done = [project.cli(*shlex.split(line)[2:]) for line in blocks("tutorial.md", "console")[0].splitlines()]
    assert [each.returncode for each in done] == [3, 0, 0]
    assert "A17 was paid, and rated 5" in done[1].stdout
    assert (project.folder / "payments.log").read_text() == "A17\n"


def test_the_examples_of_durable_python(tmp_path):
    assert [printed_by(source, tmp_path) for source in blocks("python.md", "python")] == [
        "vendor 7 sent a contract\n",
        "",
    ]


def test_the_programs_of_the_guide_to_embedding(tmp_path):
    (tmp_path / "hames.toml").write_text(blocks("app.md", "toml")[0])
    assert [printed_by(source, tmp_path) for source in blocks("app.md", "python")] == [
        """{"text":"It has shipped."}\nIt has shipped.\n['user', 'assistant']\n[True]\n""",
        "",
        "42\n",
        "Hello\n",
    ]


def test_the_programs_of_the_guide_to_runs_that_work_together(tmp_path):
    printed = [printed_by(source, tmp_path) for source in blocks("together.md", "python")]
    assert printed == ["charged\nrefunded ch_1\nfailed\n", ""]


def test_the_readme_s_crash(project):
    project.write({"workflows/checkout.py": blocks(ROOT / "README.md", "python")[0]})
    lines, printed = blocks(ROOT / "README.md", "console")[0].splitlines(), ""
    for command, expected in zip(lines[::2], lines[1::2], strict=True):
        done = project.cli(*shlex.split(command)[2:])
        assert expected in done.stdout + done.stderr
        printed += done.stdout + done.stderr
    assert printed.count("charged A17") == 1


@pytest.mark.parametrize(
    "source", every_block("python", but=("README.md", "tutorial.md", "python.md", "together.md", "app.md"))
)
def test_other_python_runs(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HAMES_KEY", "a key")
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace())
    names = {}
    with ChatServer(lambda _: {"tone": "happy"}) as server:
        source, names_a_server = re.subn(r"https?://[^/\"']+", server.origin, source)
        outcome = eval(compile(source, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)
    PythonObjects().add(names.values())  # as a project does, which checks their signatures
    assert bool(server.requests) == bool(names_a_server)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        pytest.param(kind, *each.values, id=f"{kind}-{each.id}")
        for kind in ("toml", "yaml")
        for each in every_block(kind)
    ],
)
def test_files_load(project, language, text):
    content = parse_document(f"example.{language}", text).content
    if content.keys() <= Settings.model_fields.keys():
        project.write({f"hames.{language}": text})
    else:
        kind = (
            "workflows" if {"dag", "tasks"} & {*content} else "agents" if {"agent", "stages"} & {*content} else "tools"
        )
        rest = {} if "name" in content else REST_OF_FILE[kind]
        project.write({f"{kind}/example.yaml": json.dumps(rest | content), "apis/petstore.yaml": PETSTORE})
        project.write({"hames.toml": '[knowledge.handbook]\npath = "docs"'})
    loaded = Project(project.folder, load_settings(project.folder, for_replay=True))  # which makes up each ${NAME}
    words = ["default", *re.findall(r"[\w.]+", text)]  # whatever it calls is taken to exist
    assert check_project(loaded, Known(words, words, words, words))[0] == []


@pytest.mark.parametrize("line", every_command())
def test_commands_parse(line):
    name, *words = shlex.split(line, comments=True)
    command = _load(name)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context(name, words).args == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
