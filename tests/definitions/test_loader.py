import json
import textwrap

import pytest

from hames.definitions.base import Known
from hames.definitions.loading.project import Project, check_project, load_project, python_files
from hames.definitions.loading.sources import MAX_FILE_BYTES
from hames.definitions.schema.checks import check_params
from hames.definitions.settings import Settings, load_settings
from hames.definitions.templates.render import guard, render
from hames.errors import DefinitionError, UsageError

GREET = """\
[dag]
name = "greet"
description = "问候"

[[tasks]]
name = "say"
type = "llm"
prompt_file = "../prompts/say.txt"
system = '''
你好
again'''
"""
CHARGE = "name: charge\nendpoint: https://pay.example.com/charges\neffect: once\n"


@pytest.fixture
def write(tmp_path):
    def write_files(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return tmp_path

    return write_files


def load(folder, sources=None):
    return load_project(folder, load_settings(folder), sources)


def problems(folder):
    project = Project(folder, Settings())
    known = Known([tool.name for tool in project.tools], [], [], ["default"])
    return [str(problem) for problem in check_project(project, known)[0]]


def one_task(**keys):
    return json.dumps({"dag": {"name": "w"}, "tasks": [{"name": "t", "type": "value", **keys}]})


def test_an_empty_folder_is_a_project_with_the_embedded_model(tmp_path):
    project = load(tmp_path)
    assert (list(project.workflows), project.settings.models["default"].provider) == ([], "local")


def test_a_bom_and_crlf_change_nothing(write):
    files = {
        "hames.toml": '[roles."客服"]\npermissions = ["run:*"]\n',
        ".env": "KEY=秘密的钥匙\nOTHER=1\n",
        "workflows/问候.toml": GREET,
        "prompts/say.txt": "说 {{ .params.word }}\n",
        "tools/charge.yaml": CHARGE + "description: |\n  收费\n  ${KEY}\n",
    }
    clean = load(write(files))
    saved_on_windows = load(write({path: "\ufeff" + text.replace("\n", "\r\n") for path, text in files.items()}))
    assert saved_on_windows.sources == clean.sources
    assert saved_on_windows.settings == clean.settings
    assert saved_on_windows.tools.get("charge").description == "收费\n秘密的钥匙\n"
    assert saved_on_windows.workflows.get("greet").tasks[0].prompt_file == "说 {{ params.word }}\n"


def test_a_snapshot_stands_in_for_the_files(write):
    folder = write({"workflows/greet.toml": GREET, "prompts/say.txt": "old", ".env": "KEY=first-key"})
    write({"tools/charge.yaml": CHARGE + "headers: {Key: '${KEY}'}"})
    sources = load(folder).sources
    write({"workflows/greet.toml": "broken", "prompts/say.txt": "new", ".env": "KEY=second-key"})
    project = load(folder, sources)
    assert project.workflows.get("greet").tasks[0].prompt_file == "old"
    assert project.tools.get("charge").headers == {"Key": "second-key"}
    assert "first-key" not in json.dumps(sources)


def test_every_problem_is_reported_at_once_with_its_place(write):
    folder = write(
        {
            "workflows/a.toml": """\
                [dag]
                name = "a"
                timeot = "3m"

                [[tasks]]
                name = "x"
                type = "tool"
                tol = "charge"
                args = { text = '''
                [[tasks]]
                {{ y }}''' }

                [[tasks]]
                name = "y"
                type = "llm"
                prompt_template = "{{ x }}"
                model = "big"
                approval = { wen = true }

                [[tasks]]
                name = "z"
                type = "llm"
                prompt_template = "{{ x "

                [[tasks]]
                name = "q"
                type = "tool"

                [[tasks]]
                name = "r"
                type = "tool"
                tool = "nope"
                depends_on = ["q", "zz"]
                """,
            "workflows/b.toml": '[dag]\nname = "b\n',
            "tools/charge.yaml": CHARGE.replace("once", "onse") + "sla:\n  p95_latency: 3\n",
        }
    )
    expected = [
        "tools/charge.yaml: line 5, sla.p95_latency: unknown key 'p95_latency'; did you mean 'p95_latency_ms'?",
        "tools/charge.yaml: line 3, effect: must be 'read', 'idempotent' or 'once', not 'onse'",
        "workflows/a.toml: line 3, dag.timeot: unknown key 'timeot'; did you mean 'timeout'?",
        "line 8, tasks[x].tol: unknown key 'tol'; did you mean 'tool'?",
        "line 18, tasks[y].approval.wen: unknown key 'wen'; did you mean 'when'?",
        "line 23, tasks[z].prompt_template: bad template",
        "line 25, tasks[q].tool: this key is required",
        "line 17, tasks[y].model: unknown model 'big'",
        "line 32, tasks[r].tool: unknown tool 'nope'",
        "unknown task 'zz'",
        "cycle",
        "workflows/b.toml: line 2, column 10: not valid TOML",
    ]
    found = problems(folder)
    assert [part for part in expected if not any(part in line for line in found)] == []
    assert len(found) == len(expected), found


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 30))
BAD_FILES = {
    "aliases": ("a.yaml", BOMB, "aliases repeat more than the limit"),
    "merges": ("a.yaml", MERGE_BOMB, "aliases repeat more than the limit"),
    "holds itself": ("a.yaml", "a: &a [*a]", "nested more than 64"),
    "deep yaml": ("a.yaml", "a: " + "[" * 500_000, "nested more than 64"),
    "deep toml": ("a.toml", "a = " + "[" * 500_000, "nested more than 64"),
    "deep key": ("a.toml", "a." * 200_000 + "a = 1", "nested more than 64"),
    "large": ("a.toml", b"#" * (MAX_FILE_BYTES + 1), "too large"),
    "not utf-8": ("a.toml", "name = '收费'".encode("gbk"), "save the file as UTF-8"),
    "bare template": (
        "a.yaml",
        CHARGE + "ok_when: {{ output.ok }}",
        "line 4, column 11: a key must be text; put a template in quotes",
    ),
    "twice": ("a.yaml", CHARGE + "name: other", "line 4, column 1: the key 'name' is given twice"),
    "tag": ("a.yaml", "name: !!python/object/apply:os.getcwd []", "has no meaning here"),
    "two documents": ("a.yaml", f"{CHARGE}---\n{CHARGE}", "single document"),
    "tab": ("a.yaml", "a:\n\tb: 1", "line 2, column 1: not valid YAML"),
    "odd space": ("a.toml", 'name =\u00a0"a"', "mind the no-break space (U+00A0)"),
    "curly quotes": ("a.yaml", CHARGE + "ok_when: '{{ output == \u201cok\u201d }}'", "left double quotation mark"),
    "nan": ("a.toml", "timeout = nan", "timeout is nan"),
    "list": ("a.yaml", "- name: a", "must be a table"),
    "a field's inner name": ("a.yaml", CHARGE + "schemas: {}", "unknown key 'schemas'; did you mean 'schema'?"),
    "unset": ("a.yaml", CHARGE + "group: ${NOT_SET}", "line 4, group: ${NOT_SET} is not set"),
    "unset url": ("a.yaml", "name: a\nendpoint: ${NOT_SET}/x", "line 2, endpoint: ${NOT_SET} is not set"),
    "bare guard": (
        "a.yaml",
        CHARGE + "approval: args.amount > 100",
        "line 4, approval: must be true, false or one expression",
    ),
}


@pytest.mark.parametrize(("name", "text", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_one_clear_problem(write, name, text, cause):
    [problem] = problems(write({f"tools/{name}": text}))
    assert problem.startswith(f"tools/{name}: ")
    assert cause in problem


def test_a_missing_prompt_file_is_named(write):
    [problem] = problems(write({"workflows/greet.toml": GREET}))
    assert "line 8, tasks[say].prompt_file: prompts/say.txt: there is no such file" in problem


@pytest.mark.parametrize("padding", ["", "# a large file takes another parser\n" * 1000])
def test_yaml_is_1_2_and_keeps_dates_and_keys_as_text(write, padding):
    value = "{on: no, 200: 2026-01-31, base: &base {a: 1, b: 010}, more: {<<: *base, a: 2}, time: 12:30, no: ~}"
    folder = write({"workflows/w.yml": f"{padding}dag: {{name: w}}\ntasks: [{{name: t, type: value, value: {value}}}]"})
    merged = {"base": {"a": 1, "b": 10}, "more": {"a": 2, "b": 10}}
    expected = {"on": "no", "200": "2026-01-31", "time": "12:30", "no": None, **merged}
    assert load(folder).workflows.get("w").tasks[0].value == expected


def test_the_highest_version_is_the_default(write):
    versions = ["1.9", "1.10", "1.10-rc.1", "1.2"]
    folder = write({f"tools/{version}.yaml": f"{CHARGE}version: {version}" for version in versions})
    write({"tools/more/old.toml": 'name = "charge"\nendpoint = "https://pay.example.com"\nversion = 0.10'})
    tools = load(folder).tools
    assert [tool.version for tool in tools.versions("charge")] == ["0.10", "1.2", "1.9", "1.10-rc.1", "1.10"]
    assert (tools.get("charge").version, tools.get("charge@1.9").version, tools.get("charge@3")) == (
        "1.10",
        "1.9",
        None,
    )


def test_a_name_is_defined_once(write):
    folder = write({"tools/a.yaml": CHARGE, "tools/b.yaml": CHARGE, "workflows/w.yaml": one_task(value=1)})
    write({"agents/w.yaml": "agent: {name: w, version: 2, instructions: Help}"})
    assert problems(folder) == [
        "tools/b.yaml: line 1, name: duplicate name: tools/a.yaml defines 'charge' too",
        "workflows/w.yaml: line 1, dag.name: duplicate name: agents/w.yaml defines 'w' too",
    ]


def test_hidden_files_are_left_alone(write):
    folder = write(
        dict.fromkeys(["tools/_a.yaml", "tools/.#a.toml", "tools/_b.py", "tools/.x/c.py", "tools/d.py"], "[")
    )
    assert (problems(folder), python_files(folder)) == ([], [folder / "tools/d.py"])


def test_variables_come_from_the_environment_then_dotenv_then_the_default(write, monkeypatch):
    monkeypatch.setenv("BOTH", "process")
    value = "${BOTH} ${FILE} ${NEITHER:-default} ${EMPTY:-filled} $${BOTH} ${{ 5 }} ${TRICKY}"
    dotenv = "BOTH=file\nFILE=file\nEMPTY=\nLIMIT=100\nTRICKY='{{ 7 * 7 }} ${FILE}'"
    project = load(write({".env": dotenv, "workflows/w.yaml": one_task(value=value, condition="{{ 99 < ${LIMIT} }}")}))
    [task] = project.workflows.get("w").tasks
    assert render(task.value, {}) == "process file default filled ${BOTH} $5 {{ 7 * 7 }} ${FILE}"
    assert guard(task.condition, {}) is True
    assert project.secrets.keys() == {"BOTH", "FILE", "LIMIT", "TRICKY"}


def test_a_problem_shows_no_secret(write):
    folder = write({".env": f"KEY={'s3cret' * 30}", "tools/a.yaml": CHARGE + "method: ${KEY}\ndisplay: '${KEY} {{'"})
    write({"tools/b.yaml": "name: ${KEY}!\nendpoint: https://example.com\ntimeout: ${KEY}"})
    found = problems(folder)
    assert len(found) == 4
    assert "s3cret" not in "".join(found).lower()


def test_settings(write, monkeypatch):
    monkeypatch.setenv("PORT", "8025")
    monkeypatch.setenv("HAMES_STORE", "sqlite:///other.db")
    settings = load_settings(write({"hames.toml": 'store = "${NOT_SET}"\n[smtp]\nhost = "mail"\nport = "${PORT}"'}))
    assert (settings.store, settings.smtp.port, settings.secrets) == ("sqlite:///other.db", 8025, {"PORT": "8025"})
    assert Settings().secrets == {}


def test_bad_settings(write):
    folder = write({"hames.toml": '[models.big]\nmodle = "x"\n[roles.a]\npermission = []\n[smpt]\n'})
    with pytest.raises(DefinitionError) as raised:
        load_settings(folder)
    assert raised.value.message.splitlines() == [
        "hames.toml: line 2, models.big.modle: unknown key 'modle'; did you mean 'model'?",
        "hames.toml: line 4, roles.a.permission: unknown key 'permission'; did you mean 'permissions'?",
        "hames.toml: line 5, smpt: unknown key 'smpt'; did you mean 'smtp'?",
    ]


def test_a_key_of_several_types_names_them_all(write):
    with pytest.raises(DefinitionError, match="must be true or false, or 'starttls' or 'implicit', not 'ssl'"):
        load_settings(write({"hames.toml": 'smtp.tls = "ssl"'}))


def test_a_script_that_a_tool_runs_is_not_imported(write):
    folder = write({"tools/count.yaml": "name: count\ncommand: python3 count.py", "tools/count.py": ""})
    assert python_files(folder) == []


def test_params_get_their_defaults_at_every_depth():
    line = {"properties": {"count": {"type": "integer", "default": 1}}}
    properties = {"lines": {"items": {"$ref": "#/$defs/line"}}, "first": {"$ref": "#/$defs/line", "default": {}}}
    schema = {"$defs": {"line": line}, "properties": properties, "required": ["lines"]}
    given = {"lines": [{}, {"count": 2}]}
    assert check_params(schema, given) == {"lines": [{"count": 1}, {"count": 2}], "first": {"count": 1}}
    assert given == {"lines": [{}, {"count": 2}]}
    with pytest.raises(UsageError, match=r"first\.count: .*lines: |lines: .*first\.count: ") as raised:
        check_params(schema, {"first": {"count": "x"}})
    assert raised.value.code == "bad_params"


@pytest.mark.parametrize(
    ("path", "start", "task", "line"),
    [
        ("workflows/w.toml", "", "[[ tasks ]]\n", 10_001),
        ("workflows/w.yaml", "tasks:\n", "- {}\n", 10_002),
        ("workflows/w.yaml", "dag: {name: tasks}\ntasks: [", "[a],", 2),
    ],
)
def test_a_file_is_not_read_past_one_task_too_many(write, path, start, task, line):
    [problem] = Project(write({path: start + task * 10_005 + "\n= not valid }"}), Settings()).problems
    assert (problem.place, problem.message) == (f"line {line}, tasks", "there are too many tasks; the limit is 10,000")


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("workflows/w.toml", GREET.replace("prompt_file", "prompt_template").replace("again", "[[tasks]]\n" * 10_005)),
        ("workflows/w.yaml", f"{{dag: {{name: w}}, tasks: [{{name: t, type: value, value: {[0] * 10_005}}}]}}"),
    ],
    ids=["toml", "yaml"],
)
def test_what_a_task_holds_is_not_counted_as_tasks(write, path, text):
    assert len(load(write({path: text})).workflows) == 1
