"""The OpenAPI types of the events in a run's stream. A journal event's `data` is typed by its kind's payload."""

from typing import Any, Literal

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from hames.journal.payloads import PAYLOADS
from hames.journal.values import JsonObject

REFERENCE = "#/components/schemas/{model}"
_STREAM_EVENT = {"$ref": REFERENCE.format(model="StreamEvent")}
_DATA_LINE = {"type": "string", "contentMediaType": "application/json", "contentSchema": _STREAM_EVENT}
_FIELDS = {"id": {"type": "string"}, "event": {"type": "string"}, "data": _DATA_LINE}
# This is how OpenAPI 3.2 describes one server-sent event. Version 3.1 has no `itemSchema` to put it under.
STREAM = {"schema": {"type": "object", "properties": _FIELDS, "required": ["data"]}}


class TokenEvent(BaseModel):
    """More of a model's reply."""

    kind: Literal["token"]
    path: str
    text: str


class ReasoningEvent(BaseModel):
    """More of a model's reasoning."""

    kind: Literal["reasoning"]
    path: str
    text: str


class ToolCallEvent(BaseModel):
    """More of the arguments of a call that a model is writing."""

    kind: Literal["tool_call"]
    path: str
    name: str = Field(description="The tool")
    text: str


class ProgressEvent(BaseModel):
    """What a tool gave to `call.progress`."""

    kind: Literal["progress"]
    path: str
    text: str


class RestartEvent(BaseModel):
    """What this path has sent so far is void."""

    kind: Literal["restart"]
    path: str


class AtRestEvent(BaseModel):
    """With `until=rest`: the run has ended, or needs someone."""

    kind: Literal["at_rest"]


def event_schemas() -> JsonObject:
    """`StreamEvent`, a union that `kind` tells apart, and all that it refers to."""
    models = [_journal_event(kind.value, payload) for kind, payload in PAYLOADS.items()]
    models += [TokenEvent, ReasoningEvent, ToolCallEvent, ProgressEvent, RestartEvent, AtRestEvent]
    # A payload may share its name with a route's model, so its own gets a suffix.
    events = {model.__name__ for model in models}
    schemas = models_json_schema([(model, "validation") for model in models], ref_template=REFERENCE + "Data")[1]
    named = {name if name in events else f"{name}Data": schema for name, schema in schemas["$defs"].items()}
    kinds = {named[model.__name__]["properties"]["kind"]["const"]: model.__name__ for model in models}
    mapping = {kind: REFERENCE.format(model=name) for kind, name in kinds.items()}
    union = {"oneOf": [{"$ref": each} for each in mapping.values()]}
    union_of_kinds = union | {"discriminator": {"propertyName": "kind", "mapping": mapping}}
    return {name: schema | {"title": name} for name, schema in (named | {"StreamEvent": union_of_kinds}).items()}


def _journal_event(kind: str, payload: type) -> type[BaseModel]:
    fields: dict[str, Any] = {"seq": int, "kind": Literal[kind], "path": str, "at": str, "data": payload}
    return create_model(f"{kind.title().replace('.', '')}Event", **fields)
