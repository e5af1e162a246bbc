"""The walk of docs/evals.md, from a failed run to a regression test, on real processes."""

import json

import pytest

from hames.testing import replay
from support.chat_server import ChatServer

ROUTE = """
    dag: {name: route, version: "VERSION", output: "{{ team }}"}
    tasks:
      - name: team
        type: llm
        prompt_template: "PROMPT {{ params.ticket }}"
        assert: "{{ output == 'billing' }}"
"""


@pytest.mark.heavy
def test_from_a_failed_run_to_a_regression_test(project):
    def hames(*args, code=0):
        done = project.cli(*args)
        assert done.returncode == code, done.stderr
        return done

    def write(version, prompt):
        project.write({f"workflows/{version}.yaml": ROUTE.replace("VERSION", version).replace("PROMPT", prompt)})

    with ChatServer(lambda body: "billing" if "One word" in str(body) else "Well, it depends.") as server:
        project.write({"hames.toml": f'[models.default]\nmodel = "any"\nbase_url = "{server.url}"\n'})
        write("1", "Which team?")
        hames("run", "route", "-p", "ticket=kim@example.org paid twice", "--id", "t1", code=1)
        [step] = hames("show", "t1", "--at", "team", "--json").json["at"]["steps"]
        assert step["output"]["message"]["content"] == "Well, it depends."
        assert step["sent"] == server.requests
        write("2", "Which team? One word.")
        assert "{+One word. +}" in hames("replay", "t1", "--version", "2", code=1).stdout
        assert hames("fork", "t1", "--at", "team", "--version", "2", "--id", "fixed").stdout == "billing\n"
        hames("export", "--name", "route", "--format", "dataset", "--to", "cases.jsonl")
        both = "--version", "2", "--version", "1"
        report = hames("eval", "route", "cases.jsonl", *both, "--threshold", "0.5", "--json", code=1).json
        assert [(each["label"], each["passed"]) for each in report["variants"]] == [("route@2", 2), ("route@1", 0)]
    hames("export", "fixed", "--to", "tests/fixed.json", "--redact", "email")
    assert "kim@" not in json.dumps(json.loads((file := project.folder / "tests/fixed.json").read_text()))
    assert replay(file, project.folder) == "billing"
    assert hames("replay", "tests/fixed.json", "--json").json["same"]
    assert "10% of new runs, by user, get version 2" in hames("rollout", "start", "route", "2").stdout
