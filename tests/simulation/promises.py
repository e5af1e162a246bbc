"""The seven promises of docs/guarantees.md, as checks against the disk and the target."""

import contextlib
from collections import Counter

from hames.journal import paths
from hames.journal.values import decode
from simulation.plans import BUDGET_TOKENS


class Promises:
    def __init__(self, world):
        self._world = world
        self.broken = []
        self.markers = {}  # for each acknowledged run, those of the files that it may have started on
        self.signals = set()
        self._events = set()

    def break_(self, promise, how):
        self.broken.append(f"promise {promise}: {how}")

    def require(self, holds, promise, how):
        if not holds:
            self.break_(promise, how)

    def acknowledge_events(self, run, events):
        self._events |= {(run.uid, event.seq, str(event.kind), event.path) for event in events}

    @contextlib.contextmanager
    def only_owners_append(self, worker):
        before = self._query("SELECT uid, owner, next_seq FROM runs")
        yield
        after = dict(self._query("SELECT uid, next_seq FROM runs"))
        for uid, owner, next_seq in before:
            self.require(after[uid] == next_seq or owner == worker, 4, "a worker appended to a run that it had lost")

    def require_may_start(self, attempt, effect):
        record, path = attempt.scope.run.record, attempt.path
        kinds = [
            kind for (kind,) in self._query("SELECT kind FROM events WHERE run = ? AND path = ?", record.uid, path)
        ]
        [(epoch,)] = self._query("SELECT epoch FROM runs WHERE uid = ?", record.uid)
        self.require("step.done" not in kinds or epoch != record.epoch, 2, f"{path} ran again after it had finished")
        self.require(effect == "read" or "step.intent" in kinds, 3, f"{path} started before it was recorded")

    def require_approval(self, attempt):
        answers = self._query(
            "SELECT path, data FROM events WHERE run = ? AND kind = 'step.done'", attempt.scope.run.record.uid
        )
        outputs = [
            decode(data).get("output") for path, data in answers if paths.shown(path) == paths.shown(attempt.path)
        ]
        approved = any(isinstance(output, dict) and output.get("approved") for output in outputs)
        self.require(approved, 7, f"{attempt.path} ran with no approval")

    def check_parked(self, record, run):
        self.require(run["waits"] or record.wake_at, 5, f"run {record.id} is parked and shows no wait")
        for wait in run["waits"]:
            self.require(wait["kind"] != "diverged", 6, f"unchanged code diverged: {wait.get('message')}")

    def check_at_the_end(self, runs):
        stored = set(self._query("SELECT run, seq, kind, path FROM events"))
        self.require(self._events <= stored, 1, "an acknowledged event is not on disk")
        mail = Counter(
            decode(data)["data"] for (data,) in self._query("SELECT data FROM inbox WHERE kind = 'mail.signal'")
        )
        self.require(all(mail[signal] == 1 for signal in self.signals), 1, "an acknowledged signal is lost or doubled")
        finished = Counter((run, path) for run, _, kind, path in stored if kind == "step.done")
        self.require(max(finished.values(), default=1) == 1, 2, "a step finished twice")
        self._check_effects(finished, {(run, path) for run, _, kind, path in stored if kind == "step.intent"})
        for id, markers in self.markers.items():
            self._check_run(runs[id], markers)
        for process in self._world.processes:
            self.require(process.is_dead or not process.engine.worker.active, 5, "an ended run still takes memory")

    def _check_effects(self, finished, intended):
        target = self._world.target
        for step in intended:
            self.require(target.applied[step] <= 1, 3, f"the effect {step[1]} happened twice")
            self.require(len(target.keys[step]) <= 1, 3, f"the key of {step[1]} changed")
            self.require(target.applied[step] >= finished[step], 3, f"{step[1]} finished and never happened")
            self.require(target.applied[step] <= finished[step], 3, f"{step[1]} happened and is not recorded as done")

    def _check_run(self, run, markers):
        self.require(run["ended_at"] and not run["waits"], 5, f"run {run['id']} is stuck: {run}")
        if run["name"] == "flow" and run["status"] == "succeeded":
            self.require(run["output"] in markers, 6, "a run finished on other files than it started with")
        tokens = run["usage"]["input_tokens"] + run["usage"]["output_tokens"]
        self.require(tokens <= BUDGET_TOKENS, 7, f"a run used {tokens} tokens")
        code = (run["error"] or {}).get("code")
        self.require(
            code not in ("store_refused", "stray_step"), 5, f"a run failed of Hames's own error: {run['error']}"
        )

    def _query(self, sql, *args):
        return self._world.connection.execute(sql, args).fetchall()
