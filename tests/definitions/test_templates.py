import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hames.definitions.templates.render import (
    compared_literals,
    guard,
    mistake,
    references,
    render,
    render_text,
    truth_values,
)
from hames.errors import StepError

NAMES = {
    "rate": {"tone": "bad", "score": 3, "tags": ["价格", "late"], "note": None},
    "order": {"items": [{"price": 2}, {"price": 5}]},
    "text": "{{ rate.tone }} ${HOME}",
    "at": "2026-03-31T22:30:00Z",
}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ rate }}", NAMES["rate"]),
        ("{{ rate.score }}\n", 3),
        ("{{ rate.score + 1 }}", 4),
        ("{{ rate.score * 2 }}", 6),
        ("{{ [rate.tags, {'n': rate.note}] }}", [["价格", "late"], {"n": None}]),
        ("{{ .rate.tone }}", "bad"),
        ("{% if .rate.score > 2 and not .rate.note %}{{ .rate.tags[-1] }}{% endif %}", "late"),
        ("tags: {{ rate.tags }}, {{ rate.note }}, {{ rate.score > 1 }}", 'tags: ["价格", "late"], null, true'),
        ("{{ 'tags: ' ~ rate.tags }}", 'tags: ["价格", "late"]'),
        ("a{{ 'x' if false }}b {{- rate.score -}} c\n", "ab3c\n"),
        ("{{ order.items | map(attribute='price') | sum }}", 7),
        ("{% for key, value in order.items[0].items() %}{{ key }}={{ value }}{% endfor %}", "price=2"),
        ("{{ rate.items is defined }} {{ rate.get('x', 1) }} {{ rate.x | default(2) }}", "false 1 2"),
        ("{{ rate.note == null }}", True),
        ("{{ '<a>' | tojson }} {{ ('{\"a\": 1}' | fromjson).a }}", '"<a>" 1'),
        ("{% raw %}{{ .rate }}{% endraw %}{# {{ nothing }} #}", "{{ .rate }}"),
        ("{{ text }}", NAMES["text"]),
        ("{{ text | trim }}!", NAMES["text"] + "!"),
        ({"a": ["{{ rate.score }}", 1, None], "{{ key }}": "{x}"}, {"a": [3, 1, None], "{{ key }}": "{x}"}),
        ("{{ at | date }}", "2026-03-31"),
        ("{{ at | timezone('Asia/Shanghai') | date('%d %H:%M') }}", "01 06:30"),
        ("{{ at | date_add(months=-1) }}", "2026-02-28T22:30:00+00:00"),
        ("{{ at | date | start_of('week') | date_add(days=-7) }}", "2026-03-23"),
        ("{{ '2026-05-17' | start_of('quarter') }} {{ 86400 | date }}", "2026-04-01 1970-01-02"),
        ("{{ '1970-01-01T00:01:00Z' | timestamp }}", 60),
    ],
)
def test_rendering(template, expected):
    assert render(template, NAMES) == expected


def test_a_task_may_have_the_name_of_a_function():
    assert render("{{ range.start + 1 }}", {"range": {"start": 1}}) == 2
    assert references("{{ range.start }}") == {("range", "start")}


def test_text_is_json_unless_it_is_text():
    assert [render_text(each, NAMES) for each in ("{{ rate.tags }}", "{{ rate.tone }}")] == ['["价格", "late"]', "bad"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ rate.ton }}",
        "a {{ rate.ton }}",
        "{{ [rate.ton] }}",
        "{{ {'a': rate.ton} }}",
        "{{ rate.ton | length }}",
        "{{ rate.ton | tojson }}",
        "{{ rate.ton is none }}",
        "{{ rate.ton.x == 1 }}",
        "{% for x in rate.ton %}{% endfor %}",
    ],
)
def test_an_undefined_name_is_an_error_wherever_it_stands(template):
    with pytest.raises(StepError, match=r"rate\.ton is undefined; did you mean 'tone'") as raised:
        render(template, NAMES)
    assert raised.value.code == "template"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ rate.note.x }}", "rate.note is null"),
        ("{{ rate.tags[5] }}", "a list of 2"),
        ("{% for line in order.items %}{{ [line.cost] }}{% endfor %}", "line.cost is undefined"),
        ("{{ rate[text] }}", "undefined"),
        ("{{ 'soon' | date }}", "'soon' is not a date"),
        ("{{ at | date_add(day=1) }}", "takes years, months, weeks, days"),
        ("{{ at | timezone('Mars/Base') }}", "Mars/Base"),
        ("{{ 1 / 0 }}", "1 / 0"),
        ("{{ 'nan' | float }}", "JSON"),
    ],
)
def test_a_failure_names_its_cause(template, cause):
    with pytest.raises(StepError) as raised:
        render(template, NAMES)
    assert cause in raised.value.message


@pytest.mark.parametrize("amount", [None, "50", True, [1]])
@pytest.mark.parametrize("template", ["{{ amount > 100 }}", "{{ limit >= amount }}", "{{ amount < 100 or false }}"])
def test_a_guard_that_orders_unlike_things_is_undecided(template, amount):
    with pytest.raises(StepError, match="neither more nor less"):
        guard(template, {"amount": amount, "limit": 100})


def test_a_guard_yields_a_boolean():
    assert guard(" {{ rate.score > 2.5 and rate.tone < 'c' }} ", NAMES) is True
    assert guard(False, NAMES) is False
    for template in ("{{ rate.tone }}", "{{ rate.note }}", "{{ rate.score }}", "true"):
        with pytest.raises(StepError, match="must yield true or false"):
            guard(template, NAMES)


@pytest.mark.parametrize(
    "template",
    ["{{ rate.clear() }}", "{{ rate.tags.append(1) }}", "{{ rate.__class__ }}", "{{ rate._data }}", "{{ debug() }}"],
)
def test_a_template_can_neither_change_its_data_nor_reach_python(template):
    names = copy.deepcopy(NAMES)
    with pytest.raises(StepError):
        render(template, names)
    assert names == NAMES


def _repeating(start, step, times):
    loop = f"{{% for _ in range({times}) %}}{{% set n.v = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{loop}{{{{ n.v }}}}"


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'x' * 10 ** 10 }}",
        "{{ 'x' | indent(10 ** 10, true) }}",
        "{{ [[[[1] * 9999] * 9999] * 9999] }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        _repeating("'x'", "n.v ~ n.v", 100),
        _repeating("[1]", "[n.v, n.v]", 60),
        _repeating("[1]", "[n.v]", 99999),
        _repeating("1", "n", 1),
    ],
)
def test_a_runaway_is_stopped_and_the_next_template_works(template):
    with pytest.raises(StepError, match=r"loops or allocates|recursion|too large"):
        render(template, {})
    assert render("{{ 6 * 7 }}", {}) == 42


def test_big_honest_data_works():
    names = {"rows": [{"n": n, "label": f"第{n}行"} for n in range(50_000)], "book": "word " * 1_000_000}
    assert render("{{ rows | map(attribute='n') | sum }}", names) == sum(range(50_000))
    assert render("{% for row in rows %}{{ row.label }}\n{% endfor %}", names).endswith("第49999行\n")
    assert render("{{ book | upper }}", names) == names["book"].upper()


def test_threads_get_their_own_results():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: render("{{ n * 2 }}", {"n": n}), range(200))) == list(range(0, 400, 2))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ a", "end of input"),
        ({"deep": ["{% if a %}"]}, "end of input"),
        ("one\n{{ a b }}", "line 2"),
        ("{{ a | uper }}", "unknown filter 'uper'"),
        ("{{ a is shiny }}", "unknown test 'shiny'"),
        ("{% include 'other' %}", "cannot read other files"),
        ("{{ " + "a + " * 100_000 + "a }}", "the limit is 1,000"),
        ("{{ a }}" * 100_000, "the limit is 10,000"),
    ],
    ids=range(8),
)
def test_mistakes_are_found_without_data(template, cause):
    assert cause in mistake(template)


def test_references_are_what_is_read_from_outside():
    value = {
        "a": ["{{ .page.body['the title'].strip() }} {{ rows[0].id }} {{ range(limit) | join(sep) }}"],
        "b": "{% for row in data.rows %}{% set n = row.n %}{{ n }}{{ loop.index }}{% endfor %} {{ 'quoted.name' }}",
    }
    assert references(value) == {("page", "body", "the title"), ("rows",), ("limit",), ("sep",), ("data", "rows")}


def test_what_a_guard_says_of_its_fields():
    template = "{{ r.t == 'bad' or 'x' != r.t or r.k not in ['a', 'b'] or r.u | lower == 'q' or r.n > 2 or not r.ok }}"
    assert compared_literals(template) == {("r", "t"): {"bad", "x"}, ("r", "k"): {"a", "b"}, ("r", "n"): {2}}
    assert truth_values(template) == {("r", "ok")}


def test_the_examples_in_the_docs_hold():
    page = (Path(__file__).parents[2] / "docs/templates.md").read_text()
    examples = re.findall(r"\| `(.*?\{\{.*?)` \| `(.*?)` \|", page.replace("\\|", "¦").replace(" | `{", " |\n| `{"))
    names = {"rate": {"tone": "bad", "score": 3, "tags": ["late"]}, "at": NAMES["at"]}
    assert len(examples) > 10
    for template, expected in examples:
        assert render(template.replace("¦", "|"), names) == json.loads(expected)
