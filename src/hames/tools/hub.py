"""The state that a process's tools share across runs and snapshots: connections, health and concurrency caps."""

import asyncio
import logging
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from hames.background import BackgroundTasks
from hames.definitions.base import label_of
from hames.definitions.loading.project import Project
from hames.definitions.settings import Settings
from hames.definitions.tools import ToolSpec
from hames.errors import ToolError, UsageError
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject, encode
from hames.kernel.host import Host
from hames.tools.contract import Tool
from hames.tools.delivery import Capacity
from hames.tools.health import ToolHealth
from hames.tools.transports.egress import EgressPolicy
from hames.tools.transports.endpoints import fixed_headers
from hames.tools.transports.http import HttpClient
from hames.tools.transports.processes import Processes

if TYPE_CHECKING:
    from hames.tools.transports.mcp import McpServer

CLOSE_GRACE_S = 5

log = logging.getLogger("hames.tools")


class ToolHub:
    def __init__(self, host: Host, settings: Settings, folder: Path) -> None:
        self.settings = settings.tools
        self.smtp = settings.smtp
        self.folder = folder.absolute()
        egress = EgressPolicy(settings.egress.allow, proxy=settings.egress.proxy)
        self.http = HttpClient(egress, self.settings.max_reply_bytes)
        self.processes = Processes(self.folder, settings.store, self.settings.max_reply_bytes)
        self.background = BackgroundTasks(log, "update a tool's shared state")
        self.host = host
        self.busy_threads: defaultdict[str, set[object]] = defaultdict(set)  # Keyed by a Python tool's label.
        self.health = ToolHealth(host, self.settings, self.http, self.background)
        self._capacities: dict[tuple[str, int], Capacity] = {}
        self._mcp_servers: dict[bytes, McpServer] = {}

    async def close(self) -> None:
        """Call this before the store closes, because it saves the tools' health there."""
        self.health.share()
        await asyncio.gather(*(server.close() for server in self._mcp_servers.values()))
        await self.background.finish(0 if self.host.store.commits.is_down else CLOSE_GRACE_S)
        await self.http.close()

    async def discover(self, project: Project) -> JsonObject:
        """List each MCP server's tools as {tools}, or as {error} for an optional server that is down."""
        specs = [spec for spec in project.tools.all_versions() if spec.mcp]
        secrets = Secrets(project.secrets, project.settings.public)
        found = await asyncio.gather(*(self._discover(spec, secrets) for spec in specs))
        return {label_of(spec.name, spec.version): each for spec, each in zip(specs, found, strict=True)}

    def capacity(self, tool: Tool) -> Capacity:
        default = self.settings.blocking_concurrency if tool.blocking else self.settings.concurrency
        key = tool.label, tool.policy.concurrency or default
        if key not in self._capacities:
            self._capacities[key] = Capacity(key[1])
        return self._capacities[key]

    def timeout_s(self, tool: Tool) -> float:
        return tool.policy.timeout or self.settings.timeout

    def mcp_server(self, spec: ToolSpec) -> "McpServer":
        from hames.tools.transports.mcp import McpServer

        identity = encode(
            [
                spec.name,
                spec.mcp,
                spec.headers,
                spec.env,
                spec.folder,
                spec.legacy,
                spec.auth and spec.auth.model_dump(),
            ]
        )
        if identity not in self._mcp_servers:
            folder, tokens = self.folder / spec.folder, self.http.tokens(spec.auth) if spec.auth else None
            server = McpServer(
                spec.name, spec.mcp or (), fixed_headers(spec), spec.env, folder, tokens, is_legacy=spec.legacy
            )
            self._mcp_servers[identity] = server
        return self._mcp_servers[identity]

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
            raise UsageError(
                f"{reason}. Start or mend it, or set optional = true to go on without it", code="mcp_unreachable"
            )
        log.warning("%s; going on without it", reason)
        return {"error": reason}
