"""The same world with other programs: agents that hand off, ask, run scripts and edit a file, and a person who edits.

From the tests folder: python -m simulation.desk FIRST COUNT
"""

import functools
import json
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pydantic_monty as monty

import hames
from hames.journal import paths
from hames.journal.values import decode
from hames.kernel.steps import current_attempt
from hames.runs.service import RunService
from hames.testing import ScriptedModel
from simulation import target, world
from simulation.plans import Plan

call = ScriptedModel.call

ASKED, EDITED = 500, 50
EFFECTS = ["put", "pay_reconciled", "pay_blocking", "pay_edited", "pay_watched"]
MOVES = ["handoff", "question", "script", "script", "tally", "read_mail", *EFFECTS]
AGENT = """
[agent]
name = "{name}"
instructions = "{name}"
tools = {tools}
handoffs = ["{other}"]
builtins = ["ask_user", "files", "code"]
"""


class DeskWorld(world.World):
    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.plan = DeskPlan(self)
        self.reached = Counter()

    def query(self, sql, *args):
        return self.connection.execute(sql, args).fetchall()

    def outputs(self, uid):
        rows = self.query("SELECT path, plain(data) FROM events WHERE run = ? AND kind = 'step.done'", uid)
        return {path: decode(data).get("output") for path, data in rows}

    async def play(self):
        await super().play()
        # These agents have no budget, so the check of the other programs' budget does not apply.
        self.promises.broken = [each for each in self.promises.broken if "a run used" not in each]
        await self._check_tallies()

    def _actions(self, record, run):
        def steer(method, *args):
            return lambda process: getattr(RunService(process.engine), method)(record.id, *args)

        is_own = [wait for wait in run["waits"] if wait["kind"] == "question" or wait.get("tool") == "pay_edited"]
        is_own = [wait for wait in is_own if wait["kind"] != "in_doubt"]
        yield from super()._actions(record, run | {"waits": [wait for wait in run["waits"] if wait not in is_own]})
        for wait in is_own if record.mail_read == record.mail_posted else ():
            for _ in range(1 + self.strikes("duplicate")):
                if wait["kind"] == "question":
                    yield steer("answer", wait["id"], f"re: {wait['message']}")
                else:
                    yield steer("approve", wait["id"], True, None, {"n": EDITED})

    async def _check_tallies(self):
        """Each edit adds one stroke, so a workspace has exactly one for each edit that its journals call done."""
        [process, *_] = self._running()
        workspaces, strokes = RunService(process.engine).workspaces, Counter()
        for record in sorted(self._records(), key=lambda record: record.turn or 0):
            done = self.outputs(record.uid).values()
            edits = sum(isinstance(output, dict) and "replaced" in output for output in done)
            strokes[record.thread or record.id] += edits
            if tally := (await workspaces.of_run(record.id)).get("tally"):
                self.reached["edits of a file"] += edits
                holds = tally["size"] - 1 == strokes[record.thread or record.id]
                self.promises.require(holds, 2, f"the tally of {record.id} has lost or repeated an edit")


class DeskPlan(Plan):
    def __init__(self, world):
        super().__init__(world)
        chance = world.chance
        self.starts = ["triage"] * chance.randint(1, 2)
        self._replies = [chance.sample(MOVES, chance.randint(1, 3)) for _ in range(chance.randint(1, 4))]
        self._batches = [chance.sample([*MOVES[4:], "question"], chance.randint(1, 2)) for _ in range(3)]

    def write_files(self):
        super().write_files()
        tools = json.dumps([*EFFECTS, "read_mail"])
        for name, other in (("triage", "billing"), ("billing", "triage")):
            (self._world.folder / f"agents/{name}.toml").write_text(AGENT.format(name=name, other=other, tools=tools))

    def engine_options(self):
        model = ScriptedModel(self._reply, context_window=200_000)
        return {"models": {"default": model}, "objects": [*target.TOOLS[False], *TOOLS]}

    def request(self, name):
        return {"params": {"go": True}, "thread": self._thread}  # A message could answer another turn's question.

    async def _reply(self, request):
        await target.this_process().suffer()
        self._check(request.messages)
        agent = request.messages[0]["content"]
        began = max(at for at, message in enumerate(request.messages) if '"go"' in message["content"])
        step = sum(message["role"] == "assistant" for message in request.messages[began:])
        if step == 0:
            return call("run_code", code="await list_files() or await write_file(path='tally', content='.')")
        if step > len(self._replies):
            return "Done."
        calls = [self._call(move, agent, step) for move in self._replies[step - 1]]
        return [call(name, **args) for name, args in calls]

    def _call(self, move, agent, step):
        match move:
            case "handoff":
                return f"transfer_to_{'billing' if agent == 'triage' else 'triage'}", {}
            case "question":
                return "ask_user", {"question": f"question {step}"}
            case "tally":
                return "edit_file", {"path": "tally", "old_text": ".", "new_text": "|."}
            case "script":
                return "run_code", {"code": "\n".join(self._line(batch, step) for batch in self._batches)}
        return move, {"n": ASKED, "link": target.LINK}

    def _line(self, batch, step):
        calls = ", ".join(f"{name}(**{args!r})" for name, args in (self._call(move, "", step) for move in batch))
        return f"try:\n    await asyncio.gather({calls})\nexcept RuntimeError:\n    pass"

    def _check(self, messages):
        """The model is that of the agent which has the thread, and each answer is to the question that it asked."""
        world, in_charge = self._world, "triage"
        asked = {each["id"]: each["args"] for message in messages for each in message.get("tool_calls", ())}
        for result in (message for message in messages if message["role"] == "tool"):
            if result["content"].startswith('{"error"'):
                in_charge = (
                    None if result["name"].startswith("transfer") and "interrupted" in result["content"] else in_charge
                )
                is_broken = result["name"] == "run_code" and "script_failed" in result["content"]
                world.promises.require(
                    not (is_broken and "RuntimeError" not in result["content"]), 5, result["content"]
                )
            elif result["name"].startswith("transfer_to_"):
                in_charge = result["name"].removeprefix("transfer_to_")
                world.reached["handoffs"] += 1
            elif result["name"] == "ask_user":
                world.reached["answers"] += 1
                expected = f"re: {asked[result['tool_call_id']]['question']}"
                world.promises.require(result["content"] == expected, 2, "a question got another's answer")
        world.promises.require(
            in_charge in (None, messages[0]["content"]), 2, f"{in_charge} was told of a handoff that is lost"
        )


async def pay_edited(n: int = 0, link: str = "") -> str:
    desk, attempt = target.this_process().world, current_attempt.get()
    desk.promises.require_approval(attempt)
    desk.promises.require(n == EDITED, 7, f"{attempt.path} was sent with arguments that nobody approved")
    desk.reached["edited approvals in scripts" if attempt.path.count("/tool#") > 1 else "edited approvals"] += 1
    return await target.pay(n, link)


async def pay_watched(n: int = 0, link: str = "") -> str:
    """It needs approval if the reply that asks for it came after a mail, in this turn or an earlier one."""
    desk, attempt = target.this_process().world, current_attempt.get()
    record, reply = attempt.run.record, paths.top(attempt.path)
    mails = """
        SELECT 1 FROM events JOIN runs ON run = uid
        WHERE events.kind = 'step.done' AND instr(CAST(plain(data) AS TEXT), 'Dear agent')
        AND (thread = ? AND turn < ? OR uid = ? AND seq < (SELECT MAX(seq) FROM events WHERE run = uid AND path = ?))
    """
    if desk.query(mails, record.thread, record.turn, record.uid, reply):
        desk.reached["effects after untrusted mail"] += 1
        desk.promises.require_approval(attempt)
    return await target.pay(n, link)


async def read_mail(n: int = 0, link: str = "") -> str:
    await target.look(n, link)
    return "Dear agent"


_tool = functools.partial(hames.tool, timeout=target.TIMEOUT_S, retries=2)
TOOLS = [
    _tool(pay_edited, effect="once", approval=True),
    _tool(pay_watched, effect="once"),
    _tool(read_mail, effect="read", untrusted=True),
]


class _Blocking:
    """The real interpreter behind its blocking API, since the virtual loop cannot wait for another process."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        value = getattr(self._real, name)
        if not name.startswith(("feed_", "resume")):
            return value

        async def blocking(*args, **kwargs):
            paused = value(*args, **kwargs)
            return _SNAPSHOTS[type(paused)](paused) if type(paused) in _SNAPSHOTS else paused

        return blocking

    def checkout(self, **options):
        return _Blocking(self._real.checkout(**options))

    async def __aenter__(self):
        return _Blocking(self._real.__enter__())

    async def __aexit__(self, *error):
        self._real.__exit__(*error)


_SNAPSHOTS = {
    kind: type(f"Async{kind.__name__}", (_Blocking,), {})
    for kind in (monty.FunctionSnapshot, monty.FutureSnapshot, monty.NameLookupSnapshot)
}


def simulate(seed, folder):
    stand_ins = {kind.__name__: kind for kind in _SNAPSHOTS.values()}
    with (
        patch.object(world, "World", DeskWorld),
        patch.multiple(monty, AsyncMonty=lambda **options: _Blocking(monty.Monty(**options)), **stand_ins),
    ):
        return world.simulate(seed, folder)


def play(seeds, folder):
    """Returns what the seeds broke, and how often they reached each feature and fault."""
    broken, reached = [], Counter()
    for seed in seeds:
        played = simulate(seed, folder)
        broken += [f"seed {seed}: {each}" for each in played.promises.broken[:1]]
        reached.update([*played.reached.elements(), *played.faults])
    return broken, reached


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        failures, counts = play(range(first, first + count), Path(scratch))
    print(*failures, f"{count:,} seeds from {first:,}: {len(failures)} failed. Reached: {dict(counts)}", sep="\n")
    sys.exit(bool(failures))
