"""The rewriter must change nothing but what it sets out to, so plain MiniJinja is the oracle."""

import contextlib
import json
import os
from unittest import mock

import minijinja
from hypothesis import given, settings
from hypothesis import strategies as st

from hames.definitions.loading.environment import Environment
from hames.definitions.templates.render import checked, mistake, references, render
from hames.definitions.templates.tokens import drop_leading_dots, split
from hames.errors import StepError

steady = settings(deadline=None, derandomize=True, database=None)
DATA = {"a": {"n": 3, "if": 4, "list": [5, 6], "s": "x.y"}, "b": 7}
PLAIN = minijinja.Environment(undefined_behavior="strict")

WORDS = """{{ }} {% %} {# #} {{- -}} { } ( ) [ ] . .. , | ' " \\ - * == < a a.n b 1 1.5 .5 'x' if else endif for in
endfor set = raw endraw is not defined default length 中 \0 \ud800"""
PIECES = WORDS.split()
soup = st.lists(st.sampled_from([*PIECES, " ", "\n"]), max_size=14).map("".join)
tagged_soup = soup | st.lists(st.sampled_from(PIECES), max_size=8).map(lambda words: f"{{{{ {' '.join(words)} }}}}")

# `§` stands where a leading dot may.
numbers = st.recursive(
    st.sampled_from(
        ["§a.n", "§a.if", "§a['n']", "§a.list[1]", "§a.list.0", "§b", "2", "1.5", "§a.s|length", "§a.list[§b - 7]"]
    ),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "{} + {}",
                "({})-({})",
                "{} * {}",
                "[{}, {}]|max",
                "{{'k': {}, '}}}} .b': {} }}.k",
                "({} if {} > §b else §a.n)",
                "({} if not §a.x is defined and §b<={} else 0)",
                "(§a.missing|default({}) + {})",
                "dict(b={}, a={}).b",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.text("a 中\0\U0001f600") | soup.filter(str.isascii),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "items", "_data", "中"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@steady
@given(tagged_soup)
def test_splitting_loses_nothing(source):
    assert "".join(map(str, split(source))) == source


@steady
@given(numbers, st.sampled_from(["", "."]))
def test_an_expression_means_what_it_does_in_jinja(expression, dot):
    template = f"{{{{ {expression.replace('§', dot)} }}}}"
    assert render(template, DATA) == PLAIN.eval_expr(expression.replace("§", ""), **DATA)
    assert drop_leading_dots(template) == f"{{{{ {expression.replace('§', '')} }}}}"
    assert {chain[0] for chain in references(template)} == {name for name in DATA if f"§{name}" in expression}


@steady
@given(numbers, st.sampled_from(["", "-"]), st.sampled_from(["", "-"]))
def test_statements_and_white_space_mean_what_they_do_in_jinja(expression, left, right):
    loop = "{% for b in §a.list if b > 1 %} <{% set c = b %}{{ c }} {{ loop.index }}> {% endfor %}"
    template = f"{loop} \n {{{{{left} ({expression})|int {right}}}}} \n {{% with x = §b %}}{{{{ x }}}}{{% endwith %}}"
    assert render(template.replace("§", "."), DATA) == PLAIN.render_str(template.replace("§", ""), **DATA)


@settings(steady, max_examples=200)
@given(tagged_soup)
def test_any_text_renders_or_fails_cleanly(source):
    references(source)
    with contextlib.suppress(StepError):
        render(source, DATA)
        assert mistake(source) is None


@settings(steady, max_examples=50)
@given(values)
def test_data_comes_through_unchanged_on_every_path(value):
    for template in ("{{ v }}", "{{ [v] | first }}", "{{ ([v] * 1) | first }}"):
        assert render(template, {"v": value}) == value
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    for template in ("<{{ v }}>", "<{{ (v) }}>", "{% for each in [v] %}<{{ each }}>{% endfor %}"):
        assert render(template, {"v": value}) == f"<{shown}>"


@steady
@given(soup.filter(lambda text: "\0" not in text and "\ud800" not in text), soup.filter(str.isprintable))
def test_a_value_from_the_environment_is_never_rendered(first, second):
    with mock.patch.dict(os.environ, FIRST=first, SECOND=second):
        expand = Environment().expand
    assert render(checked(expand("<{${FIRST}${SECOND}{{ b }}>")), DATA) == f"<{{{first}{second}7>"
    assert render(checked(expand("{{ '${FIRST}' ~ \"${SECOND}\" }}")), DATA) == first + second
