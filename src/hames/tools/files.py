"""File values among a call's arguments."""

from hames.journal.values import Json, JsonObject, is_file
from hames.kernel.scope import Scope

FILE_SCHEMA: JsonObject = {
    "type": "object",
    "description": "A file",
    "required": ["file", "name", "content_type", "size"],
    "properties": {
        "file": {"type": "string"},
        "name": {"type": "string"},
        "content_type": {"type": "string"},
        "size": {"type": "integer"},
    },
}


async def read_files(scope: Scope, value: Json) -> Json:
    """`value`, with a `File` for each file value in it."""
    if is_file(value):
        return await scope.read_file(value)
    if isinstance(value, dict):
        return {key: await read_files(scope, item) for key, item in value.items()}
    return [await read_files(scope, item) for item in value] if isinstance(value, list) else value
