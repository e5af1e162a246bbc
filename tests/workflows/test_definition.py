import re
from pathlib import Path

import pytest

from hames.definitions.base import Known
from hames.definitions.loading.project import Project, check_project
from hames.definitions.settings import load_settings
from hames.workflows import drawing
from support.tasks import WAIT, note

KNOWN = Known(["note", "note@1.0"], ["helper"], ["inner"], ["default", "small"])
DOCS = (Path(__file__).parents[2] / "docs/workflows.md").read_text()


def load(project):
    return Project(project.folder, load_settings(project.folder))


def check(flows, tasks, **dag):
    flows.write(tasks, **dag)
    return [[f"{each.place}: {each.message}" for each in found] for found in check_project(load(flows.project), KNOWN)]


def spec_of(flows, tasks, **dag):
    assert check(flows, tasks, **dag)[0] == []
    return load(flows.project).workflows.get("flow")


def test_every_mistake_in_a_file_is_reported_at_once_with_its_place_and_nearest_match(flows):
    tasks = {
        "first": {"value": "{{ second }}"},
        "second": {"value": "{{ input }}"},
        "third": {"value": "{{ third }}"},
        "typo": {"type": "llm", "promt_template": "{{ frist }}", "model": "smal"},
        "call": {"tool": "note@2.0", "depends_on": ["secnd"]},
        "agent": {"agent": "helpr"},
        "nested": {"workflow": "iner"},
        "odd": {"type": "http_gte", "url": "x"},
    }
    problems = "\n".join(check(flows, tasks, output="{{ run.tasks.cal.status }}", on_failure="agnt")[0])
    for expected in (
        r"tasks\[(first|second)\].*cycle.*(first -> second -> first|second -> first -> second)",
        r"tasks\[third\].*cycle.*third -> third",
        r"tasks\[typo\].promt_template.*did you mean 'prompt_template'",
        r"tasks\[typo\].model.*unknown model 'smal'; did you mean 'small'",
        r"tasks\[call\].tool.*unknown tool 'note@2.0'; did you mean 'note@1.0'",
        r"tasks\[call\].depends_on.*did you mean 'second'",
        r"tasks\[agent\].agent.*did you mean 'helper'",
        r"tasks\[nested\].workflow.*did you mean 'inner'",
        r"tasks\[odd\].type.*did you mean 'http_get'",
        r"dag.output.*did you mean 'call'",
        r"dag.on_failure.*did you mean 'agent'",
    ):
        assert re.search(expected, problems), f"{expected} is not in:\n{problems}"


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ({"item": {"value": 1}}, "'item' cannot name a task"),
        ({"a/b": {"value": 1}}, "no name for a task"),
        ({"page": {"value": 1}, "b": {"value": "{{ paeg }}"}}, "unknown name 'paeg'; did you mean 'page'"),
        ({"my-page": {"value": 1}, "page": {"value": 1}, "b": {"value": "{{ my-page }}"}}, "as a minus"),
        ({"a": {"value": "{{ item }}"}}, "only in a task with for_each"),
        ({"a": {"value": "{{ run.error }}"}}, "unknown field of run 'error'"),
        ({"a": {"value": 1}, "b": {"value": 2}, "c": {"value": "{{ input }}", "depends_on": ["a", "b"]}}, "ambiguous"),
        ({"a": {"type": "llm"}}, "exactly one of prompt_template, prompt_file"),
        ({"a": {"value": 1, "fallback": 2}}, 'without on_error = "continue"'),
        ({"a": {"value": 1, "for_each": "params.pages"}}, "must be a list"),
        ({"a": {"type": "audio", "text": "Hello", "language": "de"}}, "no meaning in an audio task with `text`"),
        ({"a": {"duration": "soon"}}, "not a duration"),
        ({"a": {"type": "decision", "prompt_template": "?"}}, "needs `options`"),
        ({"a": {"next_steps": "bb", "options": "b"}, "b": {"value": 1}}, "unknown option 'bb'"),
        ({"a": {"next_steps": "b", "options": "b", "min": 2}, "b": {"value": 1}}, "at most 1 can be chosen"),
        ({"a": {"next_steps": "{{ b }}", "options": "b"}, "b": {"value": 1}}, "cycle"),
        ({"a": WAIT | {"remind": {"task": "a", "every": 5}}}, "cannot have reminders"),
        ({"a": WAIT | {"remind": {"task": "b", "every": 5}}, "b": note("b"), "c": note("{{ b }}")}, "as a reminder"),
        ({f"t{n}": {"value": 1} for n in range(10_001)}, "the limit is 10,000"),
    ],
)
def test_a_mistake_names_its_cause(flows, tasks, cause):
    [problem] = check(flows, tasks)[0]
    assert cause in problem


def test_a_task_cannot_both_remind_and_run_on_failure(flows):
    tasks = {"papers": WAIT | {"remind": {"task": "tell", "every": 5}}, "tell": note("late")}
    [problem] = check(flows, tasks, on_failure="tell")[0]
    assert "cannot be a reminder too" in problem


def test_two_tasks_cannot_share_a_name(flows):
    assert "duplicate name" in check(flows, {"a": {"value": 1}, "b": {"name": "a", "value": 2}})[0][0]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"timezone": "Europe/Pariss"}, "did you mean 'Europe/Paris'"),
        ({"params": {"days": "seven"}}, "days"),
    ],
)
def test_a_schedule_is_checked_before_it_is_due(flows, schedule, cause):
    params = {"properties": {"days": {"type": "integer"}}}
    [problem] = check(flows, {"a": {"value": 1}}, params=params, schedule={"cron": "0 9 * * MON"} | schedule)[0]
    assert "dag.schedule" in problem and cause in problem


def test_an_undeclared_param_and_a_task_that_nothing_chooses_are_warned_of(flows):
    tasks = {"a": {"value": "{{ params.ulr }}", "on_demand": True}}
    problems, (unchosen, undeclared) = check(flows, tasks, params={"properties": {"url": {}}})
    assert problems == [] and "never runs" in unchosen and "did you mean 'url'" in undeclared


def an_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("reader", "schema"),
    [
        ({"value": "{{ ask }} {{ ask.strip() }} {{ ask == 'yes' }}"}, None),
        ({"value": "{{ input.who.name }}"}, an_object(who=an_object(name={}))),
        (
            {"value": "{{ ask.tone == 'bad' or ask.tone in ['mixed'] }}"},
            an_object(tone={"type": "string", "enum": ["bad", "mixed", "other"]}),
        ),
        (
            {"value": 1, "condition": "{{ ask.a and ask.b > 3 and ask.c != '' }}"},
            an_object(a={"type": "boolean"}, b={"type": "number"}, c={"type": "string"}),
        ),
        (
            {"for_each": "{{ ask.risks }}", "value": "{{ item.title }}"},
            an_object(risks={"type": "array", "items": an_object(title={})}),
        ),
    ],
)
def test_the_fields_that_are_read_of_a_reply_make_its_schema(flows, reader, schema):
    assert spec_of(flows, {"ask": {"prompt_template": "?"}, "read": reader}).inferred_schemas.get("ask") == schema


def test_a_schema_is_inferred_for_each_item_and_never_replaces_a_written_one(flows):
    tasks = {
        "ask": {"prompt_template": "{{ item }}", "for_each": [1], "assert": "{{ output.sure }}"},
        "read": {"for_each": "{{ ask }}", "value": "{{ item.tone }}"},
        "written": {"prompt_template": "?", "output_schema": {"type": "object"}},
    }
    spec = spec_of(flows, tasks, output="{{ written.tone }}")
    assert spec.inferred_schemas == {"ask": an_object(sure={"type": "boolean"}, tone={})}


def test_a_graph_is_drawn_as_json_text_and_mermaid(flows):
    tasks = {
        "tell": note("failed"),
        "end": note("x", on_demand=True, condition='{{ papers != "<b>" }}'),
        "papers": WAIT | {"remind": {"every": "1d", "task": "提醒"}},
        "提醒": note("x"),
        "route": {"next_steps": "end"},
    }
    spec = spec_of(flows, tasks, on_failure="tell")
    assert [tuple(edge.values()) for edge in drawing.as_json(spec)["edges"]] == [
        ("papers", "end", "depends"),
        ("route", "end", "option"),
        ("papers", "提醒", "reminder"),
    ]
    assert [" ".join(line.split()) for line in drawing.as_text(spec).splitlines()[1:]] == [
        "1 papers wait",
        "1 route decision",
        '2 end tool note after papers; if chosen by route; if papers != "<b>"',
        "2 提醒 tool note reminds during papers",
        "3 tell tool note on failure",
    ]
    assert {
        'task-2["end<br/>tool note<br/>if papers != #34;#60;b#62;#34;"]',
        'route{"route<br/>decision"}',
        "papers --> task-2",
        "route -.->|option| task-2",
    } <= set(map(str.strip, drawing.as_mermaid(spec).splitlines()))


def test_the_examples_in_the_docs_are_sound_and_drawn_as_shown(project):
    examples = re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)
    project.write({f"workflows/{number}.toml": text for number, text in enumerate(examples)})
    assert check_project(load(project), KNOWN) == ([], [])
    assert drawing.as_text(load(project).workflows.get("watch")) in DOCS
