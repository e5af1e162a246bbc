"""Imports an OpenAPI 3.0 or 3.1 document: each operation becomes an HTTP endpoint with a JSON Schema for its input."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from hames.definitions.base import check_url
from hames.definitions.schema.checks import schema_mistake
from hames.definitions.schema.decoding import alternatives
from hames.definitions.schema.repair import without_flaws
from hames.definitions.tools import PLACEHOLDER, SAFE_METHODS, OAuth
from hames.journal.values import Json, JsonObject, encode
from hames.tools.contract import FILE_SCHEMA
from hames.tools.transports.endpoints import ArgumentPlace, HttpEndpoint
from hames.tools.transports.security import Security
from hames.tools.transports.styles import Style

METHODS = ("get", "head", "post", "put", "patch", "delete", "options")
_ENCODINGS = {"application/x-www-form-urlencoded": "form", "multipart/form-data": "multipart"}
_MULTIPART = "multipart/form-data"
_HEADERS_NOT_PARAMETERS = ("accept", "content-type", "authorization", "idempotency-key")
MAX_REFERENCE_HOPS = 50
# These JSON Schema keywords hold one schema, a list of schemas, or a mapping of names to schemas.
_SCHEMA_KEYWORDS = {"items", "additionalProperties", "not", "contains", "if", "then", "else", "propertyNames"}
_SCHEMA_KEYWORDS |= {"unevaluatedItems", "unevaluatedProperties"}
_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPPING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_DROPPED = ("example", "xml", "externalDocs", "discriminator", "nullable", "$id", "$schema", "$defs", "definitions")

log = logging.getLogger("hames.tools")


class Operation(NamedTuple):
    name: str
    description: str
    group: str | None
    endpoint: HttpEndpoint
    schema: JsonObject


def import_operations(
    root: Json,
    base_url: str | None,
    headers: Mapping[str, Json],
    wanted: Callable[[str], bool],
    credentials: Mapping[str, str] | None = None,
    auth: OAuth | None = None,
) -> list[Operation]:
    """Raises a ValueError that names the operation at fault."""
    if not (isinstance(root, dict) and str(root.get("openapi")).startswith("3.")):
        raise ValueError("not an OpenAPI 3.0 or 3.1 document; convert a Swagger 2.0 one first")
    document = OpenApiDocument(root)
    operations: list[Operation] = []
    taken: set[str] = set()  # Unwanted operations take names too, so that a name always means the same operation.
    place = "components"
    try:
        schemes = (root.get("components") or {}).get("securitySchemes") or {}
        security = Security({name: document.follow(each) for name, each in schemes.items()}, credentials or {}, auth)
        for path, item, method in _list_operations(document):
            place = f"{method.upper()} {path}"
            name = _free_name(item[method].get("operationId") or f"{method} {path}", taken)
            taken.add(name)
            if wanted(name):
                operations.append(_Importer(document, item, method, headers, security).operation(name, path, base_url))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{place}: is not shaped as OpenAPI says ({type(error).__name__}: {error})") from None
    return _with_valid_schemas(document, operations)


def _list_operations(document: "OpenApiDocument") -> Iterator[tuple[str, JsonObject, str]]:
    for path, listed in (document.root.get("paths") or {}).items():
        if path.startswith("/"):
            item = document.follow(listed)
            yield from ((path, item, method) for method in METHODS if method in item)


def _free_name(preferred: str, taken: set[str]) -> str:
    name = stem = re.sub(r"[^\w-]+", "_", str(preferred)).strip("_")
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def _with_valid_schemas(document: "OpenApiDocument", operations: list[Operation]) -> list[Operation]:
    """Validate all schemas at once, since operations share most of them. On a mistake, find the operation at fault."""
    each = [{key: value for key, value in operation.schema.items() if key != "$defs"} for operation in operations]
    if not (each and schema_mistake({"anyOf": each, "$defs": document.definitions})):
        return operations
    valid = []
    for operation in operations:
        schema, dropped = without_flaws(operation.schema, only=["pattern"])  # Dialects of regular expressions differ.
        if mistake := schema_mistake(schema):
            raise ValueError(f"{operation.name}: not a valid schema: {mistake}")
        if dropped:
            log.warning("%s has a pattern that is not valid here, so only its server checks that", operation.name)
        valid.append(operation._replace(schema=schema))
    return valid


class _Importer:
    """Imports one operation. Its parameters and body fields become flat arguments, unless their names collide."""

    def __init__(
        self,
        document: "OpenApiDocument",
        item: JsonObject,
        method: str,
        headers: Mapping[str, Json],
        security: Security,
    ) -> None:
        self._document = document
        self._security = security
        self._item = item
        self._method = method.upper()
        self._declared = item[method]
        self._headers = headers
        self._properties: JsonObject = {}
        self._schema: JsonObject = {"type": "object", "properties": self._properties, "required": []}
        self._places: dict[str, ArgumentPlace] = {}
        self._path_styles: dict[str, Style] = {}

    def operation(self, name: str, path: str, base_url: str | None) -> Operation:
        declared = self._declared
        listed = map(self._document.follow, [*self._item.get("parameters", []), *declared.get("parameters", [])])
        parameters = {("path", key): {"in": "path", "name": key} for key in PLACEHOLDER.findall(path)}
        for parameter in (parameters | {(found["in"], found["name"]): found for found in listed}).values():
            self._add_parameter(parameter)
        self._schema["additionalProperties"] = False
        body = {} if self._method in SAFE_METHODS else self._document.follow(declared.get("requestBody")) or {}
        base, _, query = (base_url or self._server()).partition("?")
        url = base.rstrip("/") + path + (f"{'&' if '?' in path else '?'}{query}" if query else "")
        endpoint = HttpEndpoint(
            self._method, url, self._headers, "json", self._places, not body.get("required"), self._path_styles
        )
        endpoint = self._add_body(body, endpoint) if body.get("content") else endpoint
        endpoint = self._security.apply(endpoint, declared.get("security", self._document.root.get("security")))
        texts = dict.fromkeys(str(declared[key]).strip() for key in ("summary", "description") if declared.get(key))
        group = next(map(str, declared.get("tags") or ()), None)
        return Operation(name, "\n".join(texts), group, endpoint, self._document.standalone(self._schema))

    def _server(self) -> str:
        levels = (self._declared, self._item, self._document.root)
        server: JsonObject = next((level["servers"][0] for level in levels if level.get("servers")), {})
        variables = server.get("variables", {})
        url = PLACEHOLDER.sub(lambda found: str(variables[found[1]]["default"]), server.get("url", ""))
        if "://" not in url:
            raise ValueError("the document gives no absolute URL for its server; set base_url")
        return check_url(url)

    def _add_parameter(self, parameter: JsonObject) -> None:
        where, wire_name = parameter["in"], parameter["name"]
        if where == "header" and wire_name.lower() in (*_HEADERS_NOT_PARAMETERS, *map(str.lower, self._headers)):
            return
        if self._security.supplies(where, wire_name):
            return
        if where not in ("path", "query", "header", "cookie"):
            raise ValueError(f"the parameter {wire_name} is in {where!r}, which OpenAPI 3 does not know")
        name = f"{where}_{wire_name}" if wire_name in self._properties else wire_name
        holder = next(iter(parameter["content"].values())) if parameter.get("content") else parameter
        schema = holder.get("schema", {})
        self._add(name, schema, parameter.get("description"), where == "path" or parameter.get("required"))
        style = Style("json") if "content" in parameter else _style(parameter, where)
        if where == "path":
            self._path_styles[name] = style
        else:
            self._places[name] = ArgumentPlace(where, wire_name, style)

    def _add_body(self, body: JsonObject, endpoint: HttpEndpoint) -> HttpEndpoint:
        """Add the request body to the arguments, and return the endpoint with the way to encode it."""
        content = {kind.partition(";")[0].strip(): media or {} for kind, media in body["content"].items()}
        media_type = min(content, key=lambda kind: ("json" not in kind, kind not in _ENCODINGS))
        encoding: str = _ENCODINGS.get(media_type, media_type)
        declared, upload = content[media_type].get("schema"), content.get(_MULTIPART, {})
        is_structured = "json" in encoding or media_type in _ENCODINGS
        file_encoding = "base64" if is_structured and self._takes_files(declared) else None
        if upload and (media_type == _MULTIPART or self._takes_files(upload.get("schema"))):
            declared, file_encoding = self._either(declared, upload.get("schema")), "multipart"
        schema = self._document.follow(declared) or {}
        fields = schema.get("properties", {})
        is_plain = not schema.keys() & {"allOf", "anyOf", "oneOf"} and not fields.keys() & self._properties.keys()
        if is_structured and fields and is_plain:
            self._properties |= fields
            self._schema["required"] += schema.get("required", [])
            self._schema["additionalProperties"] = schema.get("additionalProperties", True)
        else:
            name = "request_body" if "body" in self._properties else "body"
            whole = declared or ({} if is_structured else FILE_SCHEMA)
            self._add(name, whole, body.get("description"), body.get("required"))
            self._places[name] = ArgumentPlace("body", name)
            if is_structured:
                endpoint = self._with_body_fields(endpoint, whole)
        styles = {
            name: _style(each, "query")
            for name, each in content[media_type].get("encoding", {}).items()
            if each.keys() & {"style", "explode", "allowReserved"}
        }
        types = {name: each.get("contentType", "") for name, each in upload.get("encoding", {}).items()}
        single_types = {name: kind for name, kind in types.items() if kind and not {",", "*"} & {*kind}}
        return replace(
            endpoint, encoding=encoding, field_styles=styles, part_types=single_types, file_encoding=file_encoding
        )

    def _with_body_fields(self, endpoint: HttpEndpoint, schema: JsonObject) -> HttpEndpoint:
        root = self._document.standalone(schema)
        forms = list(alternatives(root, root))
        items = [item for form in forms for item in alternatives(form.get("items"), root)]
        names = frozenset(name for part in (*forms, *items) for name in part.get("properties", ()))
        return replace(endpoint, body_fields=names, body_is_list=bool(items))

    def _takes_files(self, schema: Json) -> bool:
        return isinstance(schema, dict) and encode(FILE_SCHEMA["required"]) in encode(self._document.standalone(schema))

    def _either(self, first: Json, second: Json) -> Json:
        """The schema of a body that may be sent in two forms. Where it can, it keeps their fields side by side."""
        one, other = (self._document.follow(each) or {} for each in (first, second))
        if one == other:
            return first
        if not (one.get("properties") and other.get("properties")):
            return {"anyOf": [first or {}, second or {}]}
        fields = one["properties"] | other["properties"]
        fields |= {
            name: {"anyOf": [each, fields[name]]} for name, each in one["properties"].items() if each != fields[name]
        }
        required = [name for name in one.get("required", ()) if name in other.get("required", ())]
        return {"type": "object", "properties": fields, "required": required}

    def _add(self, name: str, schema: JsonObject, description: str | None, required: bool | None) -> None:
        self._properties[name] = schema | {"description": description} if description else schema
        if required:
            self._schema["required"].append(name)


def _style(declared: JsonObject, where: str) -> Style:
    name = declared.get("style", "simple" if where in ("path", "header") else "form")
    return Style(name, declared.get("explode", name == "form"), declared.get("allowReserved", False))


def _is_file(schema: JsonObject) -> bool:
    if "binary" in (schema.get("format"), schema.get("contentEncoding")):
        return True
    if "contentMediaType" not in schema or "type" not in schema:
        return "contentMediaType" in schema
    is_text = re.match(r"text/|.*(json|xml|yaml|jwt)$", schema["contentMediaType"])
    return not is_text and "contentEncoding" not in schema


class OpenApiDocument:
    def __init__(self, root: JsonObject) -> None:
        self.root = root
        self.definitions: JsonObject = {}  # Each referenced schema is converted once and kept here.
        self._names: dict[str, str] = {}
        self._uses: dict[str, set[str]] = {}

    def follow(self, node: Json) -> Json:
        """Return the target of `node` if it is a reference, and otherwise `node` itself."""
        for _ in range(MAX_REFERENCE_HOPS):
            if not (isinstance(node, dict) and "$ref" in node):
                return node
            node = self._at(node["$ref"])
        raise ValueError(f"the reference {node} leads only to itself")

    def standalone(self, schema: JsonObject) -> JsonObject:
        """Convert `schema` to JSON Schema, with everything it refers to under `$defs`. References may form cycles."""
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
        if _is_file(schema):
            return FILE_SCHEMA
        schema = self._without_required(schema, self._read_only_names(schema))
        converted = {
            key: self._convert_keyword(key, value, uses)
            for key, value in schema.items()
            if key not in _DROPPED and not key.startswith("x-")
        }
        if not isinstance(converted.get("required", []), list):
            del converted["required"]  # Documents often put `required: true` on a property by mistake.
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(converted.get(flag), bool) and converted.pop(flag) and bound in converted:
                converted[flag] = converted.pop(bound)
        return _or_null(converted) if schema.get("nullable") is True else converted

    def _convert_keyword(self, key: str, value: Json, uses: set[str]) -> Json:
        if key == "$ref":
            uses.add(value)
            return f"#/$defs/{self._name(value)}"
        if key in _LIST_KEYWORDS:
            return [self._convert(item, uses) for item in value]
        if key in _MAPPING_KEYWORDS:
            return {str(name): self._convert(item, uses) for name, item in value.items()}
        return self._convert(value, uses) if key in _SCHEMA_KEYWORDS else value

    def _parts(self, schema: Json) -> list[JsonObject]:
        """A schema, and all that it includes through `$ref` and `allOf`."""
        parts = [schema] if isinstance(schema, dict) else []
        for part in parts:
            included = [*([self._at(part["$ref"])] if "$ref" in part else ()), *part.get("allOf", ())]
            parts += [each for each in included if isinstance(each, dict) and not any(each is seen for seen in parts)]
        return parts

    def _read_only_names(self, schema: JsonObject) -> set[str]:
        if schema.keys().isdisjoint(("required", "allOf")):
            return set()
        fields = [field for part in self._parts(schema) for field in part.get("properties", {}).items()]
        return {name for name, field in fields if any(part.get("readOnly") for part in self._parts(field))}

    def _without_required(self, schema: Json, names: set[str], hops: int = 0) -> Json:
        """The server sets read-only properties, so a request need not. One part may require what another declares."""
        if not names or hops > MAX_REFERENCE_HOPS or not any(names & _required(part) for part in self._parts(schema)):
            return schema
        included = [*([self._at(schema["$ref"])] if "$ref" in schema else ()), *schema.get("allOf", ())]
        changed = {key: value for key, value in schema.items() if key != "$ref"}
        if _required(schema):
            changed["required"] = [name for name in schema["required"] if name not in names]
        if not any(names & _required(part) for each in included for part in self._parts(each)):
            return schema | changed
        return changed | {"allOf": [self._without_required(each, names, hops + 1) for each in included]}


def _required(schema: JsonObject) -> set[str]:
    return set(schema["required"]) if isinstance(schema.get("required"), list) else set()


def _or_null(schema: JsonObject) -> JsonObject:
    if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "$ref", *_LIST_KEYWORDS}:
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}
