"""What users' type checkers make of the public API."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from hames.api.agent import AgentArguments
from hames.api.model import ModelOptions
from hames.definitions.agents import AgentTable
from hames.definitions.base import written_fields
from hames.definitions.models import ModelSpec
from hames.definitions.tools import NamedTool
from hames.tools.python import ToolOptions

ROOT = Path(__file__).parents[2]
MISTAKES = Path(__file__).with_name("mistakes.py")
# The docs' programs import this as a module of the reader's own.
SHOP = """
def pay_out(order: dict) -> str:
    return "paid"

def cancel(order_id: str, reason: str, idempotency_key: str) -> dict:
    return {}
"""
# mypy would take over a minute to read these, and only the guide to other frameworks uses their types.
SLOW_TO_READ = """a2a ag_ui agents anthropic google huggingface_hub langchain langchain_core langgraph markitdown
mcp numpy openai opentelemetry pydantic_ai temporalio"""


def mypy(folder):
    unread = ",".join(f"{package}.*" for package in SLOW_TO_READ.split())
    (folder / "mypy.ini").write_text(f"[mypy]\n[mypy-{unread}]\nfollow_imports = skip\nfollow_imports_for_stubs = true")
    command = [sys.executable, "-m", "mypy", "--check-untyped-defs", "--output=json", "."]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    found = [json.loads(line) for line in printed.splitlines() if line]
    return {(Path(each["file"]).name, each["line"]): each["message"] for each in found if each["severity"] == "error"}


def pyright(folder):
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, "."]
    found = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)["generalDiagnostics"]
    errors = [each for each in found if each["severity"] == "error"]
    return {(Path(each["file"]).name, each["range"]["start"]["line"] + 1): each["message"] for each in errors}


def programs_in_the_docs():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        blocks = re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(), re.S | re.M)
        for number, block in enumerate(blocks, 1):
            yield f"{page.stem.replace('-', '_')}_{number}.py", textwrap.dedent(block)


@pytest.mark.heavy
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_the_planted_mistakes_are_found_and_the_docs_and_the_web_example_pass(checker, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # It would ask the package index for a newer version.
    example = (ROOT / "src/hames/examples/web_support/app.py").read_text()
    programs = {**dict(programs_in_the_docs()), "app.py": example, "shop.py": SHOP, MISTAKES.name: MISTAKES.read_text()}
    if checker is mypy:  # pyright alone checks that guide.
        programs = {name: source for name, source in programs.items() if not name.startswith("frameworks_")}
    for name, source in programs.items():
        (tmp_path / name).write_text(source)
    lines = enumerate(programs[MISTAKES.name].splitlines(), 1)
    planted, found = (
        {(MISTAKES.name, number) for number, line in lines if line.endswith("# mistake")},
        checker(tmp_path),
    )
    assert {place: message for place, message in found.items() if place not in planted} == {}
    assert found.keys() == planted
    assert len(planted) >= 12


@pytest.mark.parametrize(
    ("options", "spec", "others"),
    [
        (ToolOptions, NamedTool, set()),
        (AgentArguments, AgentTable, {"name", "stages"}),
        (ModelOptions, ModelSpec, {"model", "fallback"}),
    ],
)
def test_the_typed_keywords_are_the_keys_of_the_files(options, spec, others):
    assert options.__optional_keys__ ^ written_fields(spec).keys() == others
