import copy
import io
import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from hames.definitions.base import Known
from hames.definitions.loading.documents import parse_document, value_at
from hames.definitions.loading.project import Project, check_project
from hames.definitions.settings import Settings

steady = settings(deadline=None, derandomize=True, database=None, max_examples=50)
texts = st.text(st.sampled_from("ab 中\"'#[]{}=.:-\\\n"), max_size=8) | st.sampled_from(
    ["no", "1.0", "2026-01-31", "~"]
)
scalars = st.booleans() | st.integers(-(2**62), 2**62) | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))
tables = st.dictionaries(texts, values, max_size=4)

SOUND = {
    "workflows/w.yaml": {
        "dag": {"name": "w", "params": {"type": "object"}, "schedule": {"cron": "0 9 * * *"}, "output": "{{ c }}"},
        "tasks": [
            {"name": "a", "type": "llm", "prompt_template": "{{ params.x }}", "approval": {"when": True}},
            {"name": "b", "type": "tool", "tool": "t", "args": {"x": "{{ a.x }}"}, "depends_on": ["a"]},
            {"name": "c", "type": "decision", "options": ["d"], "next_steps": "{{ [] }}", "timeout": "1m"},
            {"name": "d", "type": "sleep", "duration": 1, "on_demand": True},
        ],
    },
    "tools/t.yaml": {
        "name": "t",
        "endpoint": "https://example.com/{x}",
        "effect": "read",
        "headers": {"A": "b"},
        "fallback": {"value": 1},
        "schema": {"input": {"type": "object"}},
        "health_check": {"endpoint": "/up"},
    },
    "agents/g.yaml": {
        "agent": {"name": "g", "instructions": "Help", "tools": ["t"], "budget": {"tokens": 5}},
        "stages": [{"name": "s", "tools": ["t"], "next": [{"to": "e", "when": "{{ true }}"}]}, {"name": "e"}],
    },
}


def locations(value, location=()):
    yield location
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from locations(value[key], (*location, key))


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_toml(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[ # a ] comment\n" + "".join(f"{as_toml(item)},\n" for item in value) + "]"
    if isinstance(value, str) and "\n" in value and "'" not in value:
        return f"'''\n{value}'''"
    return json.dumps(value, ensure_ascii=False)


def examine(snapshot):
    project = Project(Path(__file__).parent, Settings(), snapshot)
    return project, check_project(project, Known(["t"], ["g"], ["w"], ["default"]))[0]


@steady
@given(tables)
def test_yaml_reads_back_what_was_written(table):
    yaml, stream = YAML(pure=True), io.StringIO()
    yaml.dump(table, stream)
    assert parse_document("a.yaml", stream.getvalue()).content == table


@steady
@given(st.lists(st.dictionaries(texts, scalars | st.lists(scalars), max_size=4), min_size=1, max_size=3))
def test_toml_reads_back_and_each_key_is_found_on_its_line(tasks):
    text, lines = "", {}
    for index, task in enumerate(tasks):
        text += "\n# [[tasks]]\n[[ tasks ]]\n"
        for key, value in task.items():
            lines["tasks", index, key] = text.count("\n") + 1
            text += f"{json.dumps(key)} = {as_toml(value)} # it's\n"
    document = parse_document("a.toml", text)
    assert document.content == {"tasks": tasks}
    assert {location: document.find_lines()[location] for location in lines} == lines


def test_the_files_that_get_damaged_below_are_sound():
    assert examine({path: json.dumps(content) for path, content in SOUND.items()})[1] == []


@settings(steady, max_examples=120)
@given(st.data())
def test_damage_to_any_key_gives_problems_in_that_file_and_no_crash(data):
    path = data.draw(st.sampled_from(list(SOUND)))
    content = copy.deepcopy(SOUND[path])
    for _ in range(data.draw(st.integers(1, 3))):
        *parent, key = data.draw(st.sampled_from(list(locations(content))[1:]))
        table = value_at(content, parent)
        table[key] = data.draw(
            st.sampled_from([None, [], {}, [None], "{{", "${NOT_SET}", "a", -1]).map(copy.copy) | values
        )
        if isinstance(table, dict) and data.draw(st.booleans()):
            table[key[:-1]] = table.pop(key)
    project, problems = examine({path: json.dumps(content, ensure_ascii=False)})
    assert {problem.file for problem in problems} <= {path}
    assert len(project.workflows) + len(project.agents) + len(project.tools) == (0 if project.problems else 1)


@settings(steady, max_examples=150)
@given(
    st.sampled_from(["toml", "yaml"]),
    st.lists(
        texts
        | st.sampled_from(["&a ", "*a", "!!int ", "<<: ", "? ", "%YAML 3.1\n", "---\n", "\0", '"\\U99999999"', "|\n"])
    ),
)
def test_any_text_is_a_problem_and_no_crash(suffix, pieces):
    assert examine({f"tools/t.{suffix}": "".join(pieces)})[1]
