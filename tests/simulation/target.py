"""The outside world that tools act on. It alone knows what really happened."""

import asyncio
import functools
import json
from collections import Counter, defaultdict
from urllib.parse import quote

import hames
from hames.definitions.templates.render import render
from hames.kernel.steps import current_attempt

TIMEOUT_S = 2
# The values of variables that the project reads. One is a part of a signal's name, and one changes when it is encoded.
VARIABLES = {"TEAM": "finance", "SITE": 'https://shop.example/"a"'}
LINK = f"{VARIABLES['SITE']}?next={quote(VARIABLES['SITE'])}&as=${{SITE}}"
LINK_AS_JSON = json.dumps(LINK)[1:-1]


class Target:
    def __init__(self, world):
        self._world = world
        self.applied = Counter()  # by (run uid, path)
        self.in_flight = Counter()
        self.keys = defaultdict(set)
        self.applied_keys = Counter()
        self.threads = Counter()  # those of each process that may still send

    @property
    def may_still_land(self):
        return self.in_flight.total() or any(count for process, count in self.threads.items() if not process.is_dead)

    async def request(self, effect):
        world, process, attempt = self._world, this_process(), current_attempt.get()
        if not process.is_running:  # it was stopped before it could send
            await asyncio.Event().wait()
        world.promises.require_may_start(attempt, effect)
        if world.strikes("refusal"):
            raise hames.ToolError("refused", retryable=world.chance.random() < 0.8)
        if effect != "read" and not world.strikes("lost request"):
            step = attempt.run.record.uid, attempt.path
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
        self._later_line()
        return LINK

    def request_from_thread(self):
        attempt = current_attempt.get()
        step = attempt.run.record.uid, attempt.path
        self.in_flight[step] += 1
        self._land(step, attempt.key, "once")
        self._later_line()
        return LINK

    def _later_line(self):
        """The user's function goes on after its effect, and what it does next may fail."""
        if self._world.strikes("later error"):
            if self._world.chance.random() < 0.5:
                raise ConnectionRefusedError
            render("{{ missing }}", {})  # one of Hames's own errors, as from `model.ask`

    def _land(self, step, key, effect):
        self.in_flight[step] -= 1
        self.keys[step].add(key)
        if effect == "once" or key not in self.applied_keys:
            self.applied[step] += 1
            self.applied_keys[key] += 1


def this_process():
    """The one that the step in progress runs in."""
    return current_attempt.get().run.store.database.process


def _target_given(link):
    world = this_process().world
    world.promises.require(link in ("", LINK), 2, f"a tool was sent {link!r}, which no step produced")
    return world.target


async def look(n: int = 0, link: str = "") -> str:
    return await _target_given(link).request("read")


async def put(n: int = 0, link: str = "") -> str:
    return await _target_given(link).request("idempotent")


async def pay(n: int = 0, link: str = "") -> str:
    return await _target_given(link).request("once")


def pay_blocking(n: int = 0, link: str = "") -> str:
    return _target_given(link).request_from_thread()


async def find_payment(key: str, args: dict) -> dict:
    await this_process().contact()
    return {"happened": key in this_process().world.target.applied_keys, "output": LINK}


async def pay_approved(n: int = 0, link: str = "") -> str:
    this_process().world.promises.require_approval(current_attempt.get())
    return await pay(n, link)


async def forbidden(n: int = 0, link: str = "") -> str:
    this_process().world.promises.break_(7, "a tool ran without its permission")
    return link


_tool = functools.partial(hames.tool, timeout=TIMEOUT_S, retries=2)
_TOOLS = [
    _tool(look, effect="read"),
    _tool(find_payment, effect="read"),
    _tool(put, effect="idempotent"),
    _tool(pay, effect="once", name="pay_reconciled", reconcile="find_payment"),
    _tool(pay, effect="once", name="pay_keyed", key="order {{ args.n | default(0) }}"),
    _tool(pay_blocking, effect="once", reconcile="find_payment"),
    _tool(pay_approved, effect="once", approval=True),
    _tool(forbidden, effect="read", permission="vault:open"),
]
# A deploy may give `pay` an approval.
TOOLS = {is_strict: [*_TOOLS, _tool(pay, effect="once", approval=is_strict)] for is_strict in (False, True)}
