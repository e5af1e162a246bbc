"""The built-in tool `embed`."""

from hames.definitions.tools import Policy
from hames.journal.values import JsonObject
from hames.kernel.steps import Attempt
from hames.models.media.calls import MediaModels
from hames.tools.contract import FILE_SCHEMA, BadArguments, Tool

MAX_ITEMS = 1000
_TIMEOUT_S = 3600  # a first call downloads the model; the entry's own timeout and retries apply to each request


def embed_tool(media: MediaModels) -> Tool:
    async def send(attempt: Attempt, args: JsonObject) -> JsonObject:
        if ("texts" in args) == ("images" in args):
            raise BadArguments("embed takes exactly one of texts and images")
        return {
            "vectors": await media.embed(attempt, args["texts" if "texts" in args else "images"], args.get("model"))
        }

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
