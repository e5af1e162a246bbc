"""The schemas of an OpenAPI 3.0 or 3.1 document, as JSON Schemas that stand on their own."""

import re
from urllib.parse import unquote

from hames.journal.values import Json, JsonObject
from hames.tools.files import FILE_SCHEMA

MAX_REFERENCE_HOPS = 50
# Keywords that hold one schema, a list of them or a table of them.
_ONE = {"items", "additionalProperties", "not", "contains", "if", "then", "else", "propertyNames"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_TABLE = ("properties", "patternProperties", "dependentSchemas")
_DROPPED = ("example", "xml", "externalDocs", "discriminator", "nullable", "$id", "$schema", "$defs", "definitions")


class Document:
    def __init__(self, root: JsonObject) -> None:
        self.root = root
        self.definitions: JsonObject = {}  # each referenced schema, converted once
        self._names: dict[str, str] = {}
        self._uses: dict[str, set[str]] = {}

    def follow(self, node: Json) -> Json:
        """What `node` stands for, if it is a reference."""
        for _ in range(MAX_REFERENCE_HOPS):
            if not (isinstance(node, dict) and "$ref" in node):
                return node
            node = self._at(node["$ref"])
        raise ValueError(f"the reference {node} leads only to itself")

    def standalone(self, schema: JsonObject) -> JsonObject:
        """`schema`, converted, with all that it refers to under `$defs`. References may form cycles."""
        pending: set[str] = set()
        converted: JsonObject = self._convert(schema, pending)
        needed: JsonObject = {}
        while pending:
            reference = pending.pop()
            name = self._names[reference]
            if name not in self.definitions:
                self.definitions[name] = self._convert(self._at(reference), self._uses.setdefault(name, set()))
            if name not in needed:
                needed[name] = self.definitions[name]
                pending |= self._uses[name]
        return converted | {"$defs": dict(sorted(needed.items()))} if needed else converted

    def _at(self, reference: str) -> Json:
        if not reference.startswith("#/"):
            raise ValueError(f"{reference} is in another file; bundle the document into one")
        node: Json = self.root
        try:
            for part in unquote(reference[2:]).split("/"):
                key = part.replace("~1", "/").replace("~0", "~")
                node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the reference {reference} leads nowhere") from None
        return node

    def _name(self, reference: str) -> str:
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.removeprefix("#/components/schemas/"))
            self._names[reference] = f"{name}_{len(self._names)}" if name in self._names.values() else name
        return self._names[reference]

    def _convert(self, schema: Json, uses: set[str]) -> Json:
        if not isinstance(schema, dict):
            return schema
        if schema.get("format") == "binary" or ("contentMediaType" in schema and "type" not in schema):
            return FILE_SCHEMA
        converted = {
            key: self._convert_keyword(key, value, uses)
            for key, value in schema.items()
            if key not in _DROPPED and not key.startswith("x-")
        }
        self._drop_read_only(schema, converted)
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(converted.get(flag), bool) and converted.pop(flag) and bound in converted:
                converted[flag] = converted.pop(bound)
        return _or_null(converted) if schema.get("nullable") is True else converted

    def _convert_keyword(self, key: str, value: Json, uses: set[str]) -> Json:
        if key == "$ref":
            uses.add(value)
            return f"#/$defs/{self._name(value)}"
        if key in _LIST:
            return [self._convert(item, uses) for item in value]
        if key in _TABLE:
            return {str(name): self._convert(item, uses) for name, item in value.items()}
        return self._convert(value, uses) if key in _ONE else value

    def _drop_read_only(self, schema: JsonObject, converted: JsonObject) -> None:
        """The server sets these, so a request need not, even where they are listed as required."""
        if not isinstance(converted.get("required", []), list):
            del converted["required"]  # a common slip: `required: true` on a property
        if "required" in converted:
            properties = {name: self.follow(item) for name, item in schema.get("properties", {}).items()}
            read_only = {name for name, item in properties.items() if isinstance(item, dict) and item.get("readOnly")}
            converted["required"] = [name for name in converted["required"] if name not in read_only]


def _or_null(schema: JsonObject) -> JsonObject:
    if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "$ref", *_LIST}:
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}
