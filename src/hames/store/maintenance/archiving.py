"""Archiving and retention in the background."""

import logging

from hames.clock import Clock
from hames.definitions.settings import ArchiveSettings
from hames.journal.values import Json
from hames.store.archive.mover import archive_runs
from hames.store.maintenance.erasure import delete_erased_objects, prune
from hames.store.store import Store

log = logging.getLogger("hames.archive")


async def keep_archiving(store: Store, settings: ArchiveSettings, clock: Clock) -> None:
    """Every worker runs this task, and in each interval one worker does the work. An overlap only wastes effort."""
    if settings.url is None and settings.retention is None:
        return
    while True:
        try:
            if await _take_turn(store, settings.interval, clock.now()):
                await _prune_and_archive(store, settings, clock.now())
        except Exception as error:
            message = f"archiving failed, and will be tried again: {error}"
            log.warning("%s", message)
            store.notifications.alert("archive_failed", "warning", "archive", message)
        await clock.sleep(settings.interval)


async def _take_turn(store: Store, interval_s: float, now: float) -> bool:
    def take(next_turn_at: Json) -> tuple[Json, bool]:
        return (next_turn_at, False) if next_turn_at and next_turn_at > now else (now + interval_s, True)

    return await store.shared.update("archive:next_turn", take, interval_s)


async def _prune_and_archive(store: Store, settings: ArchiveSettings, now: float) -> None:
    try:
        if settings.retention is not None and (erased := await prune(store, now - settings.retention)):
            log.info("erased %d runs past retention", erased)
    finally:  # A bucket that refuses deletes may still accept uploads.
        if settings.url is not None:
            if moved := await archive_runs(store, now - settings.after):
                log.info("archived %d runs", moved)
            await delete_erased_objects(store)
