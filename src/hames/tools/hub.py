"""What the tools of a process share, across runs and snapshots: connections, breakers, health and caps."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hames.definitions.project import Project
from hames.definitions.registry import label_of
from hames.definitions.settings import Settings
from hames.definitions.tools import ToolSpec
from hames.errors import ToolError, UsageError
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject, encode
from hames.kernel.host import Host
from hames.tools.assembly import file_tools, fixed_headers, python_tool
from hames.tools.chores import Chores
from hames.tools.contract import Tool
from hames.tools.delivery import Capacity
from hames.tools.egress import EgressPolicy
from hames.tools.gate import Gate
from hames.tools.health import check_if_due, next_check_in_s
from hames.tools.hooks import Hook
from hames.tools.http import HttpClient
from hames.tools.monitor import Monitor
from hames.tools.processes import Processes
from hames.tools.python import PythonTool

if TYPE_CHECKING:
    from hames.tools.mcp import McpServer

LONGEST_HEALTH_PAUSE_S = 5.0  # so that new definitions are noticed
SHORTEST_HEALTH_PAUSE_S = 0.02
CLOSE_GRACE_S = 5

log = logging.getLogger("hames.tools")


class ToolHub:
    def __init__(self, host: Host, settings: Settings, folder: Path) -> None:
        self.settings = settings.tools
        self.smtp = settings.smtp
        self.folder = folder.absolute()
        self.http = HttpClient(EgressPolicy(settings.egress.allow), self.settings.max_reply_bytes)
        self.processes = Processes(self.folder, settings.store, self.settings.max_reply_bytes)
        self.chores = Chores(log, "update a tool's shared state")
        self.host = host
        self.busy_threads: defaultdict[str, set[object]] = defaultdict(set)  # by a Python tool's label
        self._monitors: dict[str, Monitor] = {}
        self._capacities: dict[tuple[str, int], Capacity] = {}
        self._mcp_servers: dict[bytes, McpServer] = {}

    async def close(self) -> None:
        """Call it before the store closes."""
        for monitor in self._monitors.values():
            monitor.share()
        await asyncio.gather(*(server.close() for server in self._mcp_servers.values()))
        await self.chores.finish(0 if self.host.store.commits.is_down else CLOSE_GRACE_S)
        await self.http.close()

    async def discover(self, project: Project) -> JsonObject:
        """What each MCP server offers now: {tools}, or {error} for an optional one that is down."""
        specs = [spec for spec in _all_versions(project) if spec.mcp]
        found = await asyncio.gather(
            *(self._discover(spec, Secrets(project.secrets, project.settings.public)) for spec in specs)
        )
        return dict(zip(map(_label, specs), found, strict=True))

    def gate(
        self, project: Project, python_tools: Iterable[PythonTool], hooks: Iterable[Hook], discovered: JsonObject
    ) -> Gate:
        tools, absent = [], {}
        for spec in _all_versions(project):
            offered = discovered.get(_label(spec), {})
            if "error" in offered:
                absent[spec.name] = offered["error"]
            tools += file_tools(self, spec, offered.get("tools", []))
        tools += [python_tool(self, tool) for tool in python_tools]
        return Gate(self, tools, hooks, absent, Secrets(project.secrets, project.settings.public))

    async def check_health(self, gate: Gate) -> None:
        """Run the checks that are due, and wait for them."""
        await asyncio.gather(*(self._check(tool, gate.secrets) for tool in _one_for_each_check(gate.tools)))

    async def watch_health(self, get_gate: Callable[[], Awaitable[Gate]]) -> None:
        """Until it is cancelled. A slow check holds up no other."""
        checks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                pause_s = LONGEST_HEALTH_PAUSE_S
                tools, secrets = await _tools_of(get_gate)
                for tool in _one_for_each_check(tools):
                    if tool.label not in checks or checks[tool.label].done():
                        checks[tool.label] = group.create_task(self._check(tool, secrets))
                    pause_s = min(pause_s, next_check_in_s(tool, self.monitor(tool).health, self.host.clock))
                await self.host.clock.sleep(max(pause_s, SHORTEST_HEALTH_PAUSE_S))

    def monitor(self, tool: Tool) -> Monitor:
        monitor = self._monitor(tool.label)
        monitor.health = self._monitor(tool.health_of) if tool.health_of else monitor
        return monitor

    def capacity(self, tool: Tool) -> Capacity:
        default = self.settings.blocking_concurrency if tool.blocking else self.settings.concurrency
        key = tool.label, tool.policy.concurrency or default
        if key not in self._capacities:
            self._capacities[key] = Capacity(key[1])
        return self._capacities[key]

    def timeout_s(self, tool: Tool) -> float:
        return tool.policy.timeout or self.settings.timeout

    def mcp_server(self, spec: ToolSpec) -> "McpServer":
        from hames.tools.mcp import McpServer

        identity = encode([spec.name, spec.mcp, spec.headers, spec.env, spec.folder])
        if identity not in self._mcp_servers:
            server = McpServer(spec.name, spec.mcp or (), fixed_headers(spec), spec.env, self.folder / spec.folder)
            self._mcp_servers[identity] = server
        return self._mcp_servers[identity]

    def _monitor(self, label: str) -> Monitor:
        if label not in self._monitors:
            self._monitors[label] = Monitor(self.host, self.settings, self.chores, label)
        return self._monitors[label]

    async def _discover(self, spec: ToolSpec, secrets: Secrets) -> JsonObject:
        timeout_s = spec.timeout or self.settings.timeout
        try:
            async with self.host.clock.timeout(timeout_s):
                return {"tools": await self.mcp_server(spec).list_tools()}
        except TimeoutError:
            reason = f"the MCP server {spec.name} did not list its tools within {timeout_s:g} s"
        except ToolError as error:
            reason = secrets.redact(error.message)
        if not spec.optional:
            raise UsageError(f"{reason}. Start it, or set optional = true to go on without it", code="mcp_unreachable")
        log.warning("%s; going on without it", reason)
        return {"error": reason}

    async def _check(self, tool: Tool, secrets: Secrets) -> None:
        try:
            await check_if_due(tool, self.monitor(tool).health, self.http, self.host.clock, self.settings, secrets)
        except Exception:
            log.exception("could not check the health of %s", tool.label)


async def _tools_of(get_gate: Callable[[], Awaitable[Gate]]) -> tuple[list[Tool], Secrets]:
    try:
        gate = await get_gate()
    except UsageError:  # the definitions are broken for now, which whoever starts a run is told
        return [], Secrets()
    return gate.tools, gate.secrets


def _one_for_each_check(tools: list[Tool]) -> Iterable[Tool]:
    return {tool.health_of or tool.label: tool for tool in tools if tool.policy.health_check}.values()


def _all_versions(project: Project) -> list[ToolSpec]:
    return [spec for latest in project.tools for spec in project.tools.versions(latest.name)]


def _label(spec: ToolSpec) -> str:
    return label_of(spec.name, spec.version)
