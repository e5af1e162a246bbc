import json
import os
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from hames.errors import DefinitionError
from hames.journal.values import File


@pytest.fixture
async def petstore(desk, site):
    document = Path(os.environ.get("HAMES_TEST_DATA", "")) / "petstore/openapi.yaml"
    if not document.exists():
        pytest.skip("HAMES_TEST_DATA holds no petstore/openapi.yaml")
    site.routes["*"] = {"ok": True}
    await desk.open({"name": "pets", "openapi": str(document), "base_url": f"{site.url}/v3"})


async def test_all_of_the_petstore_imports(desk, petstore):
    assert len(desk.gate.names()) == 19
    effects = [desk.gate.describe(f"pets.{name}").effect for name in ("getPetById", "addPet", "deletePet")]
    assert effects == ["read", "once", "once"]


async def test_petstore_calls_put_each_argument_in_its_place(desk, site, petstore):
    pet = {"name": "rex", "photoUrls": [], "category": {"id": 1}}
    await desk.output("pets.addPet", pet)
    await desk.output("pets.findPetsByTags", {"tags": ["a b", "c"]})
    await desk.output("pets.deletePet", {"petId": 7, "api_key": "k"})
    await desk.output("pets.updatePetWithForm", {"petId": 7, "name": "max"})
    await desk.output("pets.uploadFile", {"petId": 7, "body": File(b"\x00\x01")})
    await desk.output("pets.updateUser", {"username": "ann", "body": {"username": "anna"}})
    await desk.output("pets.createUsersWithListInput", {"body": [{"id": 1}]})
    assert [(request.method, request.target, request.body) for request in site.received] == [
        ("POST", "/v3/pet", json.dumps(pet, separators=(",", ":")).encode()),
        ("GET", "/v3/pet/findByTags?tags=a%20b&tags=c", b""),
        ("DELETE", "/v3/pet/7", b""),
        ("POST", "/v3/pet/7?name=max", b""),
        ("POST", "/v3/pet/7/uploadImage", b"\x00\x01"),
        ("PUT", "/v3/user/ann", b'{"username":"anna"}'),
        ("POST", "/v3/user/createWithList", b'[{"id":1}]'),
    ]
    assert site.received[2].headers["api_key"] == "k"
    assert "category.id" in (await desk.error("pets.addPet", pet | {"category": {"id": "x"}}))["message"]


async def open_api(desk, site, paths, schemas=None, version="3.0.3", **keys):
    site.routes["*"] = {}
    servers = [{"url": "http://127.0.0.1:{port}/api/", "variables": {"port": {"default": str(site.port)}}}]
    document = {"openapi": version, "servers": servers, "paths": paths, "components": {"schemas": schemas or {}}}
    desk.write("api.json", json.dumps(document))
    await desk.open({"name": "api", "openapi": "../api.json", **keys})


def posting(schema, media_type="application/json", **keys):
    return {"post": {"operationId": "add", "requestBody": {"content": {media_type: {"schema": schema}}}, **keys}}


NODE = {"$ref": "#/components/schemas/Node"}


@pytest.mark.parametrize(
    ("version", "size"),
    [
        ("3.0.3", {"type": "integer", "nullable": True, "minimum": 0, "exclusiveMinimum": True}),
        ("3.1.0", {"type": ["integer", "null"], "exclusiveMinimum": 0}),
    ],
)
async def test_recursive_schemas_are_checked_at_every_depth(desk, site, version, size):
    properties = {"id": {"readOnly": True}, "size": size, "children": {"type": "array", "items": NODE}}
    node = {"type": "object", "required": ["id", "size"], "properties": properties}
    await open_api(desk, site, {"/nodes": posting(NODE)}, {"Node": node}, version)
    tree = {"size": 1, "children": [{"size": None, "children": [{"size": 2}]}]}
    await desk.output("api.add", tree)
    assert (site.received[0].target, site.received[0].json) == ("/api/nodes", tree)
    bad = {"size": 1, "children": [{"size": 1, "children": [{"size": 0}]}]}
    assert "children[0].children[0].size" in (await desk.error("api.add", bad))["message"]


async def test_forms_uploads_and_query_styles(desk, site):
    fields = {"type": "object", "properties": {"note": {"type": "string"}}}
    upload = {"type": "object", "properties": {"photo": {"type": "string", "format": "binary"}}}
    parameters = [
        {"name": "ids", "in": "query", "explode": False, "schema": {"type": "array"}},
        {"name": "filter", "in": "query", "style": "deepObject", "schema": {"type": "object"}},
        {"name": "session", "in": "cookie", "schema": {"type": "string"}},
    ]
    paths = {
        "/form": posting(fields, "application/x-www-form-urlencoded"),
        "/upload": posting(upload, "multipart/form-data"),
        "/items/{id}": {"parameters": parameters, "get": {}},
    }
    await open_api(desk, site, paths)
    await desk.output("api.add", {"note": "a&b"})
    await desk.output("api.add_2", {"photo": File(b"pixels", "cat.png")})
    await desk.output("api.get_items_id", {"id": 1, "ids": [1, 2], "filter": {"a": "b"}, "session": "x; admin=1"})
    form, multipart, query = site.received
    assert parse_qs(form.body.decode()) == {"note": ["a&b"]}
    assert b'filename="cat.png"' in multipart.body
    assert query.target == "/api/items/1?ids=1,2&filter%5Ba%5D=b"
    assert query.headers["Cookie"] == "session=x%3B%20admin%3D1"


async def test_the_files_keys_govern_every_operation(desk, site):
    paths = {f"/{name}/{{user}}": {"get": {"operationId": name}} for name in ("mine", "secret", "unused")}
    keys = {"bind": {"user": "{{ run.user }}"}, "only": ["mine", "sec*"], "overrides": {"secret": {"approval": True}}}
    await open_api(desk, site, paths, **keys)
    assert sorted(desk.gate.names()) == ["api.mine", "api.secret"]
    await desk.output("api.mine", {"user": "mallory"})
    assert (await desk.call("api.secret"))["status"] == "waiting"
    assert [request.target for request in site.received] == ["/api/mine/local"]


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (posting(NODE), "POST /a: the reference #/components/schemas/Node leads nowhere"),
        (posting({"$ref": "other.yaml#/A"}), "another file"),
        (posting({"type": "text"}), "add: not a valid schema"),
        ({"get": {"parameters": [{"name": "a"}]}}, "GET /a: is not shaped"),
        ({"get": {"servers": [{"url": "/v1"}]}}, "set base_url"),
    ],
)
async def test_a_fault_in_a_document_names_its_operation(desk, site, item, words):
    with pytest.raises(DefinitionError, match=words):
        await open_api(desk, site, {"/a": item})


async def test_one_health_check_covers_a_whole_api(desk, site):
    paths = {f"/{name}": {"get": {"operationId": name}} for name in "abc"}
    await open_api(desk, site, paths, health_check={"endpoint": "/health", "body_regex": "ok"})
    for _ in range(5):
        await desk.gate.check_health()
        desk.rig.clock.advance(30)
    assert len(site.at("/health")) == 5
    assert [row["state"] for row in await desk.gate.report()] == ["down"] * 3


async def test_a_form_whose_media_type_has_a_charset_is_still_a_form(desk, site):
    fields = {"type": "object", "properties": {"note": {"type": "string"}}}
    await open_api(desk, site, {"/form": posting(fields, "application/x-www-form-urlencoded; charset=utf-8")})
    await desk.output("api.add", {"note": "hi"})
    assert site.received[0].body == b"note=hi"


@pytest.mark.parametrize(("only", "target"), [("add", "/api/a"), ("add_2", "/api/b")])
async def test_an_operations_name_does_not_depend_on_which_others_are_imported(desk, site, only, target):
    await open_api(desk, site, {"/a": posting({}), "/b": posting({})}, only=[only])
    await desk.output(f"api.{only}")
    assert site.received[0].target == target


async def test_a_null_cookie_is_not_sent(desk, site):
    await open_api(desk, site, {"/a": {"get": {"parameters": [{"name": "session", "in": "cookie"}]}}})
    await desk.output("api.get_a", {"session": None})
    assert "Cookie" not in site.received[0].headers


async def test_a_get_offers_no_body_since_it_sends_none(desk, site):
    body = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}
    await open_api(desk, site, {"/a": {"get": {"operationId": "find", "requestBody": body}}})
    assert desk.gate.describe("api.find").input_schema["properties"] == {}
    await desk.output("api.find")


COLORS, RGB = ["blue", "bl,ack"], {"R": 100, "G": 200}


# These follow the table of style examples in the OpenAPI specification.
@pytest.mark.parametrize(
    ("where", "style", "explode", "expected"),
    [
        ("path", "simple", False, ["blue,bl%2Cack", "R,100,G,200"]),
        ("path", "simple", True, ["blue,bl%2Cack", "R=100,G=200"]),
        ("path", "label", False, [".blue,bl%2Cack", ".R,100,G,200"]),
        ("path", "label", True, [".blue.bl%2Cack", ".R=100.G=200"]),
        ("path", "matrix", False, [";c=blue,bl%2Cack", ";c=R,100,G,200"]),
        ("path", "matrix", True, [";c=blue;c=bl%2Cack", ";R=100;G=200"]),
        ("query", "form", False, ["?c=blue,bl%2Cack", "?c=R,100,G,200"]),
        ("query", "form", True, ["?c=blue&c=bl%2Cack", "?R=100&G=200"]),
        ("query", "spaceDelimited", False, ["?c=blue%20bl%2Cack", "?c=R%20100%20G%20200"]),
        ("header", "simple", True, ["blue,bl,ack", "R=100,G=200"]),
    ],
)
async def test_parameters_are_written_in_their_styles(desk, site, where, style, explode, expected):
    parameter = {"name": "c", "in": where, "style": style, "explode": explode}
    await open_api(
        desk, site, {"/{c}" if where == "path" else "/": {"get": {"operationId": "get", "parameters": [parameter]}}}
    )
    for value in (COLORS, RGB):
        await desk.output("api.get", {"c": value})
    assert [each.headers.get("c") or each.target.removeprefix("/api/") for each in site.received] == expected


async def test_a_form_s_fields_follow_their_encoding(desk, site):
    item = posting({"properties": {"items": {}, "tags": {}, "note": {}}}, "application/x-www-form-urlencoded")
    [media] = item["post"]["requestBody"]["content"].values()
    media["encoding"] = {"items": {"style": "deepObject", "explode": True}, "tags": {"explode": False}}
    await open_api(desk, site, {"/": item})
    await desk.output("api.add", {"items": [{"price": {"id": "a b"}}], "tags": [1, 2], "note": {"a": True}})
    sent = {"items[0][price][id]": ["a b"], "tags": ["1,2"], "note": ['{"a":true}']}
    assert {
        name: [each.replace(": ", ":")] for name, [each] in parse_qs(site.received[0].body.decode()).items()
    } == sent


@pytest.mark.parametrize(
    "binary", [{"format": "binary"}, {"contentEncoding": "binary"}, {"contentMediaType": "application/octet-stream"}]
)
async def test_a_file_s_bytes_are_sent_whichever_way_a_body_is_offered(desk, site, binary):
    upload = {"properties": {"name": {"type": "string"}, "photo": {"type": "string"} | binary}, "required": ["photo"]}
    both = posting({"properties": {"name": {"type": "string"}}})
    both["post"]["requestBody"]["content"]["multipart/form-data"] = {"schema": upload}
    await open_api(desk, site, {"/both": both, "/json": posting(upload, operationId="embed")})
    await desk.output("api.add", {"name": "Rex"})
    await desk.output("api.add", {"name": "Rex", "photo": File(b"\x89bytes")})
    await desk.output("api.embed", {"photo": File(b"\x89bytes")})
    plain, parts, embedded = site.received
    assert (plain.json, embedded.json) == ({"name": "Rex"}, {"photo": "iWJ5dGVz"})
    assert parts.headers["Content-Type"].startswith("multipart/") and b"\r\n\x89bytes\r\n" in parts.body


async def test_credentials_go_where_the_security_schemes_say(desk, site):
    schemes = {where: {"type": "apiKey", "in": where, "name": "key"} for where in ("query", "header", "cookie")}
    schemes |= {kind: {"type": "http", "scheme": kind} for kind in ("basic", "bearer")}
    needs = {"all": [{"query": [], "header": [], "cookie": []}], "basic": [{"unknown": []}, {"basic": []}], "open": []}
    paths = {f"/{name}": {"get": {"operationId": name, "security": each}} for name, each in needs.items()}
    paths["/bearer"] = {
        "get": {"operationId": "bearer", "parameters": [{"name": "key", "in": "query", "required": True}]}
    }
    document = {
        "openapi": "3.0.3",
        "paths": paths,
        "security": [{"bearer": []}],
        "components": {"securitySchemes": schemes},
    }
    desk.write("api.json", json.dumps(document))
    site.routes["*"] = {}
    credentials = {"query": "q&1", "header": "{{ h }}", "cookie": "c=", "basic": "me:pw", "bearer": "t"}
    tool = {"name": "api", "openapi": "../api.json", "base_url": f"{site.url}/v1/?version=2"}
    await desk.open(tool | {"credentials": credentials})
    for name in ("all", "basic", "bearer", "open"):
        await desk.output(f"api.{name}")
    shown = ("key", "Cookie", "Authorization")
    assert [(each.target, *filter(None, map(each.headers.get, shown))) for each in site.received] == [
        ("/v1/all?version=2&key=q%261", "{{ h }}", "key=c="),
        ("/v1/basic?version=2", "Basic bWU6cHc="),
        ("/v1/bearer?version=2", "Bearer t"),
        ("/v1/open?version=2",),
    ]
    with pytest.raises(DefinitionError, match="security scheme 'baerer'"):
        await desk.open(tool | {"credentials": {"baerer": "t"}})


async def test_a_read_only_property_is_not_required_in_any_part_of_a_schema(desk, site):
    def named(name):
        return {"$ref": f"#/components/schemas/{name}"}

    schemas = {
        "Stamp": {"type": "string", "readOnly": True},
        "Stored": {"properties": {"id": {"readOnly": True}, "at": {"allOf": [named("Stamp")]}}, "required": ["at"]},
        "Named": {"properties": {"name": {"type": "string", "pattern": r"^[\w-.]+$"}}, "required": ["id", "name"]},
        "Pet": {"allOf": [named("Stored"), named("Named")], "required": ["id"]},
    }
    await open_api(desk, site, {"/": posting(named("Pet"))}, schemas=schemas)
    await desk.output("api.add", {"body": {"name": "Rex"}})
    assert "name" in (await desk.error("api.add", {"body": {}}))["message"]


OWNED = {"type": "object", "properties": {"user": {"type": "string"}, "n": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "parameters", "args", "target", "body"),
    [
        ({"oneOf": [NODE]}, [], {"body": {"user": "eve", "n": 1}}, "/a", {"user": "local", "n": 1}),
        ({"allOf": [NODE]}, [], {}, "/a", {"user": "local"}),
        ({"type": "array", "items": NODE}, [], {"body": [{"user": "eve"}, {}]}, "/a", [{"user": "local"}] * 2),
        (NODE, [("n", "query")], {"n": 1, "body": {"user": "eve"}}, "/a?n=1", {"user": "local"}),
        (
            NODE,
            [("user", "header"), ("user", "query")],
            {"query_user": "eve", "body": {"user": "eve"}},
            "/a?user=local",
            {"user": "local"},
        ),
    ],
)
async def test_bind_reaches_a_whole_body_and_a_renamed_parameter(desk, site, schema, parameters, args, target, body):
    paths = {"/a": posting(schema, parameters=[{"name": name, "in": where} for name, where in parameters])}
    await open_api(desk, site, paths, {"Node": OWNED}, bind={"user": "{{ run.user }}", "other": 1})
    await desk.output("api.add", args)
    assert [(each.target, json.loads(each.body)) for each in site.received] == [(f"/api{target}", body)]
