import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.chat_server import ChatServer, call

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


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
    project.write({"workflows/refund.py": blocks("tutorial.md", "python")[2]})
    done = [project.cli(*shlex.split(line)[2:]) for line in blocks("tutorial.md", "console")[0].splitlines()]
    assert [each.returncode for each in done] == [3, 0, 0]
    assert "A17 was paid, and rated 5" in done[1].stdout
    assert (project.folder / "payments.log").read_text() == "A17\n"


def test_the_examples_of_durable_python(tmp_path):
    assert [printed_by(source, tmp_path) for source in blocks("python.md", "python")] == [
        "vendor 7 sent a contract\n",
        "",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
