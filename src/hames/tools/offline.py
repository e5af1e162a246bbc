"""Holding a call back while its host cannot be reached, for tools with `offline = "wait"`.

Before each attempt, the host is probed with a connection that sends no data. So no intent is recorded for a call that
cannot be sent, and a network that drops packets puts no effect in doubt.

Each probe by a parked run adds two events to its journal, so the run probes less often as the outage goes on. Workers
probe more often on its behalf, outside any journal, and wake the run when the host is back.
"""

import asyncio
from collections.abc import Callable

from yarl import URL

from hames.clock import Clock
from hames.kernel.scope import Scope
from hames.store.notifications.hub import DUE
from hames.store.store import Store
from hames.tools.contract import Tool

CONNECT_TIMEOUT_S = 5
WATCH_INTERVAL_S = 5


async def wait_for_host(place: Scope, tool: Tool, proxy_for: Callable[[URL], URL | None]) -> None:
    check = tool.policy.health_check  # A tool with no URL of its own names its host in its health check.
    url = URL(tool.url or (check.endpoint if check else ""))
    url = proxy_for(url) or url  # Behind a proxy, only the proxy can be reached.
    host, port = url.raw_host, url.port
    assert host and port

    async def is_ready() -> bool:
        if not (reachable := await _is_reachable(host, port)):
            await place.run.store.awaited_hosts.add(place.run.record.uid, host, port)
        return reachable

    await place.wait_until(":offline", is_ready, f"{tool.name} waits until {host}:{port} can be reached")


async def watch_awaited_hosts(store: Store, clock: Clock) -> None:
    async def wake_if_reachable(host: str, port: int) -> None:
        if await _is_reachable(host, port):
            await store.awaited_hosts.wake_runs(host, port, clock.now())
            store.notifications.publish(DUE)

    while True:
        await asyncio.gather(*(wake_if_reachable(host, port) for host, port in await store.awaited_hosts.all()))
        await clock.sleep(WATCH_INTERVAL_S)


async def _is_reachable(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            connection, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    connection.close()
    return True
