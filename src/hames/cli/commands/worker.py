"""Advance runs and fire schedules, with no HTTP."""

from hames.cli.command import Invocation, command
from hames.cli.commands.serve import WorkersOption


@command
def main(call: Invocation, workers: WorkersOption = None) -> int:
    from hames.definitions.settings import load_settings
    from hames.server.supervisor import run_processes

    count = workers or load_settings(call.folder).server.workers

    def announce(_: str | None) -> None:
        call.terminal.result({"workers": count}, f"Working on {call.folder.resolve()}")

    return run_processes(call.folder, None, count, announce)
