"""Text in a prompt that looks like a comment or a variable."""

import json

import pytest

from hames.definitions.base import Known
from hames.definitions.loading.project import Project, check_project
from hames.definitions.schema.checks import violations
from hames.definitions.settings import Settings


def findings(project, prompt):
    agent = {"agent": {"name": "a", "instructions_file": "a.md"}}
    workflow = {"dag": {"name": "w"}, "tasks": [{"name": "t", "type": "llm", "prompt_template": prompt}]}
    project.write({"agents/a.yaml": json.dumps(agent), "agents/a.md": prompt, "workflows/w.yaml": json.dumps(workflow)})
    problems, warnings = check_project(Project(project.folder, Settings()), Known([], [], [], ["default"]))
    return {each.file.partition("/")[0]: each.message for each in (*problems, *warnings)}


@pytest.mark.parametrize("prompt", ["# Intro {#intro}\nHelp.", "# Intro {#intro}\nHelp. {# A note. #}"])
def test_an_anchor_that_opens_a_comment_is_pointed_out(project, prompt):
    found = findings(project, prompt)
    assert len(found) == 2 and all('write {{ "{#intro}" }}' in message for message in found.values())


def test_an_unset_variable_says_how_to_keep_it_as_text(project):
    assert "write $${user}" in findings(project, "Greet ${user}.")["workflows"]


def test_the_ways_that_it_names_work(project):
    assert not findings(project, '{{ "{#intro}" }} $${user} {% raw %}{#a}{% endraw %} {# A note. #}')


@pytest.mark.parametrize(
    ("format", "text", "is_valid"),
    [
        ("date-time", "2027-01-04T09:30:00.5", True),
        ("date-time", "2027-01-04T09:30:00+01:00", True),
        ("date-time", "2027-01-04", False),
        ("date-time", "2027-02-30T09:30:00", False),
        ("time", "09:30", True),
        ("time", "25:00:00", False),
    ],
)
def test_a_time_needs_no_offset(format, text, is_valid):
    assert (not violations({"type": "string", "format": format}, text)) == is_valid
