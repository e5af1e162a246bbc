import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import hames
from hames.cli.files import read_file
from hames.cli.terminal import as_json, table
from hames.cli.values import parse_params
from hames.definitions.loading.documents import parse_document
from hames.definitions.schema.checks import violations
from hames.definitions.schema.editors import editor_schema
from hames.errors import UsageError
from hames.evals.datasets import read_cases


def offered(done, command):
    """The arguments of a command that `done` printed."""
    return shlex.split(
        next(line for line in done.stderr.splitlines() if f"hames {command} " in line).split("hames ", 1)[1]
    )


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "hames", "--help"], capture_output=True, text=True)
    assert done.returncode == 0
    assert "Start a workflow or an agent" in done.stdout
    assert not {"typer", "pydantic", "asyncio"} & set(done.stderr.split())


def test_bad_usage_exits_with_2_and_one_json_document(shop):
    for args, cause in [
        (["rn"], "did you mean 'run'"),
        (["run"], "Missing argument"),
        (["run", "echo", "-p", "count=x"], "count"),
    ]:
        done = shop.cli("--json", *args)
        assert (done.returncode, cause in done.json["error"]["message"], cause in done.stderr) == (2, True, True)


def test_the_printed_command_continues_a_run_from_any_folder(shop, tmp_path):
    first = shop.cli("--project", shop.folder, "run", "pay", "-p", "amount=500", "--json", cwd=tmp_path)
    assert (first.returncode, first.json["tasks"]) == (3, {"amount": "succeeded", "send": "waiting"})
    assert ["succeeded", "amount"] in [line.split()[:2] for line in first.stderr.splitlines()]
    second = shop.cli(*offered(first, "approve"), "--json", "--user", "ana", cwd=tmp_path)
    assert (second.returncode, second.json["output"]) == (0, {"paid": 500})
    assert "a tool's own chatter" in second.stderr
    assert "Paid 500" in second.stderr
    assert shop.cli(*offered(first, "reject")).returncode == 2
    events = shop.cli("events", first.json["id"], "--json").json
    assert [event["data"]["by"] for event in events if event["kind"] == "mail.answer"] == ["ana"]


def test_detach_prints_only_the_id_of_a_run_that_has_ended(shop):
    assert shop.cli("run", "echo", "--id", "a").stdout == "{}\n"
    assert shop.cli("run", "echo", "--id", "a", "--detach").stdout == "a\n"


@pytest.mark.heavy
def test_detach_then_signal(shop):
    assert shop.cli("run", "papers", "--id", "合同 1", "--detach").stdout == "合同 1\n"
    waiting = shop.cli("resume", "合同 1")
    assert (waiting.returncode, offered(waiting, "signal")) == (3, ["signal", "合同 1", "signed", "JSON"])
    done = shop.cli("signal", "合同 1", "signed", '{"by": "李"}')
    assert (done.returncode, json.loads(done.stdout)) == (0, {"by": "李"})


@pytest.mark.heavy
def test_a_failure_is_shown_as_text_and_can_be_retried(shop):
    failed = shop.cli("run", "flaky", "--id", "-1")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "[bold]not[/] \\u001b[2Jyet" in failed.stderr
    shop.write({"mended": ""})
    done = shop.cli(*offered(failed, "retry"))
    assert (done.returncode, done.stdout) == (0, "mended\n")


@pytest.mark.heavy
def test_files_go_in_and_come_out(shop):
    shop.write({"in/报告.csv": b"\xff\x00", "other/报告.csv": "second", "out/报告.csv": "the user's own"})
    done = shop.cli("run", "echo", "-p", "a=@in/报告.csv", "-p", "b=@other/报告.csv", "--out", "out", "--json")
    assert done.json["output"]["a"] | {"file": ""} == {
        "file": "",
        "name": "报告.csv",
        "content_type": "text/csv",
        "size": 2,
    }
    renamed = json.dumps({"a": done.json["output"]["a"] | {"name": "../../.env"}})
    assert shop.cli("run", "echo", "--params", renamed, "--out", "out").returncode == 0
    saved = {file.name: file.read_bytes() for file in (shop.folder / "out").iterdir()}
    assert saved == {
        "报告.csv": b"the user's own",
        "报告-2.csv": b"\xff\x00",
        "报告-3.csv": b"second",
        "env": b"\xff\x00",
    }


@pytest.mark.heavy
def test_an_id_that_exists_follows_its_run_or_conflicts(shop):
    codes = [shop.cli("run", "pay", "--id", "a", "-p", f"amount={amount}").returncode for amount in (5, 5, 6)]
    assert (codes, (shop.folder / "ledger").read_text()) == ([0, 0, 2], "5\n")


@pytest.mark.heavy
def test_an_effect_in_doubt_is_resolved(shop):
    shop.write({"crash": ""})
    assert shop.cli("run", "pay", "--id", "a", "-p", "amount=5").returncode == 9
    blocked = shop.cli("resume", "a", "--json")
    assert (blocked.returncode, blocked.json["waits"][0]["kind"]) == (3, "in_doubt")
    assert shop.cli("resolve", "a", "--retry", "--fail").returncode == 2
    done = shop.cli(*offered(blocked, "resolve")[:-1], '{"paid": 5}', "--json")
    assert (done.returncode, done.json["output"], (shop.folder / "ledger").read_text()) == (0, {"paid": 5}, "5\n")


@pytest.mark.heavy
async def test_reject_cancel_list_and_show(shop):
    shop.write({"hames.toml": "roles.clerk.permissions = ['run:*']"})
    for id in "ab":
        await shop.run("pay", {"amount": 500}, id=id)
    await shop.restart()
    assert "runs:approve" in shop.cli("approve", "a", "--role", "clerk").stderr
    assert shop.cli("reject", "a", "--json").json["tasks"]["send"] == "skipped"
    assert shop.cli("cancel", "b").returncode == 1
    assert [line.split()[:3] for line in shop.cli("list").stdout.splitlines()[1:]] == [
        ["b", "pay", "cancelled"],
        ["a", "pay", "succeeded"],
    ]
    assert [run["id"] for run in shop.cli("list", "--status", "cancelled", "--json").json] == ["b"]
    shown = shop.cli("show", "b")
    assert (shown.returncode, "cancelled" in shown.stdout, shop.cli("show", "c").returncode) == (0, True, 2)


@pytest.mark.heavy
def test_list_with_a_user_lists_only_their_runs(shop):
    for user in ("ana", "bob"):
        shop.cli("run", "echo", "--id", user, "--user", user)
    assert [run["id"] for run in shop.cli("list", "--user", "bob", "--json").json] == ["bob"]
    assert [run["id"] for run in shop.cli("list", "--json").json] == ["bob", "ana"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("list", 0),
        ("show a", 2),
        ("approve a", 2),
        ("replay a", 2),
        ("export a --to a.json", 2),
        ("keys list", 0),
        ("rollout status", 0),
        ("tools list", 0),
        ("run typo", 2),
    ],
)
@pytest.mark.heavy
def test_a_command_in_the_wrong_folder_leaves_nothing_there(project, line, code):
    assert (project.cli(*line.split()).returncode, list(project.folder.iterdir())) == (code, [])


def test_check_finds_everything_at_once_and_stores_nothing(shop):
    shop.write({"hames.toml": "stor = 1", "tools/bad.py": "def (", "tools/bad.yaml": "name: ["})
    shop.write({"workflows/w.yaml": "{dag: {name: w}, tasks: [{name: t, type: tool, tool: pai}]}"})
    done = shop.cli("check", "--json")
    files = {problem["file"] for problem in done.json["problems"]}
    assert (done.returncode, files) == (2, {"hames.toml", "tools/bad.py", "tools/bad.yaml", "workflows/w.yaml"})
    assert "did you mean 'pay'" in done.stderr
    assert not (shop.folder / ".hames").exists()


def test_check_warns_of_a_dollar_budget_that_no_price_can_count(shop):
    entry = 'provider = "openai"\nmodel = "own"\nbase_url = "http://127.0.0.1:1/v1"\n'
    shop.write(
        {
            "hames.toml": f"[models.default]\n{entry}[models.priced]\n{entry}price = {{input = 1, output = 2}}",
            "agents/a.yaml": "agent: {name: a, budget: {usd: 1}}",
            "agents/priced.yaml": "agent: {name: priced, model: priced, budget: {usd: 1}}",
            "agents/tokens.yaml": "agent: {name: tokens, budget: {tokens: 1000}}",
            "workflows/w.yaml": "{dag: {name: w, budget: {usd: 1}}, tasks: [{name: t, type: llm, prompt_template: x}]}",
        }
    )
    done = shop.cli("check", "--json")
    warned = [(each["file"], each["place"]) for each in done.json["warnings"] if "no price" in each["message"]]
    assert done.returncode == 0
    assert warned == [("agents/a.yaml", "agent.budget.usd"), ("workflows/w.yaml", "dag.budget.usd")]


@pytest.mark.heavy
def test_check_shows_inferred_schemas_and_graph_draws(shop):
    rate = {"name": "rate", "type": "llm", "prompt_template": "Rate it"}
    alert = {"name": "alert", "type": "value", "value": 1, "condition": "{{ rate.tone == 'bad' }}"}
    shop.write({"workflows/w.yaml": json.dumps({"dag": {"name": "w"}, "tasks": [rate, alert]})})
    done = shop.cli("check")
    assert (done.returncode, '["bad", "other"]' in done.stdout) == (0, True)
    assert shop.cli("graph", "w", "--format", "mermaid").stdout.startswith("flowchart")


@pytest.mark.parametrize(
    ("field", "values", "expected"),
    [
        (None, ["007"], "007"),
        (None, ["a=b"], "a=b"),
        (None, ["@@ana"], "@ana"),
        ({"type": "string"}, ["true"], "true"),
        ({"type": "string"}, ["a", "b"], "b"),
        ({"type": "integer"}, ["7"], 7),
        ({"type": "integer", "minimum": 9}, ["7"], 7),
        ({"type": "number"}, ["NaN"], "NaN"),
        ({"$ref": "#/$defs/flag"}, ["false"], False),
        ({"enum": [1, "2"]}, ["2"], "2"),
        ({"type": "array"}, ['[1, "a"]'], [1, "a"]),
        ({"type": "array"}, ["a"], ["a"]),
        ({"type": "array", "items": {"type": "integer"}}, ["1", "2"], [1, 2]),
        ({"type": "string"}, ["@data.json"], '{"n": 1}'),
        ({"required": ["n"], "type": "object"}, ["@data.json"], {"n": 1}),
    ],
)
def test_a_param_is_text_unless_its_schema_says_otherwise(field, values, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.json").write_text('\ufeff{"n": 1}')
    schema = field and {"properties": {"k": field}, "$defs": {"flag": {"type": "boolean"}}}
    assert parse_params([f"k={value}" for value in values], '{"k": 0, "j": 1}', schema) == {"k": expected, "j": 1}


def test_bad_params_name_their_cause():
    for pairs, document, cause in [
        (["k"], None, "K=V"),
        (["k=@nowhere"], None, "nowhere"),
        ([], "[]", "object"),
        ([], "{", "not JSON"),
    ]:
        with pytest.raises(UsageError, match=cause):
            parse_params(pairs, document, None)
    with pytest.raises(UsageError, match="larger than the limit"):
        read_file(Path("/dev/zero"))


def test_every_mistake_on_a_datasets_line_is_named(tmp_path):
    (tmp_path / "cases.jsonl").write_text('{"params": 1, "answers": [{"tool": "x"}]}')
    with pytest.raises(UsageError, match=r"line 1: params: .*; answers.0: an answer is an object"):
        read_cases(tmp_path / "cases.jsonl")


def test_no_escape_reaches_the_terminal_and_json_stays_the_same():
    text = "\x1b]0;title\x07 \x9b31m \u202e \ud800 \r 中"
    assert json.loads(as_json(text)) == text
    assert as_json(text).isprintable()
    assert table([("中文", "a\nb"), ("abc", "\x1b")]) == "中文  a b\nabc   \\u001b"
    assert table([("e\u0301", "a"), ("e", "b")]) == "e\u0301  a\ne  b"


def test_editor_schemas_take_the_examples_and_refuse_a_typo():
    kinds = {"workflows": "workflow", "agents": "agent", "tools": "tool"}
    files = [file for file in Path(hames.__file__).parent.glob("examples/**/*") if file.suffix in (".toml", ".yaml")]
    assert files
    for file in files:
        content = parse_document(file.name, file.read_text()).content
        assert violations(editor_schema(kinds.get(file.parent.name, "settings")), content) == [], file
    task = {"name": "t", "type": "tool_node", "tool": "x", "approval": True, "retries": "${RETRIES}"}
    assert violations(editor_schema("workflow"), {"dag": {"name": "w", "version": 2}, "tasks": [task]}) == []
    assert violations(editor_schema("workflow"), {"dag": {"name": "w"}, "tasks": [task | {"url": "x"}]})


def test_an_option_after_the_command_wins_over_the_same_one_before(shop):
    done = shop.cli("--user", "ana", "--json", "run", "pay", "-p", "amount=500", "--user=bob")
    assert json.loads(done.stdout)["user"] == "bob"
