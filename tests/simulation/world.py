"""One seed: processes that fail, a client that starts runs, and a person who answers them until all have ended."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
from random import Random

from hames.errors import Conflict, StoreUnavailable
from hames.journal.compression import decompress_event
from hames.journal.events import Event
from hames.journal.state import RunState
from hames.journal.summary import summarize
from hames.journal.values import decode
from hames.runs.caller import local_caller
from hames.runs.service import RunService
from hames.runs.views import describe
from hames.store.commits import GroupCommit
from hames.store.drivers.schema import migrate
from hames.store.drivers.sqlite import SqliteDatabase
from hames.store.records import COLUMNS, RunRecord
from simulation.plans import SIGNAL, Plan
from simulation.processes import Process
from simulation.promises import Promises
from simulation.target import LINK, Target
from simulation.virtual_time import VirtualClock, VirtualLoop

FAULTS = ["kill", "freeze", "full disk", "lost reply", "refusal", "lost request", "dropped connection"]
FAULTS += ["later error", "slow thread"]
WHIMS = ["cancel", "deploy", "duplicate", "reject"]
MAX_FAULTS = 8
GIVE_UP_AFTER_S = 600


class World:
    def __init__(self, seed, folder):
        self.chance = Random(seed)
        self.folder = folder
        self.clock = VirtualClock()
        # Each seed has its own mix, so that rare faults also come in bursts.
        self._rates = {fault: self.chance.choice([0, 0.02, 0.1]) for fault in FAULTS + WHIMS}
        self._rates |= {fault: 3 * self._rates[fault] for fault in FAULTS[4:]}
        self.faults = []
        self.disk = SqliteDatabase(None)
        self.connection = self.disk._writer
        self.connection.deserialize("main", _empty_store())
        self.connection.create_scalar_function("plain", decompress_event)
        self.disk_full_until = 0
        self.processes = []
        self.target, self.promises, self.plan = self._cast()
        self._signal_numbers = itertools.count()
        self._retried = set()
        self._chores = []
        self._requests = []

    def _cast(self):
        return Target(self), Promises(self), Plan(self)

    def strikes(self, fault):
        if len(self.faults) < MAX_FAULTS and self.chance.random() < self._rates[fault]:
            self.faults.append(fault)
            return True
        return False

    def replace(self, process):
        async def restart():
            await asyncio.sleep(self.chance.uniform(0, 2))
            if self.chance.random() < 0.3:
                self.plan.write_files()
            await self._boot()

        self.background(restart())

    def background(self, coroutine):
        self._chores.append(asyncio.create_task(coroutine))

    async def play(self):
        self.plan.write_files()
        for _ in range(self.chance.randint(1, 2)):
            await self._boot()
        await asyncio.gather(*(self._start(f"run{number}", name) for number, name in enumerate(self.plan.starts)))
        loop = asyncio.get_running_loop()
        while loop.time() < GIVE_UP_AFTER_S and not self.promises.broken and await self._attend():
            await asyncio.sleep(self.chance.choice([0.01, 0.3, 2]))
        await self._calm_down()
        self.promises.check_at_the_end({record.id: self._view(record) for record in self._records()})
        for chore in self._chores:
            if chore.done():
                chore.result()

    def fingerprint(self):
        return hashlib.sha256(repr(self.connection.execute("SELECT * FROM events").fetchall()).encode()).hexdigest()

    async def _calm_down(self):
        """Let the faults under way pass, so that a worker that stalled finds out what it has lost."""
        self._rates = dict.fromkeys(self._rates, 0)
        while self._is_any_frozen() or self.clock.now() < self.disk_full_until:
            await asyncio.sleep(1)
        await asyncio.sleep(2)

    def _is_any_frozen(self):
        return any(process.frozen_at and not process.is_dead for process in self.processes)

    async def _boot(self):
        process = Process(self)
        self.processes.append(process)
        await process.boot()

    async def _start(self, id, name):
        markers = self.promises.markers[id] = set()

        async def start(process):
            markers.add(process.marker)
            caller, here = local_caller(process.engine.settings, "ana", ["clerk"]), self.chance.random() < 0.7
            await RunService(process.engine, caller).start(name, id=id, detach=not here, **self.plan.request(name))

        while not await self._ask(start):
            await asyncio.sleep(0.5)
        self.promises.require(any(record.id == id for record in self._records()), 1, "an acknowledged start is lost")

    async def _attend(self):
        """Look at every run once, as a person would. False when there is nothing left to look after."""
        # A request that went unanswered, such as a retry, may still land.
        unfinished = any(not (request.done() or process.is_dead) for process, request in self._requests)
        for record in self._records():
            run = self._view(record)
            if record.status in ("waiting", "blocked"):
                self.promises.check_parked(record, run)
            for action in self._actions(record, run):
                unfinished = True
                await self._ask(action)
            unfinished |= not (record.ended_at and record.is_settled and record.owner is None) or bool(run["waits"])
        if self.strikes("deploy") and (running := self._running()):
            self._chores.append(asyncio.create_task(self.chance.choice(running).shut_down()))
        return unfinished

    def _actions(self, record, run):
        def steer(method, *args, **options):
            return lambda process: getattr(RunService(process.engine), method)(record.id, *args, **options)

        if not record.ended_at and self.strikes("cancel"):
            yield steer("cancel", force=self.chance.random() < 0.5)
        elif record.status in ("failed", "cancelled") and record.id not in self._retried:
            self._retried.add(record.id)
            yield steer("retry")
        for wait in run["waits"] if record.mail_read == record.mail_posted else ():
            for _ in range(1 + self.strikes("duplicate")):
                if wait["kind"] == "signal":
                    yield functools.partial(self._signal, record)
                elif wait["kind"] == "approval":
                    yield steer("approve", wait["id"], not self.strikes("reject"))
                elif wait["kind"] == "crashing":
                    yield steer("resolve", wait["id"], "retry")
                elif wait["kind"] == "in_doubt" and (verdict := self._verdict(record, wait)):
                    yield steer("resolve", wait["id"], verdict, output=LINK)

    def _verdict(self, record, wait):
        """A careful person asks the target, once no request is on its way and no frozen sender could still send."""
        steps = [step for step, keys in self.target.keys.items() if wait["key"] in keys]
        if steps:
            return "done"
        return None if self._is_any_frozen() or self.target.may_still_land else self.chance.choice(["retry", "fail"])

    async def _signal(self, record, process):
        number = next(self._signal_numbers)
        await RunService(process.engine).signal(record.id, SIGNAL, number)
        self.promises.signals.add(number)

    async def _ask(self, action):
        """True if some process acknowledged it."""
        if not (running := self._running()):
            return False
        process = self.chance.choice(running)
        request = asyncio.ensure_future(action(process))
        self._requests.append((process, request))
        self._chores.append(asyncio.create_task(_unless_refused(request)))
        await asyncio.wait([request], timeout=3)
        return request.done() and request.exception() is None

    def _view(self, record):
        unstarted = dict.fromkeys(["output", "error", "stop_reason", "tasks", "usage"]) | {"waits": []}
        summary = unstarted | (decode(record.summary) if record.summary else {})
        if record.summary and decode(record.summary).get("waits") is None:  # Many waits are left out of it.
            # The run may have gone on since its record was read.
            sql = "SELECT seq, kind, path, at, plain(data) FROM events WHERE run = ? AND seq < ? ORDER BY seq"
            rows = self.connection.execute(sql, [record.uid, record.next_seq])
            summary["waits"] = summarize(RunState(Event(*row[:4], decode(row[4])) for row in rows))["waits"]
        return describe(record, summary)

    def _running(self):
        return [process for process in self.processes if process.is_running]

    def _records(self):
        return [RunRecord(*row) for row in self.connection.execute(f"SELECT {COLUMNS} FROM runs ORDER BY id")]


def simulate(seed, folder, kind=None):
    """Returns the world after its play. `promises.broken` says what went wrong."""
    world, loop = (kind or World)(seed, folder), VirtualLoop()
    loop.set_exception_handler(lambda _, context: world.promises.break_(5, f"unhandled: {context}"))
    try:
        loop.run_until_complete(world.play())
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    finally:
        broken = list(world.promises.broken)
        _dispose(loop)
        world.promises.broken = broken
    return world


def _dispose(loop):
    """What dead processes do as they unwind here is no part of the play."""
    loop.set_exception_handler(lambda *_: None)
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=0.01))
    loop.close()


async def _unless_refused(request):
    with contextlib.suppress(Conflict, StoreUnavailable):  # such as a second answer, or a request to a full disk
        await request


@functools.cache
def _empty_store():
    """The bytes of a migrated store, since migrating takes longer than most plays."""
    database = SqliteDatabase(None)
    asyncio.run(migrate(database, GroupCommit(database)))
    return database._writer.serialize("main")
