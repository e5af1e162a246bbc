"""The seven promises of docs/guarantees.md, as checks against the disk and the target."""

import contextlib
import zlib
from collections import Counter

from hames.journal import paths
from hames.journal.values import decode
from simulation.plans import BUDGET_TOKENS
from simulation.target import LINK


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
        record, path = attempt.run.record, attempt.path
        kinds = [
            kind for (kind,) in self._query("SELECT kind FROM events WHERE run = ? AND path = ?", record.uid, path)
        ]
        [(epoch,)] = self._query("SELECT epoch FROM runs WHERE uid = ?", record.uid)
        self.require("step.done" not in kinds or epoch != record.epoch, 2, f"{path} ran again after it had finished")
        self.require(effect == "read" or "step.intent" in kinds, 3, f"{path} started before it was recorded")

    def require_approval(self, attempt):
        answers = self._query(
            "SELECT path, plain(data) FROM events WHERE run = ? AND kind = 'step.done'", attempt.run.record.uid
        )
        outputs = [
            decode(data).get("output") for path, data in answers if paths.shown(path) == paths.shown(attempt.path)
        ]
        approved = any(isinstance(output, dict) and output.get("approved") for output in outputs)
        self.require(approved, 7, f"{attempt.path} ran with no approval")

    def require_no_doubt(self, record, what, uid=None):
        """Its intent is on disk before an effect starts, and its outcome before anything acts on it."""
        if self._query("SELECT 1 FROM runs WHERE uid = ? AND epoch = ?", record.uid, record.epoch):
            doubts = self._open_intents(uid or record.uid)
            self.require(not doubts, 3, f"{what} while {doubts} was in doubt")

    def check_prompt(self, record, messages):
        """What a model is sent holds each result as it was produced, and rests on no doubt of an earlier turn."""
        for message in messages:
            if message["role"] == "tool" and not message["content"].startswith("{"):
                self.require(message["content"] == LINK, 2, f"a model was sent the result {message['content']!r}")
        for (uid,) in self._query("SELECT uid FROM runs WHERE thread = ? AND turn < ?", record.thread, record.turn):
            self.require_no_doubt(record, "the next turn asked its model", uid)

    def _open_intents(self, uid):
        steps = dict(
            self._query("SELECT path, kind FROM events WHERE run = ? AND kind LIKE 'step.%' ORDER BY seq", uid)
        )
        return [path for path, kind in steps.items() if kind == "step.intent"]

    def check_parked(self, record, run):
        self.require(run["waits"] or record.wake_at, 5, f"run {record.id} is parked and shows no wait")
        # The run may have gone on since its record was read.
        sql = "SELECT path FROM events WHERE run = ? AND kind = 'step.done' AND seq < ?"
        done = {path for (path,) in self._query(sql, record.uid, record.next_seq)}
        for wait in run["waits"]:
            is_over = wait["kind"] == "approval" and wait["path"] in done
            self.require(not is_over, 2, f"{wait['path']} has finished, and asks for approval")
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
        intended = {(run, path) for run, _, kind, path in stored if kind == "step.intent"}
        shared = self._query("SELECT run, path FROM events WHERE instr(CAST(plain(data) AS TEXT), 'done_by_run')")
        self._check_effects(finished - Counter(shared), intended)
        self._check_secrets()
        for id, markers in self.markers.items():
            self._check_run(runs[id], markers)
        for process in self._world.processes:
            self.require(process.is_dead or not process.engine.worker.active, 5, "an ended run still takes memory")

    def _check_effects(self, finished, intended):
        target = self._world.target
        self.require(max(target.applied_keys.values(), default=1) == 1, 3, "an effect happened twice under one key")
        for step in intended:
            self.require(target.applied[step] <= 1, 3, f"the effect {step[1]} happened twice")
            self.require(len(target.keys[step]) <= 1, 3, f"the key of {step[1]} changed")
            self.require(target.applied[step] >= finished[step], 3, f"{step[1]} finished and never happened")
            self.require(target.applied[step] <= finished[step], 3, f"{step[1]} happened and is not recorded as done")

    def _check_secrets(self):
        bodies = [
            body
            for (body,) in self._query("SELECT plain(data) FROM events UNION SELECT outcome FROM effect_keys")
            if body
        ]
        packed = "SELECT data FROM blobs WHERE tenant != '' UNION SELECT block FROM thread_blocks"
        bodies += [zlib.decompress(body) for (body,) in self._query(packed)]
        answers = {body for (body,) in self._query("SELECT plain(data) FROM events WHERE kind = 'mail.answer'")}
        text = b"".join(set(bodies) - answers).replace(b"\\", b"").decode()
        self.require(not any(secret in text for secret in self._world.plan.secrets()), 7, "a secret is stored in clear")

    def _check_run(self, run, markers):
        self.require(run["ended_at"] and not run["waits"], 5, f"run {run['id']} is stuck: {run}")
        if run["name"] == "flow" and run["status"] == "succeeded":
            self.require(run["output"] in markers, 6, "a run finished on other files than it started with")
        tokens = run["usage"]["input_tokens"] + run["usage"]["output_tokens"] if run["usage"] else 0
        self.require(tokens <= BUDGET_TOKENS, 7, f"a run used {tokens} tokens")
        code = (run["error"] or {}).get("code")
        self.require(
            code not in ("store_refused", "stray_step"), 5, f"a run failed of Hames's own error: {run['error']}"
        )

    def _query(self, sql, *args):
        return self._world.connection.execute(sql, args).fetchall()
