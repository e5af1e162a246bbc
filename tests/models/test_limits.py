import asyncio
import sys
import time
from pathlib import Path

import pytest

from hames.clock import Clock
from hames.definitions.models import ModelSpec
from hames.models.limits import RateLimiter
from support.chat_server import fails, says
from support.model_rig import hurried


class Provider:
    """Refuses whatever would put more than its limits into any one minute."""

    def __init__(self, now, rpm, tpm):
        self.now, self.rpm, self.tpm = now, rpm, tpm
        self.served = []
        self.refused = 0

    def admit(self, tokens):
        minute = [used for at, used in self.served if at > self.now() - 60]
        if len(minute) >= self.rpm or sum(minute) + tokens > self.tpm:
            self.refused += 1
            return False
        self.served.append((self.now(), tokens))
        return True

    def share_used(self):
        minutes = (self.served[-1][0] - self.served[0][0]) / 60
        return max(len(self.served) / self.rpm, sum(used for _, used in self.served) / self.tpm) / minutes


class SkippingClock(Clock):
    """Jumps over each pause."""

    at = 0.0

    def now(self):
        return self.at

    async def sleep(self, delay_s):
        self.at += delay_s + 0.001


@pytest.mark.parametrize(
    ("rpm", "tpm", "booked", "used"),
    [(10, 10**6, 100, 100), (1000, 6000, 400, 250), (1000, 6000, 100, 300), (1000, 1000, 400, 400)],
    ids=["requests", "overestimated", "underestimated", "large calls"],
)
async def test_no_minute_holds_more_than_the_limits(rig, rpm, tpm, booked, used):
    clock = rig.host.clock = SkippingClock()
    provider = Provider(clock.now, rpm, tpm)
    limiters = [RateLimiter(rig.host, "key", ModelSpec(model="m", rpm=rpm, tpm=tpm)) for _ in range(2)]
    for number in range(24):
        await limiters[number % 2].admit(booked)
        provider.admit(used)
        await limiters[number % 2].settle(booked, used)
    rig.host.clock = rig.clock
    assert provider.refused == 0
    assert provider.share_used() >= (0.85 if used < tpm / 10 else 0.55)


async def test_a_call_waits_for_what_another_process_used(models, server, rig):
    times = []
    server.script(lambda _: times.append(rig.clock.now()) or says("ok", usage=(900, 100)))
    for _ in range(2):
        models.configure(tpm=3000, timeout="1d")
        await hurried(rig.clock, models.ask())
    assert times[1] - times[0] >= 20


@pytest.mark.parametrize(("asked_s", "is_heeded"), [(200, True), (3000, False)])
async def test_a_429_holds_back_later_calls_even_if_its_own_is_not_retried(models, server, rig, asked_s, is_heeded):
    models.configure(rpm=6000, retries=0, timeout="1d")
    server.script(fails(429, headers={"Retry-After": str(asked_s)}), says("ok"))
    refused_at = rig.clock.now()
    await rig.run(lambda scope: models.layer.ask(scope, "ask", "Hello"))
    await hurried(rig.clock, models.ask(), step_s=5 if is_heeded else 0.5)
    assert (rig.clock.now() - refused_at >= asked_s) == is_heeded


BATCH = """
import asyncio, sys
sys.path.insert(0, sys.argv[1])
from pathlib import Path
from support.model_rig import ModelRig
from support.rig import Rig

async def main(folder, url, rpm, tpm, calls, words, name):
    async with Rig(Path(folder)) as rig:
        models = ModelRig(rig, url)
        models.configure(rpm=int(rpm), tpm=int(tpm))
        ask = lambda n: lambda scope: models.layer.ask(scope, f"ask{n}", "word " * int(words))
        run = await rig.run(lambda scope: scope.gather(map(ask, range(int(calls)))), name=name)
        await models.close()
        sys.exit(run["error"] and str(run["error"]))

asyncio.run(main(*sys.argv[2:]))
"""


@pytest.mark.heavy
@pytest.mark.parametrize(("rpm", "tpm", "words"), [(600, 10**6, 20), (6000, 180_000, 200)], ids=["requests", "tokens"])
async def test_two_processes_share_the_allowance(rig, server, rpm, tpm, words):
    """The provider counts over 3 s, as real ones do over less than a minute, so five allowances take 15 s."""
    speed = 20
    provider = Provider(lambda: time.monotonic() * speed, rpm * 1.25 / speed, tpm * 1.25 / speed)

    def reply(body):
        read = len(body["messages"][0]["content"]) // 4
        return says("ok", usage=(read, 50)) if provider.admit(read + 50) else fails(429, headers={"Retry-After": "1"})

    server.script(reply)
    tests = Path(__file__).parents[1]
    command = [sys.executable, "-c", BATCH, tests, rig.folder, server.url, rpm, tpm, 75, words]
    processes = [await asyncio.create_subprocess_exec(*map(str, command), name) for name in "ab"]
    assert [await process.wait() for process in processes] == [0, 0]
    assert provider.refused <= 1
    assert provider.share_used() * 1.25 >= 0.85
