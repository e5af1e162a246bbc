import pytest

from hames.definitions.loading.project import Project
from hames.definitions.schema.checks import written_schema_mistake
from hames.definitions.settings import load_settings

NUMBER = {"type": "number"}
RIGHT_SHAPE = "{type: object, properties: {amount: {type: number}}}"


def test_every_kind_of_file_refuses_fields_outside_properties(project):
    files = {
        "agents/a.yaml": "agent: {name: a, instructions: Help, output_schema: {tone: string}}",
        "tools/b.yaml": "{name: b, endpoint: 'http://127.0.0.1/', schema: {input: {amount: {type: number}}}}",
        "workflows/c.yaml": "{dag: {name: c, params: {to: {type: string}}}, tasks: [{name: x, type: value, value: 1}]}",
        "workflows/d.yaml": "{dag: {name: d}, tasks: [{name: x, type: wait, schema: {url: string}}]}",
    }
    project.write(files)
    problems = Project(project.folder, load_settings(project.folder)).problems
    assert [each.file for each in problems if RIGHT_SHAPE in each.message] == list(files)


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"tone": "str"}, "it checks nothing"),
        ({"title": "string", "description": "string"}, "it checks nothing"),
        ({"title": {"type": "string"}}, "it checks nothing"),
        ({"type": "object", "required": ["amount"], "amount": NUMBER}, "amount is not"),
        ({"type": "object", "description": {"type": "string"}}, "description is not"),
        ({"items": {"type": "array"}, "total": NUMBER}, "total is not"),
        ({"properties": {"address": {"city": "string"}}}, "properties.address.city is not"),
        ({"anyOf": [NUMBER, {"items": {"price": NUMBER}}]}, "anyOf.1.items.price is not"),
    ],
)
def test_a_field_that_would_go_unchecked_is_refused(schema, start):
    mistake = written_schema_mistake(schema)
    assert mistake.startswith(start)
    assert mistake.endswith(RIGHT_SHAPE)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"required": ["amount"]},
        {"$ref": "#/$defs/type", "$defs": {"type": NUMBER}},
        {"type": "object", "title": "object", "x-form": NUMBER, "nullable": True, "example": {"type": "refund"}},
        {"properties": {"title": NUMBER, "anything": {"description": "Any value", "default": NUMBER}}},
    ],
)
def test_annotations_and_extras_are_harmless(schema):
    assert written_schema_mistake(schema) is None
