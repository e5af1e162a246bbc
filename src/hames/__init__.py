"""Hames: a durable runtime for AI agents and LLM workflows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hames.api.agent import Agent, AgentResult
    from hames.api.client import Client
    from hames.api.events import Event
    from hames.api.handles import RunHandle, Thread
    from hames.api.model import Model
    from hames.api.providers import ModelReply, ModelRequest, Provider
    from hames.api.runtime import Runtime
    from hames.api.session import Session
    from hames.children import ChildRun
    from hames.context import Context, Saga
    from hames.errors import HamesError, ModelError, RunError, StepError, ToolError, UsageError, WaitTimeout
    from hames.integrations.adapted import adapt
    from hames.journal.values import File, Usage
    from hames.runtime.deps import RunInfo, deps
    from hames.runtime.python_workflow import workflow
    from hames.tools.contract import ToolCall, idempotency_key
    from hames.tools.hooks import ModelCall, after_model, after_tool, before_model, before_tool
    from hames.tools.python import tool

__all__ = [
    "Agent",
    "AgentResult",
    "ChildRun",
    "Client",
    "Context",
    "Event",
    "File",
    "HamesError",
    "Model",
    "ModelCall",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "Provider",
    "RunError",
    "RunHandle",
    "RunInfo",
    "Runtime",
    "Saga",
    "Session",
    "StepError",
    "Thread",
    "ToolCall",
    "ToolError",
    "Usage",
    "UsageError",
    "WaitTimeout",
    "adapt",
    "after_model",
    "after_tool",
    "before_model",
    "before_tool",
    "deps",
    "idempotency_key",
    "tool",
    "workflow",
]

# Each is imported on first use, so that `import hames` and `hames --help` are quick.
_MODULES = {
    "api.agent": ["Agent", "AgentResult"],
    "api.model": ["Model"],
    "api.client": ["Client"],
    "api.events": ["Event"],
    "api.handles": ["RunHandle", "Thread"],
    "api.providers": ["ModelReply", "ModelRequest", "Provider"],
    "api.runtime": ["Runtime"],
    "api.session": ["Session"],
    "children": ["ChildRun"],
    "context": ["Context", "Saga"],
    "errors": ["HamesError", "ModelError", "RunError", "StepError", "ToolError", "UsageError", "WaitTimeout"],
    "integrations.adapted": ["adapt"],
    "journal.values": ["File", "Usage"],
    "runtime.deps": ["RunInfo", "deps"],
    "runtime.python_workflow": ["workflow"],
    "tools.contract": ["ToolCall", "idempotency_key"],
    "tools.hooks": ["ModelCall", "after_model", "after_tool", "before_model", "before_tool"],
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
