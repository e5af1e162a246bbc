"""Builds callable `Tool` objects from tool files and Python functions."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NoReturn

from hames.definitions.base import Effect, label_of
from hames.definitions.templates.render import off_loop, render
from hames.definitions.tools import SAFE_METHODS, OAuth, Policy, Schemas, ToolSpec
from hames.errors import DefinitionError, Problem
from hames.journal.values import Json, JsonObject
from hames.kernel.steps import Attempt, Unfinished
from hames.kernel.view import RunView
from hames.tools.contract import Tool
from hames.tools.hub import ToolHub
from hames.tools.python import PythonTool, in_process
from hames.tools.transports.endpoints import HttpEndpoint, fixed_headers, http_transport, rendered_headers, with_bound
from hames.tools.transports.mcp_questions import Answers, call_with_questions
from hames.tools.transports.openapi import import_operations


def python_tool(hub: ToolHub, tool: PythonTool) -> Tool:
    spec = tool.spec
    needs_thread = not (spec.sandbox or tool.is_async)
    max_threads = spec.concurrency or hub.settings.blocking_concurrency
    threads = hub.busy_threads[label_of(spec.name, spec.version)]

    async def variant(run: RunView, _: JsonObject) -> Json:
        return [tool.identity, spec.env, run.record.username if tool.signature.call_parameter else None]

    return Tool(
        *(spec.name, spec.version, "python", spec.effect or "once", spec),
        hub.processes.python(tool) if spec.sandbox else in_process(tool, threads, max_threads),
        blocking=bool(spec.sandbox) or needs_thread,
        needs_thread=needs_thread,
        function=tool,
        result_schema=tool.signature.result_schema,
        variant=variant,
    )


def file_tools(hub: ToolHub, spec: ToolSpec, offered: list[JsonObject]) -> list[Tool]:
    """`offered` is what an MCP server listed when the snapshot was made."""
    if spec.endpoint:
        bodiless = spec.method == "DELETE"
        endpoint = HttpEndpoint(
            spec.method, spec.endpoint, spec.headers, spec.encoding, bodiless=bodiless, auth=spec.auth
        )
        return [_http_tool(hub, spec, spec.name, spec, endpoint)]
    if spec.command:
        send = hub.processes.command(spec, spec.command, hub.folder / spec.folder)
        effect, variant = spec.effect or "once", _constant([spec.command, spec.env])
        return [Tool(spec.name, spec.version, "command", effect, spec, send, blocking=True, variant=variant)]
    if spec.a2a:
        return [_a2a_tool(hub, spec)]
    if spec.mcp:
        members = [_mcp_tool(hub, spec, listed) for listed in offered if _is_wanted(spec, listed["name"])]
    else:
        members = _openapi_tools(hub, spec)
    # The server's or API's health check covers every tool that does not override it.
    whole = label_of(spec.name, spec.version)
    return [
        replace(tool, health_of=whole) if tool.policy.health_check is spec.health_check else tool for tool in members
    ]


def _http_tool(hub: ToolHub, spec: ToolSpec, name: str, policy: Policy, endpoint: HttpEndpoint) -> Tool:
    effect = policy.effect or ("read" if endpoint.method in SAFE_METHODS else "once")
    send = http_transport(hub.http, endpoint, effect)

    async def variant(run: RunView, args: JsonObject) -> Json:
        sent = [endpoint.method, endpoint.url, endpoint.encoding, await rendered_headers(endpoint, run, args)]
        sent += [await with_bound(endpoint, run, args)] if endpoint.bound else []
        return [*sent, *endpoint.cookies.items(), *_identity(endpoint.auth)]

    tool = Tool(name, spec.version, spec.kind, effect, policy, send, endpoint.url, fixed_headers(spec), variant=variant)
    return replace(tool, auth=endpoint.auth)


def _identity(auth: OAuth | None) -> list[Json]:
    return [auth.token_url, auth.client_id, auth.scopes] if auth else []


def _constant(value: Json) -> Callable[[RunView, JsonObject], Awaitable[Json]]:
    async def give(*_: object) -> Json:
        return value

    return give


def _openapi_tools(hub: ToolHub, spec: ToolSpec) -> list[Tool]:
    assert spec.openapi
    try:
        operations = import_operations(
            spec.openapi.content, spec.base_url, spec.headers, partial(_is_wanted, spec), spec.credentials, spec.auth
        )
    except ValueError as error:
        raise DefinitionError([Problem(spec.openapi.path, "", str(error))]) from None
    tools = []
    for operation in operations:
        found = {"description": operation.description, "group": operation.group, "input": operation.schema}
        policy = _member_policy(spec, operation.name, found, read_only=operation.endpoint.method in SAFE_METHODS)
        endpoint = operation.endpoint.binding(_overridden(spec, operation.name).get("bind", spec.bind))
        tools.append(_http_tool(hub, spec, f"{spec.name}.{operation.name}", policy, endpoint))
    return tools


def _mcp_tool(hub: ToolHub, spec: ToolSpec, listed: JsonObject) -> Tool:
    name = listed["name"]
    policy = _member_policy(spec, name, listed, read_only=spec.trusted and listed["read_only"])
    effect: Effect = policy.effect or "once"

    async def send(answers: Answers, attempt: Attempt, args: JsonObject) -> object:
        return await hub.mcp_server(spec).call(attempt, name, args, answers, effect, hub.settings.max_reply_bytes)

    full_name, headers = f"{spec.name}.{name}", fixed_headers(spec)
    variant = _constant([spec.mcp, headers, spec.env, *_identity(spec.auth)])
    tool = Tool(full_name, spec.version, "mcp", effect, policy, partial(send, Answers()), spec.mcp_url, headers)
    return replace(tool, variant=variant, auth=spec.auth, converse=partial(call_with_questions, full_name, send))


def _a2a_tool(hub: ToolHub, spec: ToolSpec) -> Tool:
    from hames.tools.transports.a2a_tasks import call_agent

    async def send(*_: object) -> NoReturn:
        raise Unfinished

    async def variant(run: RunView, args: JsonObject) -> Json:
        headers = await off_loop(render, spec.headers, {"args": args, "run": run.facts()})
        return [spec.a2a, headers, *_identity(spec.auth)]

    tool = Tool(spec.name, spec.version, "a2a", spec.effect or "once", spec, send, spec.a2a, fixed_headers(spec))
    return replace(tool, variant=variant, auth=spec.auth, converse=partial(call_agent, hub.http, spec))


def _is_wanted(spec: ToolSpec, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in spec.only)


def _overridden(spec: ToolSpec, name: str) -> JsonObject:
    matching = [override for pattern, override in spec.overrides.items() if fnmatchcase(name, pattern)]
    return {key: getattr(override, key) for override in matching for key in override.model_fields_set}


def _member_policy(spec: ToolSpec, name: str, found: JsonObject, *, read_only: bool) -> Policy:
    """Merge the file's keys, what the server or document says of this tool, and matching overrides, in that order."""
    input_schema, output_schema = found["input"], found.get("output")
    keys = {key: getattr(spec, key) for key in Policy.model_fields}
    keys["description"] = found["description"] or spec.description
    keys["group"] = spec.group or found.get("group") or spec.name
    keys["effect"] = "read" if read_only else spec.effect
    # Each entry of the file's `bind` applies only to the tools that take that argument.
    keys["bind"] = {key: value for key, value in spec.bind.items() if key in input_schema.get("properties", ())}
    keys |= _overridden(spec, name)
    declared: Schemas = keys["schemas"]
    keys["schemas"] = Schemas.model_construct(
        input=declared.input or input_schema, output=declared.output or output_schema
    )
    return Policy.model_construct(**keys)
