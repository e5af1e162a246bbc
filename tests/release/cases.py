"""The runs that a store is frozen with. An id is a program's name, then words that the project's files act on."""

import asyncio

from hames.runs.caller import Caller
from hames.runs.service import RunService
from release.frozen import EXPORT, ledger

# These are left where they first stop. An agent's timer is the reminder of its `signal` case.
CASES = {
    "file": ["finished", "signal", "approval", "timer", "doubt", "killed", "failed"],
    "python": ["finished", "signal", "approval", "timer", "doubt", "killed", "resent"],
    "agent": ["signal", "doubt", "killed"],
    "together": ["finished", "signal", "child", "doubt"],
}
THREAD = ["agent-finished", "agent-approval", "agent-queued"]
ARCHIVED = "python-archived"
# The store is dumped while these calls hang, which is what a kill leaves behind.
HANGING = {"killed": "charge", "resent": "reserve"}

# What is sent to a run: a method of `RunService`, and its arguments besides the run.
SIGNAL = "signal", {"name": "papers", "data": "sent before"}
MISFIT = "signal", {"name": "papers", "data": 7}
APPROVE = "approve", {"wait": None, "approved": True}
DONE = "resolve", {"wait": None, "resolution": "done", "output": "charged before"}
NOT_DONE = "resolve", {"wait": None, "resolution": "retry"}
RETRY = "retry", {}
CANCEL = "cancel", {}

FORKED = "python-doubt-signal-approval-twice"
# `twice` waits for the same signal again, and so would take a used one that was misread as unused.
STEERED = {
    "file-doubt-signal-approval-twice": [DONE, SIGNAL, APPROVE],
    FORKED: [MISFIT, DONE, SIGNAL, APPROVE],
    "agent-doubt-signal-approval-twice": [DONE, APPROVE, SIGNAL],
    "python-doubt-signal-early": [SIGNAL],
    "file-failed-twice": [RETRY],
    "python-lost-cancelled": [CANCEL, NOT_DONE],
}
UNREAD = {"python-signal-unread": SIGNAL, "file-approval-unread": APPROVE}


async def start_runs(project):
    """Returns their ids."""
    ids = [await start(project, ARCHIVED)]
    project.cli("archive", "--older-than", "0s", check=True)
    await release_a_canary(project)
    ids += [await start(project, id, thread="chat") for id in THREAD]
    ids += [await start(project, f"{program}-{case}") for program, cases in CASES.items() for case in cases]
    ids += [await start(project, id) for id in (*STEERED, *UNREAD)]
    for id, letters in STEERED.items():
        for letter in letters:
            await send(project, id, *letter)
            await project.settle(id)
    engine = await project.engine()
    await RunService(engine).fork(FORKED, {"at": "papers", "id": "fork"})
    ids.append((await project.settle("fork"))["id"])
    project.cli("export", "file-finished", "--to", EXPORT, check=True)
    for id, letter in UNREAD.items():  # nobody follows these, so no worker takes them up
        await send(project, id, *letter)
    return ids


async def release_a_canary(project):
    """The canary is the lower version, which no run would get without the rollout."""
    project.cli("eval", "courier", "cases.jsonl", check=True)
    project.cli("rollout", "start", "courier", "1", "--stable", "2", "--share", "99", check=True)
    project.cli("run", "courier", check=True)
    await project.restart()  # an open engine would take a second to see the rollout


async def start(project, id, thread=None):
    program, _, case = id.partition("-")
    message = f"Order {id}" if program == "agent" else None
    caller = await project.caller("ana", ["buyer"])
    await project.start(program, {"order": id}, message=message, id=id, thread=thread, caller=caller)
    while case in HANGING and (HANGING[case], id) not in [line[:2] for line in ledger(project)]:
        await asyncio.sleep(0.01)
    if program == "together":  # It parks for its child, and goes on.
        await (await project.runs()).settled(id)
    elif case not in (*HANGING, "queued"):
        await project.settle(id)
    return id


async def send(project, id, action, arguments):
    runs = await project.runs(Caller((await project.record(id)).username, via="shop"))
    await getattr(runs, action)(id, **arguments)
