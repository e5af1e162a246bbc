"""Hames: a durable runtime for AI agents and LLM workflows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hames.api.agent import Agent, AgentResult
    from hames.api.model import Model
    from hames.api.runtime import RunHandle, Runtime
    from hames.context import Context
    from hames.errors import HamesError, ModelError, RunError, StepError, ToolError, UsageError, WaitTimeout
    from hames.journal.values import File, Usage
    from hames.runtime.python_workflow import workflow
    from hames.tools.contract import ToolCall, idempotency_key
    from hames.tools.hooks import after_tool, before_tool
    from hames.tools.python import tool

__all__ = [
    "Agent",
    "AgentResult",
    "Context",
    "File",
    "HamesError",
    "Model",
    "ModelError",
    "RunError",
    "RunHandle",
    "Runtime",
    "StepError",
    "ToolCall",
    "ToolError",
    "Usage",
    "UsageError",
    "WaitTimeout",
    "after_tool",
    "before_tool",
    "idempotency_key",
    "tool",
    "workflow",
]

# Each is imported on first use, so that `import hames` and `hames --help` are quick.
_MODULES = {
    "api.agent": ["Agent", "AgentResult"],
    "api.model": ["Model"],
    "api.runtime": ["RunHandle", "Runtime"],
    "context": ["Context"],
    "errors": ["HamesError", "ModelError", "RunError", "StepError", "ToolError", "UsageError", "WaitTimeout"],
    "journal.values": ["File", "Usage"],
    "runtime.python_workflow": ["workflow"],
    "tools.contract": ["ToolCall", "idempotency_key"],
    "tools.hooks": ["after_tool", "before_tool"],
    "tools.python": ["tool"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return importlib.import_module("hames.testing")
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"hames.{module}"), name))
        raise AttributeError(f"module 'hames' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
