import asyncio

from hames.clock import Clock
from hames.telemetry.backlog import Backlog


async def test_it_keeps_up_with_a_loop_that_adds_more_in_a_turn_than_a_slice_holds():
    handled = []

    async def handle(items):
        for item in items:
            await backlog.pace(10)
            handled.append(item)

    backlog = Backlog(Clock(), handle, limit=20_000, delay_s=0)
    for turn in range(200):
        assert all(backlog.add(turn * 500 + number) for number in range(500))
        await asyncio.sleep(0.001)
    await backlog.flush()
    assert handled == list(range(100_000))
