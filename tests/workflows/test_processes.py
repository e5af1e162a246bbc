"""Through the command line, with a real process killed and a real model asked."""

import subprocess
import time

import pytest

TOOLS = """
    import time
    from pathlib import Path

    import hames


    def write(text):
        with Path("ledger").open("a") as ledger:
            ledger.write(text + "\\n")


    @hames.tool(effect="once")
    def note(text: str) -> str:
        write(text)
        return text


    @hames.tool(effect="read")
    def hang(text: str) -> str:
        if text == "b" and not Path("hanging").exists():
            Path("hanging").touch()
            time.sleep(100)
        return text
"""
OUTER = """
    dag: {name: outer}
    tasks:
      - {name: each, type: workflow, workflow: inner, for_each: [a, b, c], concurrency: 1, params: {text: "{{ item }}"}}
      - {name: done, type: tool, tool: note, args: {text: "{{ each | join }}"}, approval: true}
"""
INNER = """
    dag: {name: inner, output: "{{ held }}"}
    tasks:
      - {name: noted, type: tool_node, tool: note, args: {text: "{{ .input.text }}"}}
      - {name: held, type: tool, tool: hang, args: {text: "{{ .input }}"}}
"""


@pytest.mark.heavy
def test_a_run_killed_inside_a_nested_item_goes_on_with_no_effect_doubled_or_lost(project):
    project.write({"tools/ledger.py": TOOLS, "workflows/outer.yaml": OUTER, "workflows/inner.yaml": INNER})
    with subprocess.Popen(project.command("run", "outer", "--id", "one"), cwd=project.folder) as process:
        while process.poll() is None and not (project.folder / "hanging").exists():
            time.sleep(0.02)
        process.kill()
    resumed = project.cli("resume", "one", "--json")
    assert (resumed.returncode, resumed.json["tasks"]) == (3, {"each": "succeeded", "done": "waiting"})
    assert project.cli("approve", "one", "--json").json["output"] == {"each": ["a", "b", "c"], "done": "abc"}
    assert (project.folder / "ledger").read_text().split() == ["a", "b", "c", "abc"]


TRIAGE = """
    dag: {name: triage}
    tasks:
      - {name: rate, type: llm, prompt_template: "Rate the tone: I want a refund!", max_tokens: 60}
      - {name: route, type: decision, prompt_template: "Who should refund an invoice?", min: 1, max: 1}
      - {name: billing, type: value, value: "{{ rate.tone == 'angry' }}", on_demand: true}
      - {name: support, type: value, value: "{{ rate.tone }}", on_demand: true}
"""


@pytest.mark.heavy
def test_a_real_model_keeps_to_an_inferred_schema_and_to_its_options(project, llama_url):
    settings = f'[models.default]\nprovider = "openai"\nmodel = "small"\nbase_url = "{llama_url}"'
    project.write({"hames.toml": settings, "workflows/triage.yaml": TRIAGE})
    run = project.cli("run", "triage", "--json").json
    assert run["output"]["rate"]["tone"] in ("angry", "other")
    assert sorted(run["tasks"][option] for option in ("billing", "support")) == ["skipped", "succeeded"]
