"""The built-in tool `embed`."""

from hames.definitions.tools import Policy
from hames.journal.values import JsonObject
from hames.kernel.steps import Attempt
from hames.models.media.calls import MediaModels
from hames.tools.contract import FILE_SCHEMA, BadArguments, Tool

MAX_ITEMS = 1000
_TIMEOUT_S = 3600  # The first call may download the model. Each request has the model entry's own timeout and retries.


def embed_tool(media: MediaModels) -> Tool:
    async def send(attempt: Attempt, args: JsonObject) -> JsonObject:
        if ("texts" in args) == ("images" in args):
            raise BadArguments("embed takes exactly one of texts and images")
        items = args["texts" if "texts" in args else "images"]
        return {"vectors": await media.embed(attempt, items, args.get("model"))}

    properties = {
        "texts": {"type": "array", "maxItems": MAX_ITEMS, "items": {"type": "string"}},
        "images": {"type": "array", "maxItems": MAX_ITEMS, "items": FILE_SCHEMA},
        "model": {"type": "string", "description": "An entry of [models]"},
    }
    policy = {
        "description": "Turn texts or pictures into unit vectors, whose dot product says how alike they are",
        "schema": {"input": {"type": "object", "properties": properties, "additionalProperties": False}},
        "timeout": _TIMEOUT_S,
        "retries": 0,
    }
    return Tool("embed", None, "built-in", "read", Policy.model_validate(policy), send)
