"""Waits until a run has ended or parked, and until this process has heard so."""

import asyncio


async def settle(control, worker, clock, record):
    def is_settled(record):
        return record.is_settled and (record.wake_at is None or record.wake_at > clock.now())

    record = await control.follow(record, is_settled)
    # A commit can be read a moment before its writer, and so the observers, are told of it.
    while (active := worker.active.get(record.uid)) and active.record.epoch <= record.epoch:
        await asyncio.sleep(0.001)
    return await control.view(record)
