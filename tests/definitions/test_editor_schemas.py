import pytest

from hames.definitions.schema.checks import violations
from hames.definitions.schema.editors import FILES, editor_schema


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("agent", {"agent": {"name": "a", "version": 2}, "stages": [{"name": "collect", "wait": "papers"}]}),
        ("tool", {"name": "nap", "command": ["sleep", 1], "env": {"TRIES": 3}, "sandbox": False, "approval": True}),
    ],
)
def test_an_editor_takes_the_short_forms_that_hames_takes(kind, content):
    FILES[kind].model_validate(content)
    assert violations(editor_schema(kind), content) == []
