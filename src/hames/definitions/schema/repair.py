"""Repairs a schema that someone else wrote, by dropping only the checks that are not valid."""

from collections.abc import Collection

from hames.definitions.schema.checks import schema_mistake
from hames.definitions.schema.decoding import map_subschemas, resolve
from hames.journal.values import Json, JsonObject


def without_flaws(schema: JsonObject, only: Collection[str] | None = None) -> tuple[JsonObject, list[str]]:
    """Returns the schema and the keywords that were dropped. `only` names the keywords that may be dropped."""
    dropped: list[str] = []

    def is_flawed(key: str, value: Json) -> bool:
        if key == "$ref":
            return not isinstance(value, str) or resolve(schema, value) is None
        # Each keyword is tried alone, and without the schemas inside it, which get their own turn.
        return schema_mistake(map_subschemas({key: value}, lambda _: {})) is not None

    def repair(node: Json) -> Json:
        if not isinstance(node, dict):
            return node if isinstance(node, bool) else {}
        # Dropping `$schema` makes it the newest draft, in which a list of `items` has another name.
        node = {
            "prefixItems" if key == "items" and isinstance(value, list) else key: value for key, value in node.items()
        }
        flawed = [key for key, value in node.items() if (only is None or key in only) and is_flawed(key, value)]
        dropped.extend(flawed)
        return map_subschemas({key: node[key] for key in node if key not in (*flawed, "$schema")}, repair)

    return (repair(schema) if schema_mistake(schema) else schema), dropped
