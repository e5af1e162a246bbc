"""JSON Schemas of the files that users write, for completion in editors. `hames check` is the full check."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from hames.definitions.agents import AgentSpec
from hames.definitions.settings import Settings
from hames.definitions.tools import ToolSpec
from hames.definitions.workflow.spec import WorkflowSpec
from hames.definitions.workflow.tasks import LONG_TYPES, TASK_TYPES
from hames.journal.values import Json, JsonObject

FILES: dict[str, type[BaseModel]] = {
    "settings": Settings,
    "workflow": WorkflowSpec,
    "agent": AgentSpec,
    "tool": ToolSpec,
}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
# The types that users may write in place of each table.
_SHORTHANDS = {"Approval": ["string", "boolean"], "Sandbox": ["boolean"], "StageWait": ["string"]}


class _AsWritten(GenerateJsonSchema):
    def int_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [super().int_schema(schema), _VARIABLE]}

    def float_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [super().float_schema(schema), _VARIABLE]}

    def bool_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [super().bool_schema(schema), _VARIABLE]}

    def literal_schema(self, schema: Any) -> JsonObject:
        return {"anyOf": [super().literal_schema(schema), _VARIABLE]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def editor_schema(kind: str) -> JsonObject:
    model = FILES[kind]
    models = [model, *(TASK_TYPES.values() if model is WorkflowSpec else ())]
    tables = models_json_schema([(each, "validation") for each in models], schema_generator=_AsWritten)[1]["$defs"]
    for name, table in tables.items():
        table.pop("description", None)  # Class docstrings are for Hames's developers, not for users.
        if name in _SHORTHANDS:
            table["type"] = ["object", *_SHORTHANDS[name]]
        if name == "ModelSpec":
            del table["required"]  # The embedded model needs no `model` key.
    root = tables.pop(model.__name__)
    if model is WorkflowSpec:
        root["properties"]["tasks"]["items"] = _any_task()
    return {"$schema": _AsWritten.schema_dialect, **root, "title": f"Hames {kind}", "$defs": tables}


def _any_task() -> Json:
    classes = TASK_TYPES | {long: TASK_TYPES[short] for long, short in LONG_TYPES.items()}
    return {
        "required": ["name", "type"],
        "properties": {"type": {"enum": list(classes)}},
        "allOf": [
            {
                "if": {"required": ["type"], "properties": {"type": {"const": type}}},
                "then": {"$ref": f"#/$defs/{cls.__name__}"},
            }
            for type, cls in classes.items()
        ],
    }
