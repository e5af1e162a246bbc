"""Runs a Python tool inside the sandbox. The job arrives on stdin, and the outcome is written to stdout."""

import asyncio
import base64
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any

from hames.journal.events import as_step_error, error_to_json
from hames.journal.values import File, Json, JsonObject, decode, encode, refuse, to_json
from hames.tools.callables import collected, finished
from hames.tools.contract import ToolCall
from hames.tools.python import PythonTool

_FILE = "\0file"


def pack(value: object) -> bytes:
    """Encode `value` as JSON, with any files embedded in base64."""

    def pack_file(part: object, field: str) -> Json:
        file = File(part) if isinstance(part, bytes) else part
        if not isinstance(file, File):
            return refuse(part, field)
        return {_FILE: [base64.b64encode(file.data).decode(), file.name, file.content_type]}

    return encode(to_json(value, "value", pack_file))


def unpack(value: Json) -> Any:
    if isinstance(value, dict) and _FILE in value:
        data, name, content_type = value[_FILE]
        return File(base64.b64decode(data), name, content_type)
    if isinstance(value, dict):
        return {key: unpack(item) for key, item in value.items()}
    return [unpack(item) for item in value] if isinstance(value, list) else value


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)  # Send the tool's own prints to stderr, so that they cannot corrupt the outcome.
        try:
            outcome = pack({"output": _call(unpack(decode(sys.stdin.buffer.read())))})
        except Exception as error:
            outcome = pack({"error": _describe(error)})
        channel.write(outcome)


def _describe(error: Exception) -> JsonObject:
    """The arguments with which the parent process rebuilds the error as a `ToolError`."""
    failure = as_step_error(error)
    return {
        "message": failure.message,
        "code": failure.code,
        "details": error_to_json(failure, "").get("details"),
        "retryable": failure.retryable,
        "retry_after_s": failure.retry_after_s,
    }


def _call(job: JsonObject) -> object:
    tool = _import(job["root"], job["module"], job["name"])
    result = tool.function(**tool.signature.keywords(job["values"], ToolCall(**job["call"])))
    return tool.signature.check_result(
        asyncio.run(finished(result)) if tool.is_async or inspect.isawaitable(result) else collected(result)
    )


def _import(root: str, module: str, name: str) -> PythonTool:
    """Import the tool inside a package at `root`, so that relative imports work as they do in the worker."""
    package = sys.modules["sandboxed"] = ModuleType("sandboxed")
    package.__path__ = [root]
    tool = getattr(importlib.import_module(f"sandboxed.{module}"), name, None)
    if not isinstance(tool, PythonTool):
        raise LookupError(f"a sandboxed tool must be defined at the top level of its file, and {name} is not")
    return tool
