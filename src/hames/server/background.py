"""The background tasks that every `serve` and `worker` process runs, besides advancing runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeAlias

from hames.definitions.workflow.spec import ScheduleSpec
from hames.dispatch.schedules import Scheduler
from hames.errors import UsageError
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject
from hames.retrieval.knowledge import keep_all_current
from hames.runs.caller import Caller
from hames.runs.service import RunService
from hames.server.state import ServerState
from hames.store.maintenance.archiving import keep_archiving
from hames.sync.sending import keep_sending
from hames.tools.contract import Tool
from hames.tools.offline import watch_awaited_hosts

BackgroundTask: TypeAlias = Callable[[ServerState], Awaitable[None]]

RESTART_AFTER_S = 5

log = logging.getLogger("hames.server")


async def reload_definitions(server: ServerState) -> None:
    await server.reloader.watch()


async def fire_schedules(server: ServerState) -> None:
    engine, clock = server.engine, server.engine.host.clock

    async def start(name: str, schedule: ScheduleSpec, id: str, previous: JsonObject) -> None:
        caller, roles = Caller(schedule.user), schedule.roles
        if roles is not None:
            caller = replace(caller, roles=tuple(roles), permissions=engine.settings.permissions_of(roles))
        await RunService(engine, caller).start(name, schedule.params, id=id, previous=previous)

    scheduler = Scheduler(engine.host, start)
    while True:
        workflows = (await engine.catalog()).project.workflows
        await scheduler.fire_due((each.name, each.schedule) for each in workflows if each.schedule)
        await clock.sleep(1 - clock.now() % 1)  # Schedules fire on whole seconds.


async def check_tool_health(server: ServerState) -> None:
    engine = server.engine

    async def todays_tools() -> tuple[list[Tool], Secrets]:
        try:
            gate = (await engine.catalog()).services.tools
        except UsageError:  # The definitions are broken. Anyone who starts a run gets that error.
            return [], Secrets()
        return gate.tools, gate.secrets

    await engine.tool_hub.health.watch(todays_tools)


async def wake_offline_runs(server: ServerState) -> None:
    await watch_awaited_hosts(server.engine.store, server.engine.host.clock)


async def archive_old_runs(server: ServerState) -> None:
    await keep_archiving(server.engine.store, server.engine.settings.archive, server.engine.host.clock)


async def sync_finished_runs(server: ServerState) -> None:
    if settings := server.engine.settings.sync:
        engine = server.engine
        await keep_sending(engine.store, settings, engine.host.clock, proxy=engine.settings.egress.proxy)


async def index_knowledge(server: ServerState) -> None:
    await keep_all_current(server.engine.retrieval)


# Every process runs these tasks, so each must be safe to run concurrently.
# A task that has nothing to do returns. A task that raises is restarted.
TASKS: tuple[BackgroundTask, ...] = (
    reload_definitions,
    fire_schedules,
    check_tool_health,
    wake_offline_runs,
    sync_finished_runs,
    archive_old_runs,
    index_knowledge,
)


@asynccontextmanager
async def running_background_tasks(server: ServerState) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(_run_with_restarts(task, server)) for task in TASKS]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _run_with_restarts(task: BackgroundTask, server: ServerState) -> None:
    while True:
        try:
            return await task(server)
        except Exception:
            log.exception("%s failed, and starts again in %d s", task.__name__, RESTART_AFTER_S)
        await server.engine.host.clock.sleep(RESTART_AFTER_S)
