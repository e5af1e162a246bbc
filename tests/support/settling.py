"""Waits until a run has ended or parked, and until this process has heard so."""

import asyncio

from hames.runs.following import follow_until
from hames.runs.views import view


async def until_parked(engine, record):
    def is_settled(record):
        return record.is_settled and (record.wake_at is None or record.wake_at > engine.host.clock.now())

    record = await follow_until(engine, record, is_settled)
    # A commit can be read a moment before its writer, and so the observers, are told of it.
    while (active := engine.worker.active.get(record.uid)) and active.record.epoch <= record.epoch:
        await asyncio.sleep(0.001)
    return await view(engine, record)
