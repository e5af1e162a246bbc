"""The gate that every tool call passes, whether a workflow, an agent or a request makes it."""

import asyncio
import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hames.definitions.registry import Registry, label_of
from hames.definitions.schemas import Violation, violations
from hames.definitions.tools import PLACEHOLDER, UNDECLARED_EFFECT
from hames.definitions.wording import suggest
from hames.errors import Problem, ToolError
from hames.journal.secrets import Secrets
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.tools.assembly import python_tool
from hames.tools.call import Call
from hames.tools.contract import Tool, ToolInfo, ToolResult
from hames.tools.email import email_step
from hames.tools.hooks import Hook
from hames.tools.http import Request, header_value, parse_url
from hames.tools.python import PythonTool

if TYPE_CHECKING:
    from hames.tools.hub import ToolHub

DEFAULT_RETRIES = 3


class Gate:
    """The tools of one snapshot of the definitions. A `ref` is `name` or `name@version`."""

    def __init__(
        self, hub: "ToolHub", tools: Iterable[Tool], hooks: Iterable[Hook], absent: dict[str, str], secrets: Secrets
    ) -> None:
        self.secrets = secrets
        self.hub = hub
        self.tools = list(tools)
        self.absent = absent  # optional MCP servers that were down, each with the reason
        self.built_in: dict[str, Tool] = {}  # found by name, and never listed or offered
        self.versions: dict[str, str] = {}  # what a bare name means, where that is not the highest version
        self._registry = Registry(self.tools)
        self._hooks = list(hooks)

    def including(self, functions: Iterable[PythonTool]) -> "Gate":
        """This gate with more tools. Each hides any tool that has its name and version."""
        known = {tool.function for tool in self.tools}
        added = {tool.label: tool for tool in (python_tool(self.hub, each) for each in functions if each not in known)}
        if not added:
            return self
        gate = copy.copy(self)
        gate.tools = [*(tool for tool in self.tools if tool.label not in added), *added.values()]
        gate._registry = Registry(gate.tools)
        return gate

    def names(self) -> list[str]:
        return [tool.name for tool in self._registry]

    def find(self, ref: str) -> Tool:
        held = self._registry.get(label_of(ref, self.versions[ref])) if ref in self.versions else None
        if tool := held or self._registry.get(ref) or self.built_in.get(ref):
            return tool
        if reason := self.absent.get(ref.partition(".")[0]):
            raise ToolError(f"{ref} cannot be called: {reason}", code="tool_down")
        known = [tool.label for tool in self.tools] if "@" in ref else self.names()
        raise ToolError(f"unknown tool '{ref}'{suggest(ref, known)}", code="unknown_tool")

    def describe(self, ref: str) -> ToolInfo:
        """Its `state` is as of the last `refresh`, and differs between resumes: record what is decided by it."""
        return self._describe(self.find(ref))

    async def refresh(self) -> None:
        """Learn which tools other processes have found degraded or down."""
        watched = [tool for tool in self.tools if tool.policy.sla or tool.policy.health_check]
        await asyncio.gather(*(self.hub.monitor(tool).refresh() for tool in watched))

    async def report(self) -> list[JsonObject]:
        """Every version of every tool, with its state and the latency of its recent calls."""
        rows = []
        for tool in sorted(self.tools, key=lambda tool: tool.name):
            monitor = self.hub.monitor(tool)
            await monitor.refresh()
            standing = {"state": monitor.state(tool.policy), "reason": monitor.reason(tool.policy)}
            rows.append(vars(self._describe(tool)) | {"kind": tool.kind} | standing | monitor.status.figures())
        return rows + [
            {"name": name, "kind": "mcp", "state": "down", "reason": reason} for name, reason in self.absent.items()
        ]

    def warnings(self) -> list[str]:
        """What no file shows: Python tools that declare no effect."""
        undeclared = [tool for tool in self.tools if tool.kind == "python" and tool.policy.effect is None]
        return [f"tool {tool.name}: {UNDECLARED_EFFECT}" for tool in undeclared]

    def problems(self) -> list[Problem]:
        """What is wrong with the Python tools' options. Those of files are checked with their project."""
        return [
            Problem(f"tool {tool.name}", ".".join(map(str, place)), message)
            for tool in self.tools
            if tool.kind == "python"
            for place, message in tool.policy.policy_problems(self._may_exist, self.names())
        ]

    def check_args(self, ref: str, args: Json) -> list[Violation]:
        """What is wrong with a caller's arguments. Bound ones are passed over, since the runtime replaces them."""
        tool = self.find(ref)
        if isinstance(args, dict):
            args = {name: value for name, value in args.items() if name not in tool.policy.bind}
        return violations(_offered_schema(tool), args)

    def hooks(self, when: str, tool: str) -> list[Hook]:
        return [hook for hook in self._hooks if hook.applies(when, tool)]

    async def call(
        self,
        scope: Scope,
        name: str,
        ref: str,
        args: Json,
        *,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> ToolResult:
        """Take the steps of one call at `name`. A failure is a `StepError`; doubt never comes out of here."""
        return await Call(self, scope.within(name), self.find(ref)).make(args, timeout_s, retries)

    async def http_get(
        self,
        scope: Scope,
        name: str,
        url: Json,
        *,
        headers: JsonObject | None = None,
        trusted: bool = False,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> Json:
        """`trusted` says that the host is written in a definition. Any other must pass the egress policy."""

        async def get(attempt: Attempt) -> object:
            sent = {key: header_value(key, value) for key, value in (headers or {}).items() if value is not None}
            return await self.hub.http.call(attempt, Request("GET", parse_url(url), sent, trusted=trusted))

        step = Step("http_get", {"url": url, "headers": headers} if headers else {"url": url}, get)
        return await scope.step(name, self._limited(step, timeout_s, retries))

    async def send_email(
        self,
        scope: Scope,
        name: str,
        *,
        to: Json,
        subject: Json,
        body: Json,
        attachments: Json = None,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> Json:
        """Returns {message_id}."""
        fields = {"to": to, "subject": subject, "body": body, "attachments": attachments}
        step = email_step(self.hub.smtp, self.hub.folder, scope.run.recorder.to_json(fields, "email"))
        return await scope.step(name, self._limited(step, timeout_s, retries))

    def _may_exist(self, ref: str) -> bool:
        return self._registry.get(ref) is not None or ref.partition(".")[0] in self.absent

    def _limited(self, step: Step, timeout_s: float | None, retries: int | None) -> Step:
        step.timeout_s = timeout_s or self.hub.settings.timeout
        step.retries = DEFAULT_RETRIES if retries is None else retries
        step.error_class = ToolError
        return step

    def _describe(self, tool: Tool) -> ToolInfo:
        policy = tool.policy
        return ToolInfo(
            name=tool.name,
            version=tool.version,
            description=policy.description,
            input_schema=_offered_schema(tool),
            effect=tool.effect,
            group=policy.group,
            permission=policy.permission,
            polling=policy.polling,
            state=self.hub.monitor(tool).state(policy),
        )


def _offered_schema(tool: Tool) -> JsonObject:
    """The input schema less the bound arguments. With none declared, it is what the URL asks for."""
    schema, bound = tool.policy.schemas.input, tool.policy.bind
    if schema is None:
        placeholders = list(dict.fromkeys(PLACEHOLDER.findall(tool.url or "")))
        properties = {name: {"type": ["string", "number"]} for name in placeholders}
        schema = {"properties": properties, "required": placeholders} if placeholders else {}
    offered = {"type": "object", **schema}
    if bound and "properties" in schema:
        offered["properties"] = {name: value for name, value in schema["properties"].items() if name not in bound}
    if bound and "required" in schema:
        offered["required"] = [name for name in schema["required"] if name not in bound]
    return offered
