"""A run's start says whether it is a fork or a case of an eval, so every worker treats it as one."""

from dataclasses import replace

from hames.evals.answers import Answers
from hames.evals.fork_guard import ForkGuard
from hames.evals.rehearsal import Rehearsal
from hames.kernel.run import ActiveRun


async def cast_understudy(run: ActiveRun) -> None:
    """A replay has its own already."""
    started = run.state.started.data
    if fork := started.get("fork"):
        run.grants += fork["limits"]
        run.understudy = run.understudy or ForkGuard(started, await Answers.of(run))
    elif case := started.get("eval"):
        # The run belongs to whoever evaluates, so the case's user never finds it among their own.
        run.record = replace(run.record, username=case["user"] or run.record.username)
        run.understudy = run.understudy or Rehearsal(await Answers.of(run), effects=case["effects"])
