"""The HTTP application. To add routes, write a module in routes/ and list it here."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from hames.journal.values import JsonObject
from hames.server import problems
from hames.server.auth import AuthMiddleware, is_guarded
from hames.server.event_schemas import event_schemas
from hames.server.responses import JsonResponse
from hames.server.routes import (
    changes,
    chat,
    console,
    debugging,
    definitions,
    events,
    files,
    health,
    peers,
    retrieval,
    runs,
    stats,
    sync,
    threads,
    tools,
    waits,
    webhooks,
    workspaces,
)
from hames.server.shapes import Problem
from hames.server.state import ServerState

ROUTES = (
    runs,
    changes,
    events,
    debugging,
    stats,
    waits,
    threads,
    retrieval,
    workspaces,
    definitions,
    tools,
    files,
    sync,
    webhooks,
    chat,
    peers,
    health,
    console,
)


def create_app(server: ServerState) -> FastAPI:
    app = FastAPI(
        title="Hames",
        version=version("hames"),
        default_response_class=JsonResponse,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # The documentation pages would load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        strict_content_type=False,  # Keys are never cookies, so another site cannot post in a user's name.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.server = server
    app.add_middleware(AuthMiddleware, server=server)
    problems.handle_errors(app)
    for module in ROUTES:
        app.include_router(module.router)
    app.openapi = partial(_openapi_document, app)  # type: ignore[method-assign]
    return app


def _openapi_document(app: FastAPI) -> JsonObject:
    """Build the OpenAPI document, including what the auth middleware and the error handlers add to the routes."""
    if app.openapi_schema:
        return app.openapi_schema
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    components["schemas"] = {name: schema for name, schema in components["schemas"].items() if "Validation" not in name}
    components["schemas"]["Problem"] = Problem.model_json_schema()
    components["schemas"] |= event_schemas()
    problem = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": problem}
            if is_guarded(path, method):
                operation["security"] = [{"key": []}]
    app.openapi_schema = document
    return document
