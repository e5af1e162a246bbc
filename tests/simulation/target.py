"""The outside world that tools act on. It alone knows what really happened."""

import asyncio
import functools
from collections import Counter, defaultdict

import hames
from hames.kernel.steps import current_attempt

TIMEOUT_S = 2


class Target:
    def __init__(self, world):
        self._world = world
        self.applied = Counter()  # by (run uid, path)
        self.in_flight = Counter()
        self.keys = defaultdict(set)
        self.applied_keys = set()

    async def request(self, effect, answer):
        world, process, attempt = self._world, this_process(), current_attempt.get()
        if not process.is_running:  # it was stopped before it could send
            await asyncio.Event().wait()
        world.promises.require_may_start(attempt, effect)
        if world.strikes("refusal"):
            raise hames.ToolError("refused", retryable=world.chance.random() < 0.8)
        if effect != "read" and not world.strikes("lost request"):
            step = attempt.scope.run.record.uid, attempt.path
            self.in_flight[step] += 1
            # Once it is sent, it lands whatever becomes of its sender.
            delay_s = world.chance.choice([0.01, 0.01, 0.9 * TIMEOUT_S])
            world.clock.call_later(delay_s, lambda: self._land(step, attempt.key, effect))
            await process.suffer()
            await asyncio.sleep(delay_s + 0.01)
        elif effect != "read":
            await asyncio.Event().wait()
        await asyncio.sleep(world.chance.choice([0, 0.05]))
        await process.suffer()
        if world.strikes("dropped connection"):
            raise ConnectionResetError
        return answer

    def _land(self, step, key, effect):
        self.in_flight[step] -= 1
        self.keys[step].add(key)
        if effect == "once" or key not in self.applied_keys:
            self.applied[step] += 1
        self.applied_keys.add(key)


def this_process():
    """The one that the step in progress runs in."""
    return current_attempt.get().scope.run.store.database.process


async def look(n: int = 0) -> int:
    return await this_process().world.target.request("read", n)


async def put(n: int = 0) -> int:
    return await this_process().world.target.request("idempotent", n)


async def pay(n: int = 0) -> int:
    return await this_process().world.target.request("once", n)


async def find_payment(key: str, args: dict) -> dict:
    await this_process().contact()
    return {"happened": key in this_process().world.target.applied_keys, "output": args.get("n", 0)}


async def pay_approved(n: int = 0) -> int:
    this_process().world.promises.require_approval(current_attempt.get())
    return await pay(n)


async def forbidden(n: int = 0) -> int:
    this_process().world.promises.break_(7, "a tool ran without its permission")
    return n


_tool = functools.partial(hames.tool, timeout=TIMEOUT_S, retries=2)
TOOLS = [
    _tool(look, effect="read"),
    _tool(find_payment, effect="read"),
    _tool(put, effect="idempotent"),
    _tool(pay, effect="once"),
    _tool(pay, effect="once", name="pay_reconciled", reconcile="find_payment"),
    _tool(pay_approved, effect="once", approval=True),
    _tool(forbidden, effect="read", permission="vault:open"),
]
