"""The operations of an OpenAPI 3.0 or 3.1 document, each as an endpoint with an input schema."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hames.definitions.schemas import schema_mistake
from hames.definitions.tools import PLACEHOLDER, SAFE_METHODS, check_url
from hames.journal.values import Json, JsonObject
from hames.tools.endpoints import Endpoint, Place
from hames.tools.files import FILE_SCHEMA
from hames.tools.openapi_schemas import Document

METHODS = ("get", "head", "post", "put", "patch", "delete", "options")
_ENCODINGS = {"application/x-www-form-urlencoded": "form", "multipart/form-data": "multipart"}
_SEPARATORS = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|"}
_HEADERS_NOT_PARAMETERS = ("accept", "content-type", "authorization", "idempotency-key")


class Operation(NamedTuple):
    name: str
    description: str
    group: str | None
    endpoint: Endpoint
    schema: JsonObject


def import_operations(
    root: Json, base_url: str | None, headers: Mapping[str, Json], wanted: Callable[[str], bool]
) -> list[Operation]:
    """Raises a ValueError that names the operation at fault."""
    if not (isinstance(root, dict) and str(root.get("openapi")).startswith("3.")):
        raise ValueError("not an OpenAPI 3.0 or 3.1 document; convert a Swagger 2.0 one first")
    document = Document(root)
    operations: list[Operation] = []
    taken: set[str] = set()  # also by those that are not wanted, so that a name always means the same operation
    place = "paths"
    try:
        for path, item, method in _listed(document):
            place = f"{method.upper()} {path}"
            name = _free_name(item[method].get("operationId") or f"{method} {path}", taken)
            taken.add(name)
            if wanted(name):
                operations.append(_Importer(document, item, method, headers).operation(name, path, base_url))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"{place}: is not shaped as OpenAPI says ({type(error).__name__}: {error})") from None
    _check_schemas(document, operations)
    return operations


def _listed(document: Document) -> Iterator[tuple[str, JsonObject, str]]:
    for path, listed in (document.root.get("paths") or {}).items():
        if path.startswith("/"):
            item = document.follow(listed)
            yield from ((path, item, method) for method in METHODS if method in item)


def _free_name(wish: str, taken: set[str]) -> str:
    name = stem = re.sub(r"[^\w-]+", "_", str(wish)).strip("_")
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def _check_schemas(document: Document, operations: list[Operation]) -> None:
    """All at once, since operations share most of their schemas. Only a fault makes it go through them one by one."""
    each = [{key: value for key, value in operation.schema.items() if key != "$defs"} for operation in operations]
    if each and schema_mistake({"anyOf": each, "$defs": document.definitions}):
        for operation in operations:
            if mistake := schema_mistake(operation.schema):
                raise ValueError(f"{operation.name}: not a valid schema: {mistake}")


class _Importer:
    """Parameters and the body's fields become one flat set of arguments, unless their names collide."""

    def __init__(self, document: Document, item: JsonObject, method: str, headers: Mapping[str, Json]) -> None:
        self._document = document
        self._item = item
        self._method = method.upper()
        self._declared = item[method]
        self._headers = headers
        self._properties: JsonObject = {}
        self._schema: JsonObject = {"type": "object", "properties": self._properties, "required": []}
        self._places: dict[str, Place] = {}

    def operation(self, name: str, path: str, base_url: str | None) -> Operation:
        declared = self._declared
        listed = map(self._document.follow, [*self._item.get("parameters", []), *declared.get("parameters", [])])
        parameters = {("path", key): {"in": "path", "name": key} for key in PLACEHOLDER.findall(path)}
        for parameter in (parameters | {(found["in"], found["name"]): found for found in listed}).values():
            self._add_parameter(parameter)
        self._schema["additionalProperties"] = False
        body = {} if self._method in SAFE_METHODS else self._document.follow(declared.get("requestBody")) or {}
        encoding = self._add_body(body) if body.get("content") else "json"
        url = (base_url or self._server()).rstrip("/") + path
        endpoint = Endpoint(self._method, url, self._headers, encoding, self._places, not body.get("required"))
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
        if where not in ("path", "query", "header", "cookie"):
            raise ValueError(f"the parameter {wire_name} is in {where!r}, which OpenAPI 3 does not know")
        name = f"{where}_{wire_name}" if wire_name in self._properties else wire_name
        holder = next(iter(parameter["content"].values())) if parameter.get("content") else parameter
        schema = holder.get("schema", {})
        self._add(name, schema, parameter.get("description"), where == "path" or parameter.get("required"))
        if where != "path":
            self._places[name] = Place(where, wire_name, _style(parameter))

    def _add_body(self, body: JsonObject) -> str:
        """Returns the encoding."""
        content = {kind.partition(";")[0].strip(): media for kind, media in body["content"].items()}
        media_type = min(content, key=lambda kind: ("json" not in kind, kind not in _ENCODINGS))
        encoding: str = _ENCODINGS.get(media_type, media_type)
        declared = (content[media_type] or {}).get("schema")
        is_structured = "json" in encoding or media_type in _ENCODINGS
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
            self._places[name] = Place("body", name)
        return encoding

    def _add(self, name: str, schema: JsonObject, description: str | None, required: bool | None) -> None:
        self._properties[name] = schema | {"description": description} if description else schema
        if required:
            self._schema["required"].append(name)


def _style(parameter: JsonObject) -> str | None:
    if "content" in parameter:
        return "json"
    style = parameter.get("style", "form")
    if style == "deepObject":
        return "deepObject"
    return "explode" if parameter.get("explode", style == "form") else _SEPARATORS.get(style, ",")
