"""What every `serve` and `worker` process does in the background, beside advancing runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

from hames.definitions.workflows import ScheduleSpec
from hames.dispatch.programs import Caller
from hames.dispatch.schedules import Scheduler
from hames.journal.values import JsonObject
from hames.server.access import with_roles
from hames.server.node import Node
from hames.store.archive.duty import keep_archiving
from hames.sync.sending import keep_sending
from hames.tools.gate import Gate
from hames.tools.offline import watch_awaited_hosts

Duty: TypeAlias = Callable[[Node], Awaitable[None]]

RESTART_AFTER_S = 5

log = logging.getLogger("hames.server")


async def reload_definitions(node: Node) -> None:
    await node.reloader.watch()


async def fire_schedules(node: Node) -> None:
    engine, clock = node.engine, node.engine.host.clock

    async def start(name: str, schedule: ScheduleSpec, id: str, previous: JsonObject) -> None:
        caller = Caller(schedule.user) if schedule.roles is None else with_roles(engine, schedule.user, schedule.roles)
        await engine.start(name, schedule.params, id=id, caller=caller, previous=previous)

    scheduler = Scheduler(engine.host, start)
    while True:
        workflows = (await engine.catalog()).project.workflows
        await scheduler.fire_due((each.name, each.schedule) for each in workflows if each.schedule)
        await clock.sleep(1 - clock.now() % 1)  # cron's times are whole seconds


async def check_tool_health(node: Node) -> None:
    engine = node.engine

    async def todays_gate() -> Gate:
        return (await engine.catalog()).services.tools

    await engine.tool_hub.watch_health(todays_gate)


async def wake_offline_runs(node: Node) -> None:
    await watch_awaited_hosts(node.engine.store, node.engine.host.clock)


async def archive_old_runs(node: Node) -> None:
    await keep_archiving(node.engine.store, node.engine.settings.archive, node.engine.host.clock)


async def sync_finished_runs(node: Node) -> None:
    if settings := node.engine.settings.sync:
        await keep_sending(node.engine.store, settings, node.engine.host.clock)


# Each runs in every process, so it must bear company. One that has nothing to do returns; one that raises starts again.
DUTIES: tuple[Duty, ...] = (
    reload_definitions,
    fire_schedules,
    check_tool_health,
    wake_offline_runs,
    sync_finished_runs,
    archive_old_runs,
)


@asynccontextmanager
async def doing_duties(node: Node) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(_keep_up(duty, node)) for duty in DUTIES]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _keep_up(duty: Duty, node: Node) -> None:
    while True:
        try:
            return await duty(node)
        except Exception:
            log.exception("%s failed, and starts again in %d s", duty.__name__, RESTART_AFTER_S)
        await node.engine.host.clock.sleep(RESTART_AFTER_S)
