"""Holding a call back while its host cannot be reached, for tools with `offline = "wait"`.

The host is tried before each attempt, with a connection that carries nothing. So no intent is recorded for a call that
cannot leave, and a network that swallows packets puts no effect in doubt.

A parked run adds two events each time it looks, so its pauses grow with the outage. Workers look more often on its
behalf, outside any journal, and wake it.
"""

import asyncio

from yarl import URL

from hames.clock import Clock
from hames.kernel.scope import Scope
from hames.store.notifications.hub import DUE
from hames.store.store import Store
from hames.tools.contract import Tool

CONNECT_TIMEOUT_S = 5
WATCH_INTERVAL_S = 5


async def wait_for_host(place: Scope, tool: Tool) -> None:
    host, port = _address_of(tool)

    async def is_ready() -> bool:
        if not (reachable := await _is_reachable(host, port)):
            await place.run.store.awaited_hosts.add(place.run.record.uid, host, port)
        return reachable

    await place.wait_until(":offline", is_ready, f"{tool.name} waits until {host}:{port} can be reached")


async def watch_awaited_hosts(store: Store, clock: Clock) -> None:
    async def look(host: str, port: int) -> None:
        if await _is_reachable(host, port):
            await store.awaited_hosts.wake_runs(host, port, clock.now())
            store.notifications.publish(DUE)

    while True:
        await asyncio.gather(*(look(host, port) for host, port in await store.awaited_hosts.all()))
        await clock.sleep(WATCH_INTERVAL_S)


async def _is_reachable(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            connection, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    connection.close()
    return True


def _address_of(tool: Tool) -> tuple[str, int]:
    """A tool with no URL of its own names its host in its health check."""
    check = tool.policy.health_check
    url = URL(tool.url or (check.endpoint if check else ""))
    assert url.raw_host and url.port
    return url.raw_host, url.port
