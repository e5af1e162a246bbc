"""A world of runs that work together: sagas, children, races, generations, limits, webhooks and notifications.

Each action of a saga has a label, which its undo is given too. The books outside say which labels stand done.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from datetime import timedelta
from unittest.mock import patch

import hames
from hames.errors import Unauthorized
from hames.journal.values import decode
from hames.kernel.steps import current_attempt
from hames.runs.caller import local_caller
from hames.runs.service import RunService
from hames.runs.webhooks import receive_webhook
from hames.runtime.notifier import Notifier
from hames.runtime.signatures import standard_headers
from simulation import target, world
from simulation.plans import SIGNAL, toml
from simulation.promises import Promises
from simulation.target import LINK, TIMEOUT_S

KINDS = ["once", "reconciled", "idempotent", "keyed", "approved"]
SECRET = "a shared secret"
SETTINGS = '[roles.clerk]\npermissions = ["run:*"]\n[[notify]]\nurl = "http://127.0.0.1/"\non = ["failed", "succeeded"]'
RATE_PERIOD_S = 5
BY_CUSTOMER = "{{ params.customer }}"


class Books(target.Target):
    def __init__(self, world):
        super().__init__(world)
        self.done = Counter()
        self._entries = {}

    async def post(self, label, change, effect):
        attempt = current_attempt.get()
        self._entries[attempt.key] = f"{attempt.run.record.id} {attempt.run.state.generation} {label}", change
        return await self.request(effect)

    def _land(self, step, key, effect):
        before = self.applied_keys[key]
        super()._land(step, key, effect)
        if self.applied_keys[key] > before:
            label, change = self._entries[key]
            self.done[label] += change
            fault = "was done twice" if change > 0 else "was undone when it did not stand done"
            self._world.promises.require(self.done[label] in (0, 1), "saga", f"{label} {fault}")


def _tools(name, change):
    def make(kind, effect="once", **options):
        async def call(label: str, link: str = "") -> str:
            here = target.this_process().world
            here.promises.require(change > 0 or link == LINK, "saga", f"an undo was given {link!r}")
            return await here.target.post(label, change, effect)

        return hames.tool(call, name=f"{name}_{kind}", effect=effect, timeout=TIMEOUT_S, retries=2, **options)

    keyed = make("keyed", key="{{ run.id }} {{ args.label }}")
    others = make("once"), make("idempotent", "idempotent"), make("approved", approval=True)
    return [*others, keyed, make("reconciled", reconcile="find_payment")]


TOOLS = [
    *_tools("do", +1),
    *_tools("undo", -1),
    *(hames.tool(each, effect="read", timeout=TIMEOUT_S) for each in (target.look, target.find_payment)),
]


async def _saga(ctx, name, moves, customer):
    async with ctx.saga() as saga:
        for number, move in enumerate(moves):
            await _make(ctx, saga, f"{name}.{number}", move, customer)


def _do(ctx, saga, label, kind, undo_kind):
    def undo(link):
        return ctx.tool(f"undo_{undo_kind}", {"label": label, "link": link})

    return saga.do(ctx.tool(f"do_{kind}", {"label": label}), undo=undo)


async def _make(ctx, saga, label, move, customer):  # noqa: C901
    match move:
        case ["do", kind, undo_kind]:
            await _do(ctx, saga, label, kind, undo_kind)
        case ["both", kind, undo_kind]:
            await ctx.gather(*(_do(ctx, saga, label + side, kind, undo_kind) for side in "ab"))
        case ["look"]:
            await ctx.tool("look")
        case ["wait"]:
            await ctx.wait(SIGNAL, timeout=20)
        case ["sleep", duration_s]:
            await ctx.sleep(duration_s)
        case ["fail"]:
            raise ValueError("no stock")
        case ["fail once"]:
            await ctx.step("check stock", _fail_unless_retried, effect="read")
        case ["race", moves, duration_s]:
            await ctx.race(inner=_saga(ctx, f"{label}/", moves, customer), late=ctx.sleep(duration_s))
        case ["beside", moves]:
            with contextlib.suppress(hames.WaitTimeout):
                await ctx.gather(_saga(ctx, f"{label}/", moves, customer), ctx.wait("never", timeout=1.5))
        case ["inner", moves]:
            await _saga(ctx, f"{label}/", moves, customer)
        case ["child", how, moves]:
            await _child(ctx, how, {"moves": moves, "customer": customer})


async def _fail_unless_retried():
    if "" not in current_attempt.get().run.state.retries:
        raise ValueError("no stock")


async def _child(ctx, how, params):
    child = await ctx.start("order", params, detach=how == "detach")
    if how == "cancel":
        await child.cancel()
    elif how == "race":
        await ctx.race(done=child.result(), late=ctx.sleep(3))
    elif how == "await":
        await child.result()


async def order(ctx, moves: list, customer: str):
    await _saga(ctx, "", moves, customer)


@hames.workflow
async def endless(ctx, left: int, seen: list):
    await ctx.tool("do_once", {"label": "tick"})
    name, number = await ctx.race(a=ctx.wait(SIGNAL), b=ctx.wait(SIGNAL), late=ctx.sleep(4))
    seen = seen if name == "late" else [*seen, number]
    if left:
        await ctx.continue_as_new({"left": left - 1, "seen": seen})
    return seen


@hames.workflow(debounce={"period": 1})
async def latest(ctx, number: int):
    return number


class OrderPlan:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        chance, self.marker = world.chance, 0
        self.limits = {}
        if chance.random() < 0.6:
            self.limits["concurrency"] = {"limit": chance.randint(1, 2), "key": BY_CUSTOMER}
        if chance.random() < 0.3:
            self.limits["rate"] = {"limit": chance.randint(1, 2), "per": RATE_PERIOD_S}
        self._order = hames.workflow(order, **self.limits)
        self._tasks = self._generate_tasks()
        self.starts = chance.choices(["order", "flow", "endless", "latest"], [6, 3, 1, 1], k=chance.randint(1, 3))

    def write_files(self):
        self.marker += 1
        folder = self._world.folder
        dag = {"name": "flow", "webhook": {"secret": SECRET, "user": "ana"}, **self.limits}
        dag |= {"timeout": self._timeout_s} if self._timeout_s else {}
        for stale in folder.glob("*/*.toml"):
            stale.unlink()
        (folder / ".env").write_text("MAIL_PASSWORD=unknown-to-programs")  # With a secret, every record is unmasked.
        (folder / "hames.toml").write_text(SETTINGS + '\n[smtp]\nusername = "shop"\npassword = "${MAIL_PASSWORD}"')
        (folder / "workflows").mkdir(exist_ok=True)
        (folder / "workflows/flow.toml").write_text(f"dag = {toml(dag)}\ntasks = {toml(self._tasks)}")

    def engine_options(self):
        return {"objects": [*TOOLS, self._order, endless, latest]}

    def secrets(self):
        return []

    def request(self, name):
        chance = self._chance
        if name == "endless":
            return {"params": {"left": chance.randint(1, 3), "seen": []}}
        params = {"customer": chance.choice("ab"), "moves": self._generate_moves(2)}
        start_at = chance.choice([None, None, timedelta(seconds=3)])
        return {"params": params, "priority": chance.randint(-1, 1), "start_at": start_at}

    def _generate_moves(self, depth):
        return [self._generate_move(depth) for _ in range(self._chance.randint(1, depth + 2))]

    def _generate_move(self, depth):
        chance = self._chance
        nested = ["race", "beside", "inner", "child", "child"] if depth else []
        match kind := chance.choice(["do"] * 6 + ["both", "look", "wait", "sleep", "fail", "fail once", *nested]):
            case "do" | "both":
                return [kind, chance.choice(KINDS), chance.choice(KINDS)]
            case "sleep":
                return [kind, chance.choice([0.1, 3])]
            case "race":
                return [kind, self._generate_moves(0), chance.choice([0.02, 0.5, 3])]
            case "beside" | "inner":
                return [kind, self._generate_moves(0)]
            case "child":
                how = chance.choice(["await", "await", "race", "detach", "cancel", "leave"])
                return [kind, how, self._generate_moves(depth - 1)]
        return [kind]

    def _generate_tasks(self):
        chance, tasks = self._chance, []
        self._timeout_s = chance.choice([None, None, 0.03, 2])
        for index in range(chance.randint(1, 5)):
            args = {"label": f".t{index}"}
            if chance.random() < 0.6:
                task = {"type": "tool", "tool": f"do_{chance.choice(KINDS)}", "args": args}
                if chance.random() < 0.2:
                    args["label"], task["for_each"] = f".t{index}{{{{ item }}}}", ["a", "b"]
                task["undo"] = {"tool": f"undo_{chance.choice(KINDS)}", "args": args | {"link": "{{ output }}"}}
            else:
                child = {"moves": self._generate_moves(0), "customer": "{{ params.customer }}"}
                others = [
                    {"type": "wait", "signal": SIGNAL},
                    {"type": "tool", "tool": "look"},
                    {"type": "value", "value": 1, "assert": False},
                    {
                        "type": "workflow",
                        "workflow": "order",
                        "params": child,
                        chance.choice(["child", "detach"]): True,
                    },
                ]
                task = chance.choice(others)
                if task.get("child") and chance.random() < 0.5:
                    task["undo"] = {"tool": "look"}
            earlier = [other["name"] for other in tasks if chance.random() < 0.5]
            tasks.append({"name": f"t{index}", "depends_on": earlier, **task})
        return tasks


class OrderPromises(Promises):
    def __init__(self, world):
        super().__init__(world)
        self.notified = set()
        self.last_numbers = {}  # The number of the last acknowledged start that each debounced run was given.
        self._begun, self._begun_at = set(), defaultdict(list)

    def require_may_start(self, attempt, effect):
        intents = self._query("SELECT 1 FROM events WHERE instr(CAST(plain(data) AS TEXT), ?)", attempt.key)
        self.require(effect == "read" or intents, 3, f"{attempt.path} started before it was recorded")

    @contextlib.contextmanager
    def only_owners_append(self, worker):
        with super().only_owners_append(worker):
            yield
        self._check_limits()
        orphans = self._query(
            "SELECT child.id FROM runs child JOIN runs parent ON parent.uid = child.parent_uid "
            "WHERE parent.ended_at IS NOT NULL AND child.ended_at IS NULL AND NOT child.detached "
            "AND NOT EXISTS (SELECT 1 FROM inbox WHERE run = child.uid AND kind = 'mail.cancel')"
        )
        self.require(not orphans, "children", f"{orphans} outlive their parent")

    def _check_limits(self):
        limits, now, running = self._world.plan.limits, self._world.clock.now(), Counter()
        owned = self._query(
            "SELECT uid, name, not_before, plain(data) FROM runs JOIN events ON run = uid AND seq = 0 "
            "WHERE owner IS NOT NULL AND ended_at IS NULL "
            "AND NOT EXISTS (SELECT 1 FROM inbox WHERE run = uid AND kind = 'mail.cancel')"
        )
        for uid, name, not_before, started in owned:
            self.require(now >= (not_before or 0), "limits", "a run began before its time")
            if name in ("order", "flow"):
                running[name, decode(started)["request"]["params"]["customer"]] += 1
                self._begun_at[name] += [now] * (uid not in self._begun)
                self._begun.add(uid)
        if concurrency := limits.get("concurrency"):
            self.require(max(running.values(), default=0) <= concurrency["limit"], "limits", f"{running} run at once")
        for times in self._begun_at.values() if "rate" in limits else ():
            recent = sum(at > now - RATE_PERIOD_S + 1e-6 for at in times)
            self.require(recent <= limits["rate"]["limit"], "limits", f"{recent} runs began in one period")

    def check_parked(self, record, run):
        self.require(run["waits"] or record.wake_at, 5, f"run {record.id} is parked and shows no wait")
        for wait in run["waits"]:
            self.require(wait["kind"] != "diverged", 6, f"unchanged code diverged: {wait.get('message')}")
            self.require("no result" not in wait.get("message", ""), "saga", "an action lost its result")

    def check_at_the_end(self, runs):
        stored = set(self._query("SELECT run, seq, kind, path FROM events"))
        self.require(self._events <= stored, 1, "an acknowledged event is not on disk")
        self.require(max(self._world.target.applied_keys.values(), default=1) == 1, 3, "a key was applied twice")
        for run in runs.values():
            self._check_run(run, [None])
            if run["name"] in ("order", "flow"):
                self._check_books(run)
            elif run["status"] == "succeeded":
                self._check_output(run)
            if run["status"] in ("succeeded", "failed"):
                self.require((run["id"], run["status"]) in self.notified, "notices", f"no word of {run['id']}")
        self._check_children()
        self.require(not self._query("SELECT 1 FROM runs WHERE line IS NOT NULL OR slot IS NOT NULL"), "limits", "leak")

    def _check_run(self, run, _):
        self.require(run["ended_at"] and not run["waits"], 5, f"run {run['id']} is stuck: {run}")
        error = run["error"] or {"code": "", "message": ""}
        is_ours = error["code"] == "exception" and not re.search("no stock|Connect", error["message"])
        self.require(not is_ours and error["code"] not in ("store_refused", "stray_step"), 5, f"own error: {error}")

    def _mail(self, run, kind):
        sql = "SELECT data FROM inbox JOIN runs ON run = uid WHERE runs.id = ? AND inbox.kind = ? ORDER BY number"
        return [decode(data) for (data,) in self._query(sql, run["id"], kind)]

    def _check_books(self, run):
        """The outer saga stands or falls with its run. An inner one, whose name ends in a slash, as a whole."""
        if run["status"] != "succeeded" and any(cancel["force"] for cancel in self._mail(run, "mail.cancel")):
            return
        self.require(run["status"] != "succeeded" or self._inner_sagas_stand(run), "saga", "an undone step was kept")
        sagas = defaultdict(dict)
        for label, count in self._world.target.done.items():
            was_rejected = not count and run["tasks"].get(label.split()[-1][1:3]) in ("skipped", "succeeded")
            if label.startswith(f"{run['id']} ") and not (was_rejected and self._has_rejection(run)):
                sagas[label.split()[-1].rpartition(".")[0]][label] = count
        for name, labels in sagas.items():
            stands = set(labels.values())
            is_balanced = len(stands) == 1 if name else stands == {int(run["status"] == "succeeded")}
            self.require(
                is_balanced or self._was_kept(run, stands), "saga", f"{run['status']}, and the books have {labels}"
            )

    def _inner_sagas_stand(self, run):
        """A run can succeed only if every saga that it awaits directly has."""
        [(started,)] = self._query(
            "SELECT plain(data) FROM events JOIN runs ON run = uid WHERE id = ? AND seq = 0", run["id"]
        )
        moves = decode(started).get("request", {}).get("params", {}).get("moves", ())
        inner = tuple(f"{run['id']} 1 .{number}/" for number, move in enumerate(moves) if move[0] == "inner")
        return all(count == 1 for label, count in self._world.target.done.items() if label.startswith(inner))

    def _has_rejection(self, run):
        """A file skips a task that is rejected, even if an earlier try did it and undid it."""
        return any(answer["data"].get("approved") is False for answer in self._mail(run, "mail.answer"))

    def _was_kept(self, run, stands):
        """A cancel, or a crash loop, may still end a run whose saga has just been left."""
        sql = "SELECT plain(data) FROM events JOIN runs ON run = uid WHERE id = ? AND path = ':saga'"
        return stands == {1} and any(b"kept" in data for (data,) in self._query(sql, run["id"]))

    def _check_output(self, run):
        if run["name"] == "latest":
            self.require(run["output"] == self.last_numbers[run["id"]], "limits", "a debounce kept the wrong params")
        else:
            # A signal that was sent before another and stored after it may be taken in either order.
            seen, pairs = run["output"], itertools.combinations(self._mail(run, "mail.signal"), 2)
            place = defaultdict(lambda: len(seen), {number: index for index, number in enumerate(seen)})
            is_in_order = all(place[a["data"]] <= place[b["data"]] for a, b in pairs if a["sent_at"] <= b["sent_at"])
            self.require(is_in_order and len(set(seen)) == len(seen), "signals", f"only {seen} were seen")
            ticks = [self._world.target.done[f"{run['id']} {each + 1} tick"] for each in range(run["generation"])]
            self.require(set(ticks) == {1}, "signals", f"its generations did their effect {ticks} times")

    def _check_children(self):
        """Each recorded start has its child. A step starts another only after a retry, if the first was undone."""
        started = [decode(data) for (data,) in self._query("SELECT plain(data) FROM events WHERE seq = 0")]
        places = Counter((each["parent"]["uid"], each["parent"]["path"]) for each in started if "parent" in each)
        steps = self._query("SELECT run, path, plain(data) FROM events WHERE kind = 'step.done'")
        recorded = Counter((run, path) for run, path, data in steps if decode(data)["type"] == "start")
        self.require(places == recorded, "children", f"{dict(places)} were started, and {recorded} recorded")
        for (run, path), count in places.items():
            undos = self._query("SELECT plain(data) FROM events WHERE run = ? AND kind = 'scope.started'", run)
            undone = sum(path in decode(data).get("of", ()) for (data,) in undos)
            self.require(count <= 1 + undone, "children", f"{path} started {count} children")


class OrderWorld(world.World):
    def _cast(self):
        self._numbers, self._one_debounced = itertools.count(), asyncio.Lock()
        return Books(self), OrderPromises(self), OrderPlan(self)

    async def _start(self, id, name):
        if name == "latest":
            async with self._one_debounced:
                for _ in range(3):
                    number = next(self._numbers)
                    await self._until_acknowledged(functools.partial(self._start_debounced, number))
                    await asyncio.sleep(self.chance.choice([0, 0.5, 2]))
        elif name == "flow":
            for _ in range(2):
                await self._until_acknowledged(functools.partial(self._deliver, id))
            stored = [record for record in self._records() if id in record.id]
            self.promises.require(len(stored) == 1, "webhooks", f"a delivery has {len(stored)} runs")
        else:
            request = self.plan.request(name)
            await self._until_acknowledged(lambda process: self._runs(process).start(name, id=id, **request))

    def _runs(self, process):
        return RunService(process.engine, local_caller(process.engine.settings, "ana", ["clerk"]))

    async def _until_acknowledged(self, action):
        while not await self._ask(action):
            await asyncio.sleep(0.5)

    async def _start_debounced(self, number, process):
        run = await self._runs(process).start("latest", {"number": number}, id=f"latest{number}")
        self.promises.last_numbers[run.id] = max(number, self.promises.last_numbers.get(run.id, 0))

    async def _deliver(self, id, process):
        body, now = json.dumps({"customer": "a"}).encode(), self.clock.now()
        with contextlib.suppress(Unauthorized):
            await receive_webhook(process.engine, "flow", standard_headers("another secret", "forged", now, body), body)
            self.promises.break_("webhooks", "a forged delivery was taken")
        await receive_webhook(process.engine, "flow", standard_headers(SECRET, id, now, body), body)

    async def _attend(self):
        unfinished = await super()._attend()
        return unfinished or bool(self.connection.execute("SELECT 1 FROM notices").fetchall())

    def _actions(self, record, run):
        if record.parent:  # Only its parent retries a child.
            self._retried.add(record.id)
        yield from super()._actions(
            record, run | {"waits": [each for each in run["waits"] if each.get("signal") != "never"]}
        )
        for wait in run["waits"] if record.mail_read == record.mail_posted else ():
            if wait["kind"] == "undo_failed":
                yield lambda process, wait=wait: RunService(process.engine).resolve(record.id, wait["id"], "retry")

    async def receive_notice(self, process, body):
        await process.suffer()
        if self.strikes("refusal"):
            return "HTTP 503", 0
        notice = json.loads(body)
        self.promises.notified.add((notice["data"]["id"], notice["type"].removeprefix("run.")))
        await process.suffer()
        return None, 0


def simulate(seed, folder):
    def post(notifier, notice, spec, body):
        process = notifier._host.store.database.process
        return process.world.receive_notice(process, body)

    with patch.object(Notifier, "_post", post):
        return world.simulate(seed, folder, OrderWorld)
