"""Holding a call back while its host cannot be reached, for tools with `offline = "wait"`.

The host is tried before each attempt, with a connection that carries nothing. So no intent is recorded for a call that
cannot leave, and a network that swallows packets puts no effect in doubt.

A parked run adds two events each time it looks, so its pauses grow with the outage. Workers look more often on its
behalf, outside any journal, and wake it.
"""

import asyncio
from functools import partial

from yarl import URL

from hames.clock import Clock
from hames.kernel.scope import Scope
from hames.store.database import Transaction
from hames.store.hints import DUE
from hames.store.store import Store
from hames.tools.contract import Tool

CONNECT_TIMEOUT_S = 5
SHORTEST_PAUSE_S = 2.0
PAUSE_SHARE_OF_OUTAGE = 0.25
WATCH_INTERVAL_S = 5


async def wait_for_host(place: Scope, tool: Tool) -> None:
    run, path = place.run, f"{place.path}:offline"
    host, port = _address_of(tool)
    try:
        while not await _is_reachable(host, port):
            wait = run.waits.open(path, "timer", {"message": f"{tool.name} waits until {host}:{port} can be reached"})
            await run.store.commits.write(partial(_note_awaited, run.record.uid, host, port), patient=True)
            pause_s = max((run.clock.now() - wait.at) * PAUSE_SHARE_OF_OUTAGE, SHORTEST_PAUSE_S)
            await run.waits.rest(place.branch, path, run.clock.now() + pause_s)
    finally:
        if not run.halted:
            run.waits.close(path)


async def watch_awaited_hosts(store: Store, clock: Clock) -> None:
    async def look(host: str, port: int) -> None:
        if await _is_reachable(host, port):
            await store.commits.write(partial(_wake_runs, host, port, clock.now()))
            store.hints.publish(DUE)

    while True:
        awaited = await store.database.read(
            "SELECT DISTINCT host, port FROM awaited_hosts "
            "WHERE (SELECT status FROM runs WHERE uid = awaited_hosts.run) IN ('waiting', 'blocked')"
        )
        await asyncio.gather(*(look(host, port) for host, port in awaited))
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


async def _note_awaited(uid: str, host: str, port: int, transaction: Transaction) -> None:
    await transaction.execute("INSERT INTO awaited_hosts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", uid, host, port)


async def _wake_runs(host: str, port: int, now: float, transaction: Transaction) -> None:
    """A run that has an owner may be about to park, so its row stays."""
    rows = await transaction.execute(
        "DELETE FROM awaited_hosts WHERE host = $1 AND port = $2 "
        "AND (SELECT owner FROM runs WHERE uid = awaited_hosts.run) IS NULL RETURNING run",
        *(host, port),
    )
    await transaction.execute(
        "UPDATE runs SET wake_at = $2 WHERE uid = ANY($1) AND owner IS NULL AND wake_at > $2",
        *([row[0] for row in rows], now),
    )
