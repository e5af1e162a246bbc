"""A worker claims due runs, has the kernel advance them, and takes over the runs of dead workers."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from hames.dispatch import in_flight
from hames.dispatch.heartbeat import Heartbeat
from hames.errors import HamesError, StepError, UsageError
from hames.journal.events import FORMAT, Event
from hames.journal.values import JsonObject
from hames.kernel.execution import Execution, Program
from hames.kernel.halts import Finish, HandOver, Lost
from hames.kernel.host import Host
from hames.kernel.scope import Scope
from hames.store.notifications.hub import DUE
from hames.store.records import LEASE_S, RunRecord

# A failed or cancelled run may be retried, so the Python objects of this many such runs are kept.
MAX_RETRIABLE_BINDINGS = 1000
# A run whose workers keep dying is a suspect. The more crashes it has seen, the fewer suspects may run at once, until
# the run that causes them crashes alone. A suspect is cleared as soon as it finishes a step.
_SUSPECTS_AT_ONCE = {2: 32}  # By the number of crashes. With more crashes, a suspect runs alone.
_CRASHES_TO_SUSPECT = 2
# With more due runs than this, the oldest may all belong to one tenant, so they are fetched tenant by tenant.
_FEW_DUE = 64

log = logging.getLogger("hames.worker")


class Programs(Protocol):
    """What a worker needs to know about programs. The runtime supplies it."""

    async def load(self, run: RunRecord, started: JsonObject, bound: object, *, has_code: bool) -> Program:
        """`bound` is the Python object that the run was started with here, or None. A `UsageError` blocks the run."""

    def has_deps(self) -> bool:
        """Whether this process has a function that builds dependencies."""

    def python_names(self) -> list[str]:
        """The names under which this process has code for a run that was started with a Python object."""


def in_fair_order(due: Iterable[RunRecord], busy: Mapping[str, int]) -> list[RunRecord]:
    """The tenant with the fewest active runs comes first, and within a tenant the most urgent, then the oldest."""
    under_way = Counter(busy)
    ranked = []
    for run in sorted(due, key=lambda run: (-run.priority, run.wake_at or 0.0)):
        ranked.append((under_way[run.tenant], run))
        under_way[run.tenant] += 1
    return [run for _, run in sorted(ranked, key=lambda entry: entry[0])]


class TenantCounts:
    """Counts the slots in use, for each tenant and in total."""

    def __init__(self) -> None:
        self.by_tenant: Counter[str] = Counter()
        self.total = 0

    def take(self, tenant: str) -> None:
        self.by_tenant[tenant] += 1
        self.total += 1

    def free(self, tenant: str) -> None:
        self.by_tenant[tenant] -= 1
        self.total -= 1
        if not self.by_tenant[tenant]:
            del self.by_tenant[tenant]


class Bindings:
    """The Python objects that runs were started with in this process, by the run's uid."""

    def __init__(self) -> None:
        self._unfinished: dict[str, object] = {}
        self._retriable: dict[str, object] = {}

    def __len__(self) -> int:
        return len(self._unfinished) + len(self._retriable)

    def get(self, uid: str) -> object | None:
        return self._unfinished.get(uid) or self._retriable.get(uid)

    def bind(self, uid: str, code: object) -> None:
        self._retriable.pop(uid, None)
        self._unfinished[uid] = code

    def forget(self, uid: str) -> object | None:
        return self._unfinished.pop(uid, None) or self._retriable.pop(uid, None)

    def note_status(self, uid: str, status: str) -> None:
        if (code := self.forget(uid)) and status != "succeeded":
            (self._retriable if status in ("failed", "cancelled") else self._unfinished)[uid] = code
        if len(self._retriable) > MAX_RETRIABLE_BINDINGS:
            del self._retriable[next(iter(self._retriable))]


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    max_runs: int = 2000
    max_runs_per_tenant: int = 2000
    poll_s: float = 0.25
    lease_s: float = LEASE_S
    hung_after_s: float = 120.0
    shutdown_grace_s: float = 25.0


class Worker:
    """Advances only the runs that it starts or follows, until `take_all_runs` is called."""

    def __init__(self, host: Host, programs: Programs, settings: WorkerSettings | None = None) -> None:
        self.id = host.token()
        self.settings = settings or WorkerSettings()
        self.active: dict[str, Execution] = {}
        self.bindings = Bindings()
        self._host = host
        self._store = host.store
        self._programs = programs
        self._tasks: dict[str, asyncio.Task[Execution | None]] = {}
        self._suspects: dict[str, int] = {}
        self._kept: dict[str, contextlib.ExitStack] = {}
        self._followed: Counter[str] = Counter()
        self._slots = TenantCounts()  # A run holds a slot from before it is created or claimed until its release.
        self._backlog: set[str] = set()  # The tenants whose due runs found no free slot.
        self.takes_all = False
        self._draining = False
        self._stopped = False
        self._idle = asyncio.Event()
        self._polled = asyncio.Event()
        self._nudged = asyncio.Event()
        self._heartbeat = Heartbeat(self._store.liveness, self.id, self.settings.lease_s, self.settings.hung_after_s)
        self._polling: asyncio.Task[None]

    async def start(self) -> None:
        await self._heartbeat.start()
        self._polling = asyncio.create_task(self._poll())

    @property
    def has_effects_in_flight(self) -> bool:
        return any(execution.view.state.intents for execution in self.active.values())

    def take_all_runs(self) -> None:
        """From now on, advance every due run, including the runs of dead workers."""
        self.takes_all = True
        self.nudge()

    async def catch_up(self, limit_s: float) -> None:
        """Claim the due runs, and return once the worker is idle or after about `limit_s`."""
        self._polled.clear()
        self.nudge()
        await self._polled.wait()
        await self._until_idle(limit_s)

    async def drain(self, grace_s: float) -> None:
        """Start no more steps, give the steps in flight `grace_s` to finish, and hand every run over."""
        self._draining = True
        for run in self.active.values():
            run.drain()
        await self._until_idle(grace_s)
        for run in self.active.values():
            run.halt(HandOver())
        await self._until_idle(self.settings.lease_s)
        for task in self._tasks.values():
            task.cancel()

    async def stop(self, grace_s: float | None = None) -> None:
        # Polling continues while runs drain, to deliver their cancels and to keep the heartbeat going.
        await self.drain(self.settings.shutdown_grace_s if grace_s is None else grace_s)
        self._stopped = True
        self.nudge()
        await asyncio.wait([self._polling], timeout=self.settings.lease_s)
        self._polling.cancel()
        await self._heartbeat.stop()

    def nudge(self, _: object = None) -> None:
        self._nudged.set()

    @contextlib.contextmanager
    def following(self, uid: str) -> Iterator[None]:
        """Advance this run whenever it is due, and take it over if its worker dies."""
        self._followed[uid] += 1
        if uid not in self._tasks:
            self.nudge()
        try:
            yield
        finally:
            self._followed[uid] -= 1
            if not self._followed[uid]:
                del self._followed[uid]

    def follow_to_its_end(self, uid: str) -> None:
        """Like `following`, but it lasts until the run ends in this worker."""
        if uid not in self._kept and not self.takes_all:
            self._kept[uid] = contextlib.ExitStack()
            self._kept[uid].enter_context(self.following(uid))

    def advancing(self, uid: str) -> asyncio.Task[Execution | None] | None:
        return self._tasks.get(uid)

    def serves(self, name: str) -> bool:
        """Whether this worker may advance runs of this name."""
        return True

    async def has_code(self, run: RunRecord) -> bool:
        """Whether this worker has a run's program. It does not if the run is bound to another live worker."""
        if run.needs_deps and not self._programs.has_deps():
            return False
        if run.kind != "python":
            return True
        is_known = self.bindings.get(run.uid) is not None or run.name in self._programs.python_names()
        return is_known and not await self.is_bound_elsewhere(run)

    async def is_bound_elsewhere(self, run: RunRecord) -> bool:
        if run.bound_to is None or run.bound_to == self.id:
            return False
        return await self._store.liveness.is_alive(run.bound_to, self.settings.lease_s)

    async def may_take(self, run: RunRecord) -> bool:
        return run.format <= FORMAT and (await self.has_code(run) or not await self._store.runs.needs_code(run))

    def reserve(self, tenant: str) -> bool:
        """Take a slot for a run being created, so that it can start without a claim. Call `unreserve` afterwards."""
        if self._room(tenant) <= 0 or tenant in self._backlog:
            return False
        self._slots.take(tenant)
        return True

    def unreserve(self, tenant: str) -> None:
        self._slots.free(tenant)
        if not self._slots.total:
            self._idle.set()

    def adopt(self, record: RunRecord, events: list[Event] | None = None) -> None:
        """Advance a run that this worker owns."""
        earlier = self._tasks.get(record.uid)
        self._slots.take(record.tenant)
        self._tasks[record.uid] = asyncio.create_task(self._advance(record, events, earlier))

    def disown(self, uid: str) -> None:
        """Give up a run that may have been stored as this worker's, once the store is back."""
        self._store.runs.take_from(self.id, self._host.clock.now(), uid=uid)

    def _room(self, tenant: str) -> int:
        if self._draining:
            return 0
        for_tenant = self.settings.max_runs_per_tenant - self._slots.by_tenant[tenant]
        return max(min(self.settings.max_runs - self._slots.total, for_tenant), 0)

    async def _until_idle(self, limit_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while self._slots.total:
                    self._idle.clear()
                    await self._idle.wait()

    async def _poll(self) -> None:
        clock = self._host.clock
        listen = self._store.notifications.listen
        with listen(DUE, self.nudge), listen(in_flight.TOPIC, partial(in_flight.answer, self.active)):
            while not self._stopped:
                self._nudged.clear()
                self._heartbeat.tick()
                now = clock.now()
                try:
                    wake_at = await self._poll_once(now)
                except Exception:
                    log.exception("could not look for work")
                    wake_at = None
                self._polled.set()
                timer = clock.call_later(wake_at - clock.now(), self.nudge) if wake_at else None
                poll = asyncio.get_running_loop().call_later(self.settings.poll_s, self.nudge)
                await self._nudged.wait()
                poll.cancel()
                if timer:
                    timer.cancel()

    async def _poll_once(self, now: float) -> float | None:
        """Deliver mail, take over from dead workers and claim due runs. Return the time when the next run is due."""
        runs = self._store.runs
        for uid in await runs.with_mail(self.id) if self.active else ():
            if run := self.active.get(uid):
                run.notice_mail()
        if self._draining or not (self.takes_all or self.bindings or self._followed.keys() - self._tasks.keys()):
            self._backlog = set()
            return None
        for owner in await runs.owners():
            if owner != self.id and not await self._store.liveness.is_alive(owner, self.settings.lease_s):
                await runs.take_from(owner, now)
        due = {record.uid: record for record in (*await self._due(now), *await self._due_and_bound_here(now))}
        takable = [record for record in due.values() if await self.may_take(record)]
        await asyncio.gather(*map(self._claim, self._choose(takable)))
        return await runs.next_wake_at(now)

    def _choose(self, due: list[RunRecord]) -> list[RunRecord]:
        """Choose the runs to claim, and take a slot for each."""
        chosen, self._backlog = [], set()
        for record in in_fair_order(due, self._slots.by_tenant):
            if self._room(record.tenant) <= 0:
                self._backlog.add(record.tenant)
            elif self._admit(record):
                self._slots.take(record.tenant)
                chosen.append(record)
        return chosen

    async def _claim(self, record: RunRecord) -> None:
        try:
            if claimed := await self._store.runs.claim(record, self.id):
                self.adopt(claimed)
            elif record.flow:  # It went back to waiting, and may have passed its slot on.
                self.nudge()
        finally:
            self.unreserve(record.tenant)
            if record.uid not in self._tasks:
                self._suspects.pop(record.uid, None)

    async def _due(self, now: float) -> list[RunRecord]:
        if not self.takes_all:
            return await self._due_among(set(self._followed), now, with_others=True)
        runs, programs = self._store.runs, self._programs
        find_due = partial(runs.due, now, python_names=programs.python_names(), has_deps=programs.has_deps())
        due = await find_due(limit=_FEW_DUE + 1)
        if len(due) <= _FEW_DUE:
            return due
        due, found = [], Counter[str]()
        for tenant, priority in await runs.due_queues(now):
            if (wanted := self._room(tenant) + 1 - found[tenant]) > 0:
                due += (more := await find_due(limit=wanted, queue=(tenant, priority)))
                found[tenant] += len(more)
        return due

    async def _due_among(self, uids: set[str], now: float, *, with_others: bool = False) -> list[RunRecord]:
        """`with_others` adds the runs that these may be waiting for: their children, and those ahead in their lanes."""
        runs = self._store.runs
        followed = await runs.by_uids(list(uids - self._tasks.keys()))
        if with_others:
            followed += await runs.under_way_below(list(uids))
            lines = list({record.line for record in followed if record.line})
            followed += await runs.slot_holders(lines) if lines else []
        followed += [turn for record in followed if record.held and (turn := await runs.current_turn(record))]
        return [run for run in followed if run.owner is None and run.wake_at is not None and run.wake_at <= now]

    async def _due_and_bound_here(self, now: float) -> list[RunRecord]:
        """No other worker takes a run that is bound here, so this worker must, even if nobody follows the run."""
        due = await self._store.runs.due_and_bound_to(now, self.id, self.settings.max_runs) if self.bindings else []
        for record in due:
            if not self.bindings.get(record.uid):
                await self._store.runs.bind(record, None)
        return due

    def _admit(self, record: RunRecord) -> bool:
        if record.crashes < _CRASHES_TO_SUSPECT:
            return True
        worst = max(record.crashes, *self._suspects.values(), 0)
        if len(self._suspects) >= _SUSPECTS_AT_ONCE.get(worst, 1):
            return False
        self._suspects[record.uid] = record.crashes
        return True

    async def _advance(
        self, record: RunRecord, events: list[Event] | None, earlier: asyncio.Task[Execution | None] | None
    ) -> Execution | None:
        try:
            if earlier:  # An earlier execution was released or fenced off, and has not finished unwinding.
                if stale := self.active.get(record.uid):
                    stale.halt(Lost())
                await asyncio.wait([earlier])
            events = events or await self._store.journals.current(record)
            started = events[record.first_seq - record.next_seq]
            run = await self._execute(record, events, await self._load(record, started))
            if isinstance(run.halted, Lost) and run.halted.error:
                return await self._fail(record, run.halted.error)
            return run
        except Exception:
            log.exception("could not advance run %s; it will be tried again", record.id, extra={"run": record})
            await self._store.runs.take_from(self.id, self._host.clock.now() + self.settings.poll_s, uid=record.uid)
            return None
        finally:
            self.unreserve(record.tenant)
            if self._tasks.get(record.uid) is asyncio.current_task():
                del self._tasks[record.uid]
            if self._suspects.pop(record.uid, None) or self._backlog or record.thread:
                self.nudge()

    async def _load(self, record: RunRecord, started: Event) -> Program:
        try:
            bound, has_code = self.bindings.get(record.uid), await self.has_code(record)
            return await self._programs.load(record, started.data, bound, has_code=has_code)
        except UsageError as error:
            message = f"its program cannot be loaded: {error}"

        async def blocked(scope: Scope) -> None:
            scope.diverge(message)

        return Program(blocked)

    async def _execute(self, record: RunRecord, events: list[Event], program: Program) -> Execution:
        on_progress = partial(self._clear_suspect, record.uid) if record.uid in self._suspects else None
        run = self.active[record.uid] = Execution(self._host, record, events, program, on_progress, self._take_on_child)
        if self._draining:
            run.drain()
        try:
            await run.advance()
        finally:
            del self.active[record.uid]
        self.bindings.note_status(record.uid, run.view.state.status)
        if not run.view.state.ended or run.has_mail:
            self.nudge()
        elif kept := self._kept.pop(record.uid, None):
            kept.close()
        return run

    def _take_on_child(self, child: RunRecord, bound: object) -> None:
        if bound:
            self.bindings.bind(child.uid, bound)
        self.follow_to_its_end(child.uid)

    def _clear_suspect(self, uid: str) -> None:
        if self._suspects.pop(uid, None):
            self.nudge()

    async def _fail(self, record: RunRecord, error: BaseException) -> Execution:
        """Fail a run whose event the store refused, starting from the events that the store does hold."""
        [stored] = await self._store.runs.by_uids([record.uid])
        reason = error.message if isinstance(error, HamesError) else repr(error)

        async def failing(scope: Scope) -> Finish:
            return Finish(error=StepError(f"the store refused an event: {reason}", code="store_refused"))

        events = await self._store.journals.current(stored)
        run = await self._execute(replace(stored, epoch=record.epoch), events, Program(failing))
        if isinstance(run.halted, Lost) and run.halted.error:
            raise run.halted.error
        return run
